"""`task=train`: sets a run up or takes it up again, runs the loop, and exports."""

import math
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from orpo_exp import hosts
from orpo_exp.checkpoint import Checkpoints
from orpo_exp.config import Config
from orpo_exp.console import notice, say
from orpo_exp.data.stream import Stream
from orpo_exp.errors import Diverged, Interrupted, OrpoError, explain, first_line
from orpo_exp.folder import RunFolder
from orpo_exp.hf.export import save_base
from orpo_exp.layouts import Workload
from orpo_exp.mesh import make_mesh
from orpo_exp.paths import local_folder
from orpo_exp.report.task import write_run_report
from orpo_exp.run.engine import make_layout, resolved
from orpo_exp.run.export import best_step, export_run
from orpo_exp.run.held_out import HeldOut, print_samples
from orpo_exp.run.inputs import Inputs, Job, load_inputs
from orpo_exp.run.labels import Labels, find_labels
from orpo_exp.run.loop import Loop
from orpo_exp.run.memory import advising
from orpo_exp.run.model_card import earlier_stages
from orpo_exp.run.reference import reference_scores
from orpo_exp.run.resume import check_resumable, identify, resumed_state
from orpo_exp.state import first_weights
from orpo_exp.trackers import RunInfo, Tracker, start_tracker


def train(job: Job, folder: RunFolder) -> None:
    mesh = make_mesh(**asdict(job.config.mesh))
    inputs = load_inputs(job)
    inputs = replace(inputs, config=resolved(inputs.config))
    inputs.require_same_on_hosts()
    config = inputs.config
    stream = Stream(inputs.train, config.train.batch_size, config.train.seed, config.data.shuffle)
    total_steps = config.train.steps or math.ceil(config.train.epochs * stream.steps_per_epoch)
    _check_plan(config, inputs, total_steps)
    identity = identify(inputs)
    if folder.holds_training:
        check_resumable(folder, config, identity, total_steps)
        if _is_over(job, folder, total_steps):
            return

    facts = inputs.check() | {"total_steps": total_steps, "identity": identity}
    labels = find_labels(inputs, inputs.held_out)
    layout = make_layout(config, inputs.model, mesh, _workload(inputs, labels))
    with advising(config, layout), hosts.together():  # Bad weights must leave no run behind.
        load = partial(first_weights, inputs.model, layout.architecture, mesh, config.train.seed)
        start = None if folder.holds_training else load()
    _open_run(job, folder, inputs, facts)
    resume_hint = job.resume_hint.replace("{run_dir}", shlex.quote(str(folder.path)))
    say(f"To resume this run: {resume_hint}")

    with (
        _recorded(job, config, folder, resume_hint) as tracker,
        Checkpoints(folder.checkpoints, partial(_steps_to_keep, config, folder)) as checkpoints,
        hosts.together(),
        advising(config, layout),
    ):
        hosts.gather()  # If process 0 failed just now, the others hear before they use devices.
        trained_reference = held_out_reference = None
        if layout.loss.needs_reference:
            trained_reference, held_out_reference = reference_scores(
                folder, inputs, layout, stream, total_steps, start
            )
        state = resumed_state(config, layout, checkpoints, start, load)
        folder.rewind_metrics(int(state.step))
        hosts.gather()
        held_out = HeldOut(inputs, layout, folder, tracker, labels, held_out_reference)
        loop = Loop(
            config,
            folder,
            layout,
            stream,
            total_steps,
            checkpoints,
            tracker,
            held_out,
            trained_reference,
        )
        state = loop.run(state)
        checkpoints.wait()
        export_run(folder, checkpoints, config, state.params, inputs.model)
    _print_outcome(folder)


def _check_plan(config: Config, inputs: Inputs, total_steps: int) -> None:
    if not len(inputs.train):
        raise OrpoError(
            f"Every prompt of {inputs.corpus.name} was held out, which leaves nothing to train on. "
            "Lower data.eval_fraction, or set it to 0."
        )
    wanted = config.export.step
    if wanted == "best" and not len(inputs.held_out):
        raise OrpoError(
            "export.step=best needs held-out data, and there is none. "
            "Raise data.eval_fraction, or set data.eval_path."
        )
    if isinstance(wanted, int) and wanted > total_steps:
        raise OrpoError(f"export.step={wanted} is past the last step. Use {total_steps} or less.")


