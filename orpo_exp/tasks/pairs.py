"""`task=pairs`: samples answers, and pairs each prompt's best with its worst."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orpo_exp.console import notice, say
from orpo_exp.data.prompts import Prompt
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.quality import answer_metrics
from orpo_exp.jobs.answering import Answerer, Line, answering, answers_identity, start_answering
from orpo_exp.jobs.job import Job
from orpo_exp.jobs.judging import add_rewards, as_cases, judge_for
from orpo_exp.storage.answer_lines import final_answer
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status


def run(job: Job, folder: RunFolder) -> None:
    config, (answerer, prompts) = job.config, start_answering(job, Answerer)
    judge = judge_for(job, prompts)
    assert judge is not None
    identity = answers_identity(config, prompts, {"model.path": answerer})
    with answering(job, folder, prompts, identity):
        settings, seed = config.generate, config.train.seed
        answers = answerer.answer(prompts.kept, settings, seed, folder, "answers")
        counts = write_pairs(folder, "", answerer, prompts.kept, answers, judge)
        metrics = answer_metrics([line for own in answers for line in own])
        about = {"model": answerer.model.record(), "answers": metrics, **counts}
        folder.update_summary(status=Status.FINISHED, **about)
    say(f"Wrote pairs.jsonl and answers.jsonl in {folder.path}")


def write_pairs(
    folder: RunFolder,
    prefix: str,
    answerer: Answerer,
    prompts: Sequence[Prompt],
    answers: list[list[Line]],
    judge: Judge,
) -> dict[str, Any]:
    """Gives the counts of pairs, and of the prompts that gave none."""
    rankings = judge.rankings(as_cases(prompts, answers))
    add_rewards(answers, [ranking.merits for ranking in rankings])
    folder.write_lines(f"{prefix}answers.jsonl", (line for own in answers for line in own))

    pairs, counts = [], Counter(ties=0, contradicted=0, unjudged=0, empty=0, chosen_unfinished=0)
    for prompt, own, ranking in zip(prompts, answers, rankings, strict=True):
        said = [line for line in own if final_answer(line).strip()]  # Training takes no empty one.
        judged = [line for line in said if line["reward"] is not None]
        if len(judged) < 2:
            counts["empty" if len(said) < 2 else "unjudged"] += 1
            continue
        # Of equals, one that ended is the better to learn from.
        worst, *_, best = sorted(judged, key=lambda line: (line["reward"], line["stopped"]))
        if worst["reward"] == best["reward"] or worst["answer"] == best["answer"]:
            counts["contradicted" if ranking.is_contradicted else "ties"] += 1
            continue
        counts["chosen_unfinished"] += not best["stopped"]
        pair, sides = prompt.as_row(), {"chosen": best, "rejected": worst}
        for side, line in sides.items():
            pair[side] = answerer.as_trained(prompt, line["answer"])
        for key in ("reward", "stopped"):
            pair |= {f"{side}_{key}": line[key] for side, line in sides.items()}
        pairs.append(pair | prompt.origin)

    lost = "{ties:,} ties, {unjudged:,} with no verdict, {empty:,} empty".format_map(counts)
    if counts["contradicted"]:
        lost += f", {counts['contradicted']:,} where the judge contradicted itself"
    if not pairs:
        raise OrpoError(
            f"No prompt gave a pair ({lost}). See {folder.path / f'{prefix}answers.jsonl'}. "
            "Use a judge with finer scores, or raise generate.samples."
        )
    folder.write_lines(f"{prefix}pairs.jsonl", pairs)
    say(f"\n{len(pairs):,} pairs from {len(prompts):,} prompts. Skipped: {lost}.")
    if unfinished := counts["chosen_unfinished"]:
        notice(
            f"{unfinished:,} chosen answers ran into generate.max_tokens. They are marked, so "
            "training gives them no end token."
        )
    return {"pairs": len(pairs), **counts}
