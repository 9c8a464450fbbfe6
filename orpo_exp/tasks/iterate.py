"""`task=iterate`: rounds of sampling, judging and training, each compared with the start."""

from dataclasses import replace
from typing import Any

from orpo_exp.config.settings import Config, JudgeSettings
from orpo_exp.console import say
from orpo_exp.data.prompts import Prompts, read_prompts
from orpo_exp.data.sources import find_source, find_sources
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges import Judge
from orpo_exp.evaluation.judges.find import find_judge, judge_identity
from orpo_exp.hf.folder import CONFIG_FILE, find_model, find_model_as
from orpo_exp.hf.hub import open_repo
from orpo_exp.jobs.answering import (
    Answerer,
    answering,
    answers_identity,
    fingerprint_of,
    list_skipped,
    start_answering,
)
from orpo_exp.jobs.dispatch import run_job
from orpo_exp.jobs.inputs import for_other_data
from orpo_exp.jobs.job import Job
from orpo_exp.parallel import hosts
from orpo_exp.reporting.comparison import print_comparison, write_comparison
from orpo_exp.storage.identity import Identity, changed_keys, code_key, refuse_changes
from orpo_exp.storage.paths import in_bucket
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.compare import answer_once, judged
from orpo_exp.tasks.export import export_run, upload_export
from orpo_exp.tasks.pairs import write_pairs
from orpo_exp.training.checkpoint import Checkpoints
from orpo_exp.training.setup import with_rate_for_model


def run(job: Job, folder: RunFolder) -> None:
    config = job.config
    _check(config, folder)
    start, prompts = start_answering(job)
    if not folder.summary.identity:
        config = with_rate_for_model(config, start.model)
        job = replace(job, config=config)
    trained, held_out = _split(job, start, prompts)
    identity = _identity(config, start, trained, held_out)
    is_mended = _is_judge_mended(folder, judge_identity(config))
    # The judge decides nothing that is stored until a round has its pairs.
    binds_judge = folder.summary.pairings and not is_mended
    whole_identity = identity | judge_identity(config)
    refuse_changes(
        folder.path, folder.summary.identity, whole_identity if binds_judge else identity
    )
    if _is_finished(config, folder):
        return
    _require_last_round(config, folder, is_mended)

    judge = find_judge(config, job.shared.programs)
    assert judge is not None
    before = folder.summary
    kept: dict[str, Any] = {"model": start.model.record(), "pairings": before.pairings}
    kept |= {"rounds": [] if is_mended else before.rounds, "judge_name": config.judge.name}
    kept |= {"export": before.export} if before.export else {}
    with answering(job, folder, trained, identity, **kept):
        folder.update_summary(identity=whole_identity)
        list_skipped(folder, held_out, "eval_skipped.jsonl")
        baseline = answer_once(start, held_out.kept, folder, "baseline")
        for number in range(len(folder.summary.rounds) + 1, config.iterate.rounds + 1):
            say(f"\nRound {number} of {config.iterate.rounds}")
            _train_round(job, folder, number, start, trained, judge)
            name, tuned = f"round_{number}", _tuned(job, folder, number)
            ours = answer_once(tuned, held_out.kept, folder, f"{name}_held_out")
            lines, figures = judged(held_out.kept, ours, baseline, judge, seen=())
            print_comparison(figures, has_judge=True)
            folder.write_lines(f"{name}/comparison.jsonl", lines)
            own = figures | {"pairing": folder.summary.pairings[number - 1]}
            folder.update_summary(rounds=[*folder.summary.rounds, own])
        _conclude(job, folder)
    say(f"Model:  {folder.export}")
    upload_export(folder, config)


def _train_round(
    job: Job, folder: RunFolder, number: int, start: Answerer, prompts: Prompts, judge: Judge
) -> None:
    """A judge may not say the same twice, so a round that has its pairs keeps them."""
    name, pairings = f"round_{number}", folder.summary.pairings
    if len(pairings) < number or not (folder.path / name / "pairs.jsonl").exists():
        latest = _tuned(job, folder, number - 1) if number > 1 else start
        settings, seed = job.config.generate, job.config.train.seed + number - 1
        answers = latest.answer(prompts.kept, settings, seed, folder, f"{name}_samples")
        latest.release()
        counts = write_pairs(folder, f"{name}/", latest, prompts.kept, answers, judge)
        folder.update_summary(pairings=[*pairings[: number - 1], {"round": number, **counts}])
    if _round(folder, number).summary.status != Status.FINISHED:
        run_job(_training(job, folder, number))


def _conclude(job: Job, folder: RunFolder) -> None:
    last = _round(folder, len(folder.summary.rounds))
    folder.update_summary(**folder.summary.rounds[-1])
    write_comparison(folder, last.read_lines("comparison.jsonl"))
    with Checkpoints(last.checkpoints, job.shared.programs) as checkpoints:
        export_run(last, checkpoints, job.config, job.shared.programs, into=folder)
    folder.update_summary(status=Status.FINISHED)


def _identity(config: Config, start: Answerer, trained: Prompts, held_out: Prompts) -> Identity:
    contents = {"data.eval_path": fingerprint_of(held_out)}
    if (text := start.retained_text) is not None:
        contents["data.retain_path"] = text.corpus.fingerprint
    if config.loss.reference is not None:
        contents["loss.reference"] = find_model_as(
            "loss.reference", config.loss.reference
        ).fingerprint
    return answers_identity(config, trained, {"model.path": start}, contents)


