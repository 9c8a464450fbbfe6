"""`task=compare`: a model's answers against a baseline's, on the same prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orpo_exp.config.settings import Config
from orpo_exp.console import warn
from orpo_exp.data.prompts import Prompt
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Judge, Score, outcome
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.quality import answer_metrics
from orpo_exp.hf.folder import ModelFolder, find_model
from orpo_exp.hf.model_card import LINEAGE_FILE
from orpo_exp.reporting.comparison import print_comparison, win_rates, write_comparison
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.answering import Answerer, Line, open_answers, start_answering
from orpo_exp.tasks.generate import as_cases
from orpo_exp.tasks.job import Job


class Side(NamedTuple):
    answers: list[Line]  # One a prompt.
    retained: dict[str, float]


def run(job: Job, folder: RunFolder) -> None:
    config, (model, prompts) = job.config, start_answering(job)
    baseline = Answerer(job, _baseline(config, model.model))
    prompts = prompts.without(baseline.refusal).distinct()
    judge = find_judge(config, job.shared.programs)
    contents = {"model.path": model.fingerprint, "compare.baseline": baseline.fingerprint}
    open_answers(job, folder, prompts, contents)
    ours = answer_once(model, prompts.kept, folder, "answers")
    is_itself = model.fingerprint == baseline.fingerprint
    theirs = answer_once(baseline, prompts.kept, folder, "answers" if is_itself else "baseline")
    lines, figures = judged(prompts.kept, ours, theirs, judge)
    print_comparison(figures, judge is not None)
    about = {"model": model.model.name, "baseline": baseline.model.name, "judge": config.judge.name}
    write_comparison(folder, lines, figures, about)
    records = {"model": model.model.record(), "baseline": baseline.model.record().as_dict()}
    folder.update_summary(status=Status.FINISHED, **records, **figures)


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
    prompts: Sequence[Prompt], ours: Side, theirs: Side, judge: Judge | None
) -> tuple[list[Line], dict[str, Any]]:
    """A line for each prompt, and the figures of them all."""
    duels = [[dict(a), dict(b)] for a, b in zip(ours.answers, theirs.answers, strict=True)]
    merits: list[list[Score]] = [[None, None]] * len(duels)
    merits = judge.merits(as_cases(prompts, duels)) if judge else merits
    lines = []
    for prompt, duel, both in zip(prompts, duels, merits, strict=True):
        line = prompt.origin | {"prompt": prompt.text}
        line |= {
            "answer": duel[0]["answer"],
            "baseline": duel[1]["answer"],
            "outcome": outcome(*both),
        }
        for side, own, merit in zip(("answer", "baseline"), duel, both, strict=True):
            own |= {"reward": merit} if judge else {}
            line[f"{side}_tokens"] = len(own["answer_ids"])
            line |= {f"{side}_{k}": own[k] for k in ("stopped", "looping", "reward") if k in own}
        lines.append(line)
    qualities = {
        name: answer_metrics([duel[place] for duel in duels]) | side.retained
        for place, (name, side) in enumerate({"answers": ours, "baseline_answers": theirs}.items())
    }
    return lines, win_rates(lines) | qualities


def _baseline(config: Config, model: ModelFolder) -> ModelFolder:
    start: dict[str, Any] = {"path": config.compare.baseline}
    if start["path"] is None and (model.path / LINEAGE_FILE).is_file():
        lineage = model.read(LINEAGE_FILE)
        start = lineage.get("start") or lineage["stages"][-1]["start"]
    elif start["path"] is None and model.base is not None:
        return model.base
    elif start["path"] is None:
        raise OrpoError(
            f"{model.name} is no run's export, so it has no starting model to compare with. "
            "Set compare.baseline to a hub name or a folder."
        )
    try:
        found = find_model(start["path"], start.get("commit"))
    except OrpoError as error:
        raise OrpoError(str(error).replace("model.path", "compare.baseline")) from error
    if start.get("fingerprint", found.fingerprint) != found.fingerprint:
        warn(f"{found.name} has changed since the run started from it.")
    return found
