"""`task=compare`: a model's answers against a baseline's, on the same prompts."""

from orpo_exp.config.settings import Config
from orpo_exp.console import warn
from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import ModelFolder, find_model_as
from orpo_exp.jobs.answering import Answerer, answering, answers_identity, start_answering
from orpo_exp.jobs.job import Job
from orpo_exp.jobs.judging import answer_once, judge_for, judged
from orpo_exp.jobs.origins import starting_model, trained_prompts
from orpo_exp.reporting.comparison import print_comparison, write_comparison
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status


def run(job: Job, folder: RunFolder) -> None:
    config, (model, prompts) = job.config, start_answering(job, Answerer)
    baseline = Answerer(job, _baseline(config, model.model))
    prompts = prompts.without(baseline.refusal).distinct()
    judge = judge_for(job, prompts)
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


def _baseline(config: Config, model: ModelFolder) -> ModelFolder:
    if config.compare.baseline is not None:
        return find_model_as("compare.baseline", config.compare.baseline)
    if (start := starting_model(model, "compare.baseline")) is None:
        raise OrpoError(
            f"{model.name} is no run's export, so it has no starting model to compare with. "
            "Set compare.baseline to a hub name or a folder."
        )
    return start