def _is_judge_mended(folder: RunFolder, judge: Identity) -> bool:
    """Its code raised an error, and has changed since. Every round is then compared again."""
    stored = {key: x for key, x in folder.summary.identity.items() if key in judge}
    has_raised = (folder.summary.error or "").startswith("judge.name=")
    return has_raised and changed_keys(stored, judge) == [code_key("judge.name")]


def _is_finished(config: Config, folder: RunFolder) -> bool:
    """Then nothing changes. Only an export that is gone is written again."""
    summary = folder.summary
    if summary.status != Status.FINISHED or len(summary.rounds) < config.iterate.rounds:
        return False
    if summary.export is None or not (folder.export / CONFIG_FILE).exists():
        return False
    if config.is_typed("export.dtype") and config.export.dtype != summary.export.dtype:
        raise OrpoError(
            f"{folder.path} is finished, with export.dtype={summary.export.dtype}. Undo the "
            f"change, or remove {folder.export} to have it written again from the last round."
        )
    say(f"The rounds in {folder.path} are already finished, and stay as they are.")
    upload_export(folder, config)
    return True


def _require_last_round(config: Config, folder: RunFolder, is_mended: bool) -> None:
    """The next round starts from its export, and the final export from its checkpoint."""
    done = len(folder.summary.rounds)
    needed = "checkpoints" if done == config.iterate.rounds else f"export/{CONFIG_FILE}"
    for number in range(1 if is_mended else max(done, 1), done + 1):
        if not (path := folder.path / f"round_{number}" / needed).exists():
            raise OrpoError(
                f"{path} is gone, and this job needs it. Restore it, or go on in a new run_dir "
                f"with model.path={folder.export}."
            )


def _round(folder: RunFolder, number: int) -> RunFolder:
    with hosts.together("round read"):
        return RunFolder(folder.path / f"round_{number}")


def _check(config: Config, folder: RunFolder) -> None:
    if config.train.patience or config.export.step != "last":
        raise OrpoError(
            "task=iterate trains on all of a round's pairs, and compares afterwards. "
            "Leave out train.patience and export.step."
        )
    if config.data.test_fraction:
        raise OrpoError(
            "task=iterate makes no choice on its held-out prompts, so they are its test set. "
            "Leave out data.test_fraction."
        )
    if (done := len(folder.summary.rounds)) > config.iterate.rounds:
        raise OrpoError(
            f"{folder.path} already has {done} rounds. Set iterate.rounds to {done} or more. "
            "Each earlier round's model is in its own folder's export/."
        )
    if not folder.summary.identity:
        folder.refuse_foreign_files()
    if config.export.hub_repo:
        hosts.on_main("hub checked", lambda: open_repo(config.export))


def _split(job: Job, start: Answerer, prompts: Prompts) -> tuple[Prompts, Prompts]:
    """Those to sample for training, and the held-out ones. No prompt is among both."""
    data = job.config.data
    named = data.eval_path if job.eval_data is None else job.eval_data
    if named is not None or data.eval_split:
        sources = (
            [find_source(data.path, data, True)]
            if named is None
            else find_sources(named, data, True)
        )
        held_out = read_prompts(sources, data, start.chat.tokenizer.decode).without(start.refusal)
        taken = {prompt.hash for prompt in held_out.kept}
        trained = prompts.without(
            lambda p: "the prompt is held out too" if p.hash in taken else None
        )
        return trained, held_out.distinct()
    sides = [
        [p for p in prompts.kept if (p.hash / 2.0**64 < data.eval_fraction) == x] for x in (0, 1)
    ]
    if not all(sides):
        raise OrpoError(
            f"data.eval_fraction={data.eval_fraction} holds out {len(sides[1])} of the "
            f"{len(prompts.kept)} prompts, and task=iterate needs some on each side. "
            "Change it, or set data.eval_path."
        )
    return prompts._replace(kept=sides[0]), Prompts("held out", sides[1], []).distinct()


def _tuned(job: Job, folder: RunFolder, number: int) -> Answerer:
    return Answerer(job, find_model(str(folder.path / f"round_{number}" / "export")))


def _training(job: Job, folder: RunFolder, number: int) -> Job:
    config, path = job.config, folder.path / f"round_{number}"
    model, name = config.model, config.tracker.name or folder.path.name
    max_length = config.data.max_length
    if number > 1:
        earlier = str(folder.path / f"round_{number - 1}" / "export")
        model = replace(model, path=earlier, revision=None, base_path=None, add_tokens=False)
        max_length = _round(folder, number - 1).stored_settings()["data.max_length"]
    pairs: dict[str, Any] = {
        "path": str(path / "pairs.jsonl"),
        "eval_fraction": 0.0,
        "retain_path": None,
        "max_length": max_length,
    }
    own = replace(
        config,
        task="train",
        run_dir=str(path),
        model=model,
        data=replace(for_other_data(config.data), **pairs),
        judge=JudgeSettings(),
        # The next round starts from this export, so it is never rounded.
        export=replace(config.export, hub_repo=None, dtype="float32"),
        typed=config.typed
        and config.typed | {"model.path", "data.path", "export.dtype", "optim.lr"},
        tracker=replace(
            config.tracker, name=f"{name} round {number}", group=config.tracker.group or name
        ),
    )
    rows = folder.read_lines(f"{path.name}/pairs.jsonl") if in_bucket(path) else None
    return Job(own, lambda _: job.resume_hint(folder.path), data=rows, shared=job.shared)
