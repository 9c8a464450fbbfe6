"""`task=compare`: a model's answers against a baseline's, on the same prompts."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orpo_exp.config.settings import Config
from orpo_exp.console import warn
from orpo_exp.data.prompts import Prompt
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Judge, Ranking, outcome
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.quality import answer_metrics, final_answer
from orpo_exp.hf.folder import ModelFolder, find_model_as
from orpo_exp.jobs.answering import Answerer, Line, answering, answers_identity, start_answering
from orpo_exp.jobs.job import Job
from orpo_exp.jobs.origins import starting_model, trained_prompts
from orpo_exp.reporting.comparison import print_comparison, win_rates, write_comparison
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.generate import as_cases


class Side(NamedTuple):
    answers: list[Line]  # One a prompt.
    retained: dict[str, float]


def run(job: Job, folder: RunFolder) -> None:
    config, (model, prompts) = job.config, start_answering(job)
    baseline = Answerer(job, _baseline(config, model.model))
    prompts = prompts.without(baseline.refusal).distinct()
    judge = find_judge(config, job.shared.programs)
    models = {"model.path": model, "compare.baseline": baseline}
    identity = answers_identity(config, prompts, models)
    seen = trained_prompts(model.model, config)
    if seen is None:
        warn(f"nothing records what {model.model.name} was trained on, so every prompt counts.")

    with answering(job, folder, prompts, identity):
        ours = answer_once(model, prompts.kept, folder, "answers")
        is_itself = (
            len({(a.fingerprint, a.tokens_fingerprint(prompts.kept)) for a in models.values()}) == 1
        )
        theirs = answer_once(baseline, prompts.kept, folder, "answers" if is_itself else "baseline")
        lines, figures = judged(prompts.kept, ours, theirs, judge, seen or set())
        if seen is None:
            figures["seen_prompts"] = None
        print_comparison(figures, judge is not None)
        records = {"model": model.model.record(), "baseline": baseline.model.record().as_dict()}
        folder.update_summary(judge_name=config.judge.name, **records, **figures)
        write_comparison(folder, lines)
        folder.update_summary(status=Status.FINISHED)


def answer_once(
    answerer: Answerer, prompts: Sequence[Prompt], folder: RunFolder, name: str
) -> Side:
    """Greedily, unless `task=compare` itself is given a temperature."""
    config = answerer.config
    temperature = config.generate.temperature if config.task == "compare" else 0.0
    settings = replace(config.generate, samples=1, temperature=temperature)
    retained = answerer.retained()
    answers = answerer.answer(prompts, settings, config.train.seed, folder, name)
    answerer.release()
    return Side([own[0] for own in answers], retained)


def judged(
    prompts: Sequence[Prompt], ours: Side, theirs: Side, judge: Judge | None, seen: Container[int]
) -> tuple[list[Line], dict[str, Any]]:
    """A line for each prompt, and the figures of them all. `seen` has trained prompts' hashes."""
    duels = [[dict(a), dict(b)] for a, b in zip(ours.answers, theirs.answers, strict=True)]
    rankings = [Ranking([None, None])] * len(duels)
    if judge is not None:
        rankings = judge.rankings(as_cases(prompts, duels))
    lines = []
    for prompt, duel, ranking in zip(prompts, duels, rankings, strict=True):
        line = prompt.origin | {"prompt": prompt.text}
        line |= {"answer": duel[0]["answer"], "baseline": duel[1]["answer"]}
        line |= {"outcome": outcome(*ranking.merits), "contradicted": ranking.is_contradicted}
        line["seen"] = prompt.hash in seen
        for side, own, merit in zip(("answer", "baseline"), duel, ranking.merits, strict=True):
            own |= {"reward": merit} if judge else {}
            line[f"{side}_tokens"] = len(own["answer_ids"])
            line |= {f"{side}_{k}": own[k] for k in ("stopped", "looping", "reward") if k in own}
        lines.append(line)

    gaps = [len(final_answer(a)) - len(final_answer(b)) for a, b in duels]
    counted = [duel for duel, line in zip(duels, lines, strict=True) if not line["seen"]] or duels
    qualities = {
        name: answer_metrics([duel[place] for duel in counted]) | side.retained
        for place, (name, side) in enumerate({"answers": ours, "baseline_answers": theirs}.items())
    }
    return lines, win_rates(lines, gaps) | qualities


def _baseline(config: Config, model: ModelFolder) -> ModelFolder:
    if config.compare.baseline is not None:
        return find_model_as("compare.baseline", config.compare.baseline)
    if (start := starting_model(model, "compare.baseline")) is None:
        raise OrpoError(
            f"{model.name} is no run's export, so it has no starting model to compare with. "
            "Set compare.baseline to a hub name or a folder."
        )
    return start