def _is_over(job: Job, folder: RunFolder, total_steps: int) -> bool:
    status = folder.summary["status"] if folder.summary["total_steps"] == total_steps else None
    if status == "diverged" and job.trial is not None:  # It would only do so again.
        raise Diverged(folder.summary["error"])
    if status == "finished":
        say(f"The run in {folder.path} is already finished, and stays as it is.")
        if job.trial is None:
            say("More steps or epochs would reopen it, and task=export exports it again.")
    return status == "finished"


def _workload(inputs: Inputs, labels: Labels | None) -> Workload:
    trained, others = inputs.train.index["lengths"], [inputs.held_out.index["lengths"]]
    others += [] if labels is None else [labels.longest]
    batch_size = min(inputs.config.train.batch_size, len(trained))
    return Workload(trained, np.concatenate([trained, *others]), batch_size)


def _open_run(job: Job, folder: RunFolder, inputs: Inputs, facts: dict[str, Any]) -> None:
    if not len(inputs.held_out):
        notice("nothing is held out, so evaluation is skipped. See data.eval_fraction.")
    facts |= {"model": inputs.model.record(), "earlier_stages": earlier_stages(inputs.model)}
    facts |= {"held_out": inputs.held_out.corpus.fingerprint}
    if folder.holds_training:
        folder.update_summary(status="running", error=None, **facts)
    else:
        asked = None if job.trial else os.environ.get("WANDB_RUN_ID")  # Trials must not share one.
        run_id = hosts.gather(asked or secrets.token_hex(6))[0]
        folder.start_summary("train", status="running", id=run_id, step=0, **facts)
    folder.write_config(inputs.config.as_dict())
    inputs.list_lost_rows(folder)
    chat, facts = inputs.chat, inputs.corpus.facts
    template = chat.template if facts["used_template"] or not chat.is_built_in else None
    if hosts.is_main():
        save_base(inputs.model, chat.tokenizer, template, facts["end_ids"], folder.base)


@contextmanager
def _recorded(job: Job, config: Config, folder: RunFolder, resume_hint: str) -> Iterator[Tracker]:
    """Starts the tracker, and sees that the folder and the tracker learn how the run ended."""
    tracker = Tracker()
    try:
        if hosts.is_main():
            local = local_folder(folder.path)
            info = RunInfo(folder.summary["id"], local, config.as_dict(), job.trial)
            tracker = start_tracker(config.tracker, info)
        yield tracker
        folder.secure_metrics()
        folder.update_summary(status="finished", step=folder.summary["total_steps"])
        if hosts.is_main():
            write_run_report(folder)
    except (Interrupted, KeyboardInterrupt) as stop:
        folder.secure_metrics()
        folder.update_summary(status="interrupted")
        stop.args = (f"{str(stop) or 'Stopped.'} To resume: {resume_hint}",)
        if isinstance(stop, KeyboardInterrupt) and hosts.count() == 1:
            raise Interrupted(*stop.args) from None
        raise
    except Exception as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        with suppress(OSError):  # The disk may be what failed.
            folder.update_summary(status=status, error=explain(error) or first_line(error))
            folder.secure_metrics()
            if status == "diverged" and hosts.is_main():
                write_run_report(folder)
        raise
    finally:
        tracker.finish(folder.summary)


def _steps_to_keep(config: Config, folder: RunFolder, steps: list[int]) -> set[int]:
    latest = sorted(steps)[-config.train.keep_checkpoints :]  # 0 keeps them all.
    wanted = (best_step(steps, folder.evaluations()), config.export.step)
    return {*latest, *(step for step in steps if step in wanted)}


def _print_outcome(folder: RunFolder) -> None:
    summary, evaluations = folder.summary, folder.evaluations()
    say(f"\nFinished {summary['total_steps']} steps.")
    if evaluations:
        before, after = evaluations[min(evaluations)], evaluations[max(evaluations)]
        count = summary["split"]["eval"]
        for name, title in (
            ("pair_accuracy", f"Held-out accuracy on {count} pairs"),
            ("classification_accuracy", f"Classification accuracy on {count} texts"),
        ):
            if name in after:
                say(f"{title}: {before[name]:.1%} before, {after[name]:.1%} after")
        say(f"Held-out loss: {before['loss']:.4f} before, {after['loss']:.4f} after")
    print_samples(folder)
    rows = summary["rows"]
    say(f"\nRows:     {rows['used']:,} used, {rows['skipped']:,} skipped, {rows['cut']:,} cut")
    say(f"Run:      {folder.path}")
    say(f"Report:   {folder.path / 'report.html'}")
    say(f"Model:    {folder.export} (step {summary['export']['step']})")
