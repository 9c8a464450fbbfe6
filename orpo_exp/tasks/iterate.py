"""`task=iterate`: rounds of sampling, judging and training, each compared with the start."""

import shutil
from dataclasses import replace
from typing import Any

from orpo_exp.config.settings import Config, JudgeSettings
from orpo_exp.console import say
from orpo_exp.data.prompts import Prompts, read_prompts
from orpo_exp.data.sources import find_source, find_sources
from orpo_exp.errors import OrpoError
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.hf.folder import CONFIG_FILE, find_model
from orpo_exp.hf.hub import open_repo
from orpo_exp.hf.model_card import LINEAGE_FILE
from orpo_exp.parallel import hosts
from orpo_exp.reporting.comparison import print_comparison, write_comparison
from orpo_exp.storage.paths import files_below, in_bucket, read_json, write_json
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.answering import (
    Answerer,
    fingerprint_of,
    list_skipped,
    open_answers,
    start_answering,
)
from orpo_exp.tasks.compare import answer_once, judged
from orpo_exp.tasks.dispatch import run_job
from orpo_exp.tasks.export import upload_export
from orpo_exp.tasks.inputs import for_other_data
from orpo_exp.tasks.job import Job
from orpo_exp.tasks.pairs import write_pairs

_DECIDING = (
    *("loss.", "optim.", "model.lora.", "model.add_tokens", "generate.samples", "data.max_length"),
    *("train.batch_size", "train.epochs", "train.steps"),
    *("judge.name", "judge.path", "judge.model", "judge.criteria"),
)


def run(job: Job, folder: RunFolder) -> None:
    config = job.config
    _check(config, folder)
    start, prompts = start_answering(job)
    trained, held_out = _split(job, start, prompts)
    judge = find_judge(config, job.shared.programs)
    assert judge is not None
    contents = {"model.path": start.fingerprint, "data.eval_path": fingerprint_of(held_out)}
    open_answers(job, folder, trained, contents, _DECIDING)
    list_skipped(folder, held_out, "eval_skipped.jsonl")
    folder.update_summary(model=start.model.record())
    baseline = answer_once(start, held_out.kept, folder, "baseline")

    rounds = folder.summary.rounds
    for number in range(len(rounds) + 1, config.iterate.rounds + 1):
        say(f"\nRound {number} of {config.iterate.rounds}")
        name, seed = f"round_{number}", config.train.seed + number - 1
        if not _is_paired(folder, number):
            latest = _tuned(job, folder, number - 1) if number > 1 else start
            answers = latest.answer(trained.kept, config.generate, seed, folder, f"{name}_samples")
            latest.release()
            counts = write_pairs(folder, f"{name}/", trained.kept, answers, judge)
            folder.update_summary(pairing={"round": number, **counts})
        run_job(_training(job, folder, number))
        ours = answer_once(_tuned(job, folder, number), held_out.kept, folder, f"{name}_held_out")
        lines, figures = judged(held_out.kept, ours, baseline, judge)
        print_comparison(figures, has_judge=True)
        folder.write_lines(f"{name}/comparison.jsonl", lines)
        rounds = [*rounds, figures | {"pairing": folder.summary.pairing}]
        folder.update_summary(rounds=rounds, **figures)

    last = RunFolder(folder.path / f"round_{len(rounds)}")
    about = {"model": f"Round {len(rounds)}", "baseline": start.model.name, "rounds": rounds}
    lines = last.read_lines("comparison.jsonl")
    write_comparison(folder, lines, rounds[-1], about | {"judge": config.judge.name})
    hosts.on_main("exported", lambda: _copy_export(last, folder))
    folder.update_summary(status=Status.FINISHED, export=last.summary.export)
    say(f"Model:  {folder.export}")
    upload_export(folder, config)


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


def _is_paired(folder: RunFolder, number: int) -> bool:
    """A judge may not say the same twice, and a round that has begun must keep its data."""
    is_recorded = folder.summary.pairing.get("round") == number
    return is_recorded and (folder.path / f"round_{number}" / "pairs.jsonl").exists()


def _tuned(job: Job, folder: RunFolder, number: int) -> Answerer:
    return Answerer(job, find_model(str(folder.path / f"round_{number}" / "export")))


def _training(job: Job, folder: RunFolder, number: int) -> Job:
    config, path = job.config, folder.path / f"round_{number}"
    model, name = config.model, config.tracker.name or folder.path.name
    if number > 1:
        earlier = str(folder.path / f"round_{number - 1}" / "export")
        model = replace(model, path=earlier, revision=None, base_path=None, add_tokens=False)
    pairs: dict[str, Any] = {
        "path": str(path / "pairs.jsonl"),
        "eval_fraction": 0.0,
        "retain_path": None,
    }
    own = replace(
        config,
        task="train",
        run_dir=str(path),
        model=model,
        data=replace(for_other_data(config.data), **pairs),
        judge=JudgeSettings(),
        export=replace(config.export, hub_repo=None),
        tracker=replace(
            config.tracker, name=f"{name} round {number}", group=config.tracker.group or name
        ),
    )
    rows = folder.read_lines(f"{path.name}/pairs.jsonl") if in_bucket(path) else None
    return Job(own, lambda _: job.resume_hint(folder.path), data=rows, shared=job.shared)


def _copy_export(last: RunFolder, folder: RunFolder) -> None:
    names = sorted(files_below(last.export), key=lambda name: name == CONFIG_FILE)
    with folder.written.exporting(names) as place:
        for name in names:
            if (target := place(name)) and name == LINEAGE_FILE:  # What task=compare goes back to.
                start: dict[str, Any] = {"start": folder.summary.model.as_dict()}
                write_json(target, read_json(last.export / name) | start)
            elif target:
                with (last.export / name).open("rb") as reader, target.open("wb") as writer:
                    shutil.copyfileobj(reader, writer)
