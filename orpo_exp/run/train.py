"""`task=train`: sets a run up or takes it up again, runs the loop, and exports."""

import math
import secrets
import shlex
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from orpo_exp.checkpoint import Checkpoints
from orpo_exp.config import Config
from orpo_exp.console import notice, say
from orpo_exp.data.stream import Stream
from orpo_exp.errors import Interrupted, OrpoError, first_line
from orpo_exp.hf.export import save_base
from orpo_exp.hf.weights import abstract_params, load_params
from orpo_exp.layouts import Layout
from orpo_exp.mesh import make_mesh
from orpo_exp.run.engine import make_layout
from orpo_exp.run.export import best_step, export_run
from orpo_exp.run.folder import RunFolder
from orpo_exp.run.inputs import Inputs, Job, load_inputs
from orpo_exp.run.loop import Diverged, Loop
from orpo_exp.run.resume import check_resumable, identify
from orpo_exp.run.samples import print_samples, sample_answers
from orpo_exp.state import TrainState, default_dtype, new_state
from orpo_exp.trackers import RunInfo, start_tracker


def train(job: Job, folder: RunFolder) -> None:
    folder.refuse_strangers()
    mesh = make_mesh(**asdict(job.config.mesh))
    inputs = load_inputs(job)
    model = replace(inputs.config.model, dtype=inputs.config.model.dtype or default_dtype())
    config = replace(inputs.config, model=model)
    stream = Stream(inputs.train, config.train.batch_size, config.train.seed, config.data.shuffle)
    total_steps = config.train.steps or math.ceil(config.train.epochs * stream.steps_per_epoch)
    _check_plan(config, inputs, total_steps)
    identity = identify(config, inputs)
    if folder.holds_training:
        check_resumable(folder, config, identity, total_steps)
        if folder.summary["status"] == "finished" and folder.summary["total_steps"] == total_steps:
            say(f"The run in {folder.path} is already finished, and stays as it is.")
            say("More steps or epochs would reopen it, and task=export exports it again.")
            return

    checks = inputs.check()
    if not len(inputs.held_out):
        notice("nothing is held out, so evaluation is skipped. See data.eval_fraction.")
    lengths = np.concatenate([inputs.train.index["lengths"], inputs.held_out.index["lengths"]])
    layout = make_layout(config, inputs.model.spec, mesh, lengths, config.train.batch_size)
    is_new = not folder.holds_training
    state = _first_state(config, inputs, layout) if is_new else None  # Bad weights leave no run.
    facts = {"total_steps": total_steps, "identity": identity, "model": inputs.model.record()}
    _open_run(folder, config, inputs, facts | checks)
    resume_hint = job.resume_hint.replace("{run_dir}", shlex.quote(str(folder.path)))
    say(f"To resume this run: {resume_hint}")

    info = RunInfo(folder.summary["id"], folder.path, config.as_dict(), job.sweep)
    tracker, keep = None, partial(_steps_to_keep, config, folder)
    try:
        tracker = start_tracker(config.tracker, info)
        with Checkpoints(folder.checkpoints, keep) as checkpoints:
            state = state or _resumed_state(config, inputs, layout, checkpoints)
            folder.rewind_metrics(int(state.step))
            if int(state.step) == 0:
                _record_samples("before", folder, inputs, state)
            loop = Loop(
                config, folder, layout, stream, inputs.held_out, total_steps, checkpoints, tracker
            )
            state = loop.run(state)
            _record_samples("after", folder, inputs, state)
            checkpoints.wait()
            export_run(folder, checkpoints, config.export, state.params)
        folder.update_summary(status="finished", step=total_steps)
    except (Interrupted, KeyboardInterrupt) as stop:
        folder.update_summary(status="interrupted")
        raise Interrupted(f"{str(stop) or 'Stopped.'} To resume: {resume_hint}") from None
    except Exception as error:
        status = "diverged" if isinstance(error, Diverged) else "failed"
        folder.update_summary(status=status, error=first_line(error))
        raise
    finally:
        if tracker is not None:
            tracker.finish(folder.summary["status"])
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


def _open_run(folder: RunFolder, config: Config, inputs: Inputs, facts: dict[str, Any]) -> None:
    if folder.holds_training:
        folder.update_summary(status="running", error=None, **facts)
    else:
        folder.start_summary("train", status="running", id=secrets.token_hex(6), step=0, **facts)
    folder.write_config(config.as_dict())
    inputs.list_lost_rows(folder)
    chat, facts = inputs.chat, inputs.corpus.facts
    template = chat.template if facts["used_template"] or not chat.is_built_in else None
    save_base(inputs.model, chat.tokenizer, template, facts["end_ids"], folder.base)


def _first_state(config: Config, inputs: Inputs, layout: Layout) -> TrainState:
    params = load_params(inputs.model, layout.mesh)
    return new_state(params, layout.architecture, layout.mesh, config.optim)


def _resumed_state(
    config: Config, inputs: Inputs, layout: Layout, checkpoints: Checkpoints
) -> TrainState:
    if not (steps := checkpoints.steps()):
        say("The run has no checkpoint yet, so it starts from the beginning.")
        return _first_state(config, inputs, layout)
    say(f"Resuming after step {steps[-1]}.")
    shapes = abstract_params(layout.architecture, layout.mesh)
    like = new_state(shapes, layout.architecture, layout.mesh, config.optim)
    return checkpoints.restore(steps[-1], like)


def _steps_to_keep(config: Config, folder: RunFolder, steps: list[int]) -> set[int]:
    latest = sorted(steps)[-config.train.keep_checkpoints :]  # 0 keeps them all.
    wanted = (best_step(steps, folder.evaluations()), config.export.step)
    return {*latest, *(step for step in steps if step in wanted)}


def _record_samples(when: str, folder: RunFolder, inputs: Inputs, state: TrainState) -> None:
    if answers := sample_answers(inputs, state.architecture, state.params):
        folder.update_summary(samples=folder.summary.get("samples", {}) | {when: answers})


def _print_outcome(folder: RunFolder) -> None:
    summary, evaluations = folder.summary, folder.evaluations()
    say(f"\nFinished {summary['total_steps']} steps.")
    if evaluations:
        before, after = evaluations[min(evaluations)], evaluations[max(evaluations)]
        count = summary["split"]["eval"]
        if "pair_accuracy" in after:
            change = f"{before['pair_accuracy']:.1%} before, {after['pair_accuracy']:.1%} after"
            say(f"Held-out accuracy on {count} pairs: {change}")
        say(f"Held-out loss: {before['loss']:.4f} before, {after['loss']:.4f} after")
    print_samples(summary.get("samples", {}))
    rows = summary["rows"]
    say(f"\nRows:     {rows['used']:,} used, {rows['skipped']:,} skipped, {rows['cut']:,} cut")
    say(f"Run:      {folder.path}")
    say(f"Metrics:  {folder.metrics_file}")
    say(f"Model:    {folder.export} (step {summary['export']['step']})")
