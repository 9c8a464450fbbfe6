"""`task=pairs`: samples answers, and pairs each prompt's best with its worst."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orpo_exp.console import notice, say
from orpo_exp.data.prompts import Prompt
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.quality import answer_metrics
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.answering import Line, open_answers, start_answering
from orpo_exp.tasks.generate import add_rewards, as_cases
from orpo_exp.tasks.job import Job


def run(job: Job, folder: RunFolder) -> None:
    config, (answerer, prompts) = job.config, start_answering(job)
    judge = find_judge(config, job.shared.programs)
    assert judge is not None
    open_answers(job, folder, prompts, {"model.path": answerer.fingerprint})
    answers = answerer.answer(prompts.kept, config.generate, config.train.seed, folder, "answers")
    counts = write_pairs(folder, "", prompts.kept, answers, judge)
    metrics = answer_metrics([line for own in answers for line in own])
    about = {"model": answerer.model.record(), "answers": metrics, **counts}
    folder.update_summary(status=Status.FINISHED, **about)
    say(f"Wrote pairs.jsonl and answers.jsonl in {folder.path}")


def write_pairs(
    folder: RunFolder,
    prefix: str,
    prompts: Sequence[Prompt],
    answers: list[list[Line]],
    judge: Judge,
) -> dict[str, Any]:
    """Gives the counts of pairs, and of the prompts that gave none."""
    add_rewards(answers, judge.merits(as_cases(prompts, answers)))
    folder.write_lines(f"{prefix}answers.jsonl", (line for own in answers for line in own))
    pairs, counts = [], Counter(ties=0, unjudged=0, empty=0, chosen_unfinished=0)
    for prompt, own in zip(prompts, answers, strict=True):
        said = [line for line in own if line["answer"].strip()]  # Training takes no empty answer.
        judged = [line for line in said if line["reward"] is not None]
        # Of equals, one that ended is the better to learn from.
        ranked = sorted(judged, key=lambda line: (line["reward"], line["stopped"]))
        if len(judged) < 2:
            counts["empty" if len(said) < 2 else "unjudged"] += 1
        elif (
            ranked[0]["reward"] == ranked[-1]["reward"]
            or ranked[0]["answer"] == ranked[-1]["answer"]
        ):
            counts["ties"] += 1
        else:
            sides = {"chosen": ranked[-1], "rejected": ranked[0]}
            counts["chosen_unfinished"] += not ranked[-1]["stopped"]
            pair = prompt.as_row() | {side: line["answer"] for side, line in sides.items()}
            pair |= {f"{side}_reward": line["reward"] for side, line in sides.items()}
            pairs.append(pair | prompt.origin)
    lost = "{ties:,} ties, {unjudged:,} with no verdict, {empty:,} empty".format_map(counts)
    if not pairs:
        raise OrpoError(
            f"No prompt gave a pair ({lost}). See {folder.path / f'{prefix}answers.jsonl'}. "
            "Use a judge with finer scores, or raise generate.samples."
        )
    folder.write_lines(f"{prefix}pairs.jsonl", pairs)
    say(f"\n{len(pairs):,} pairs from {len(prompts):,} prompts. Skipped: {lost}.")
    if unfinished := counts["chosen_unfinished"]:
        notice(
            f"{unfinished:,} chosen answers were cut off at generate.max_tokens, and training "
            "would teach the model to stop there."
        )
    return {"pairs": len(pairs), **counts}
