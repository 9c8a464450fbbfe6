"""`task=train`: sets a run up or takes it up again, runs the loop, and exports."""

import math
from dataclasses import asdict, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

from jax.sharding import Mesh

from orpo_exp.config.marks import Result
from orpo_exp.config.settings import Config, flatten
from orpo_exp.console import describe, notice, say
from orpo_exp.data.stream import Stream
from orpo_exp.errors import Diverged, OrpoError
from orpo_exp.evaluation.held_out import Evaluation
from orpo_exp.evaluation.judges.find import find_judge, judge_identity
from orpo_exp.evaluation.reference import score_for_run
from orpo_exp.hf.hub import open_repo
from orpo_exp.jobs.final_scores import is_quantised, score_test_set, score_unquantised
from orpo_exp.jobs.inputs import Inputs, load_inputs
from orpo_exp.jobs.job import Job
from orpo_exp.jobs.recording import open_run, recorded, run_info
from orpo_exp.jobs.shape import fitting_window
from orpo_exp.parallel import hosts
from orpo_exp.parallel.mesh import make_mesh
from orpo_exp.parallel.programs import Programs
from orpo_exp.reporting.outcome import print_outcome
from orpo_exp.reporting.trackers import Tracker
from orpo_exp.storage.identity import Identity, identify, refuse_changes
from orpo_exp.storage.paths import in_bucket
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.export import export_run, pick_step, upload_export
from orpo_exp.training import hooks
from orpo_exp.training.callbacks import Callbacks
from orpo_exp.training.checkpoint import Checkpoints
from orpo_exp.training.layout import Layout
from orpo_exp.training.loop import Hook, Loop, runs_ahead
from orpo_exp.training.memory import explain_out_of_memory
from orpo_exp.training.reference import Reference
from orpo_exp.training.resume import check_resumable, resumed_state
from orpo_exp.training.setup import (
    check_loss,
    make_layout,
    with_device_defaults,
    with_rate_for_model,
)
from orpo_exp.training.state import initial_weights
from orpo_exp.training.trainer import Trainer
from orpo_exp.training.workload import Workload


def run(job: Job, folder: RunFolder) -> None:
    mesh = make_mesh(**asdict(job.config.mesh))
    check_loss(job.config)
    inputs = _fitted_inputs(job, folder, mesh)
    inputs = replace(inputs, config=with_device_defaults(inputs.config))
    is_new = not folder.summary.is_training_run
    if is_new:
        inputs = replace(inputs, config=with_rate_for_model(inputs.config, inputs.model))
    inputs.require_same_on_hosts()
    config, programs = inputs.config, job.shared.programs
    stream = Stream(
        inputs.train,
        config.train.batch_size,
        config.train.seed,
        config.data.shuffle,
        config.data.weights,
    )
    total_steps = config.train.steps or math.ceil(config.train.epochs * stream.steps_per_epoch)
    _check_plan(inputs, total_steps)
    if job.rung and not len(inputs.held_out):
        raise OrpoError(
            "hydra.sweeper.halving needs held-out data, and there is none. Raise "
            "data.eval_fraction, or set data.eval_path."
        )
    identity = _identity(inputs)
    if not is_new:
        check_resumable(folder, config, identity, total_steps)
        identity = folder.summary.identity | identity
    fit = cache(partial(make_layout, config, inputs.model, mesh, _workload(inputs), programs))
    is_over = not is_new and _is_over(job, folder, total_steps)
    if not is_over:
        _check_export_step(config, folder, programs)
        _check_hub(job)
        checks = inputs.check(job.shared)
        _print_settings(config)
        _train(job, folder, inputs, fit(), stream, total_steps, identity=identity, **checks)
    if folder.summary.status != Status.FINISHED:
        return
    if job.is_tested and len(inputs.test) and not folder.summary.test:
        score_test_set(folder, inputs, fit())
        is_over &= job.trial is not None  # A run alone may have been stopped before its test.
    if not is_over:
        print_outcome(folder)
        upload_export(folder, config)


def _train(
    job: Job,
    folder: RunFolder,
    inputs: Inputs,
    layout: Layout,
    stream: Stream,
    total_steps: int,
    **fields: Any,
) -> None:
    """To the end and the export, or to the job's rung. `fields` are more of the summary's."""
    config, programs, memo = inputs.config, layout.programs, inputs.start_memo(job.memo)
    load = partial(
        initial_weights, inputs.model, layout.architecture, layout.mesh, config.train.seed
    )
    with (
        explain_out_of_memory(config, layout),
        hosts.together("loaded"),
    ):  # Bad weights must leave no run.
        judge = find_judge(config, programs) if config.train.samples else None
        start = None if folder.summary.is_training_run else load()
    was_killed = folder.summary.status == Status.RUNNING
    open_run(job, folder, inputs, stream, total_steps, **fields)

    keep = partial(hooks.steps_to_keep, config, folder)
    with (
        recorded(job, config, folder) as tracker,
        Checkpoints(folder.checkpoints, programs, keep) as checkpoints,
        hosts.together("trained"),
        explain_out_of_memory(config, layout),
    ):
        callbacks = Callbacks(config.train.callbacks, run_info(job, config, folder))
        hosts.barrier("started")  # If process 0 has failed, the others must not use their devices.
        reference = None
        if layout.loss.needs_reference:
            reference = Reference(lambda: (layout.scorer, start or load()))
            own_memo = memo
            if (other := inputs.reference) is not None:
                reference, own_memo = inputs.reference_of(other, layout), memo.of(other.fingerprint)
            held_out, window = inputs.held_out, inputs.window
            score_for_run(
                reference, folder, stream, total_steps, held_out, layout.loss, window, own_memo
            )
        state = resumed_state(config, layout, checkpoints, start, load)
        trainer = Trainer(config, layout, state, reference, total_steps)
        folder.rewind(trainer.steps_started)
        if was_killed and in_bucket(folder.path) and config.tracker.kind == "wandb":
            _log_again(folder, tracker)
        evaluator = inputs.evaluator(inputs.held_out, judge)
        evaluation = Evaluation(evaluator, folder, tracker.log_table, memo)
        loop = Loop(
            trainer,
            stream.batch,
            total_steps,
            _hooks(inputs, layout, folder, checkpoints, tracker, callbacks, evaluation),
            folder.summary.stopped_early,
            runs_ahead=runs_ahead(trainer),
            pause_at=math.ceil(total_steps * Fraction(job.rung or 1)),
        )
        loop.run()
        if job.rung and not loop.is_finished:
            _pause(job.rung, loop, folder, evaluation, callbacks, tracker)
            return
        params = trainer.weights[0]
        if is_quantised(layout) and len(inputs.held_out):
            del loop, trainer, state  # Their quantised weights make room.
            start = None
            step = pick_step(config.export.step, checkpoints.steps(), folder)
            score_unquantised(folder, inputs, layout, judge, step)
        export_run(folder, checkpoints, config, programs, params, inputs.model)


def _fitted_inputs(job: Job, folder: RunFolder, mesh: Mesh) -> Inputs:
    """With the largest default window that fits, and the evaluation that the run began with."""
    inputs = load_inputs(job)
    if len(inputs.train):
        window = fitting_window(job.config, inputs.model, mesh, _workload(inputs))
        if window != inputs.config.data.max_length:
            notice(f"the longest examples would not fit in memory, so data.max_length is {window}.")
            data = replace(job.config.data, max_length=window)
            inputs = load_inputs(replace(job, config=replace(job.config, data=data)))
    if folder.summary.split.eval_was_trained_on:
        inputs = replace(inputs, held_out=inputs.eval_given)
    return inputs


def _identity(inputs: Inputs) -> Identity:
    config = inputs.config
    results = [Result.TRAINING, Result.ANSWERS] if config.train.samples else [Result.TRAINING]
    identity = identify(config, results, inputs.contents())
    if inputs.eval_corpus is not None:
        del identity["data.eval_fraction"]
    return identity


def _print_settings(config: Config) -> None:
    flat = flatten(config.as_dict())
    keys = ["loss.name", "loss.beta", "loss.gamma", "loss.nll_scope", "optim.lr", "data.max_length"]
    if config.loss.name == "sft":
        keys.remove("loss.beta")
    say(f"Settings: {' '.join(f'{key}={flat[key]}' for key in keys if key in flat)}")


def _log_again(folder: RunFolder, tracker: Tracker) -> None:
    """The end of W&B's offline log may have been lost with the killed job's machine."""
    for line in folder.metrics:
        metrics = {name: value for name, value in line.items() if name not in ("step", "split")}
        tracker.log(line["split"], line["step"], metrics)


def _pause(
    rung: str,
    loop: Loop,
    folder: RunFolder,
    evaluation: Evaluation,
    callbacks: Callbacks,
    tracker: Tracker,
) -> None:
    """No hook sees a rung's own evaluation, so it can't change where or how the run ends."""
    step = loop.step
    if step not in folder.evaluations():
        metrics = evaluation.evaluate(loop.trainer)
        metrics |= callbacks.added_at_rung(loop, metrics)
        say(f"Step {step}, {folder.summary.split.evaluated}: {describe(metrics)}")
        folder.log("eval", step, metrics | {"rung": rung})
        tracker.log("eval", step, metrics)
        folder.flush_metrics()
    found = {k: v for k, v in folder.evaluations()[step].items() if k not in ("split", "rung")}
    rungs = folder.summary.rungs | {rung: found}
    folder.update_summary(status=Status.PAUSED, eval=found, rungs=rungs)
    say(f"Paused after {step} of {loop.total_steps} steps.")


def _hooks(
    inputs: Inputs,
    layout: Layout,
    folder: RunFolder,
    checkpoints: Checkpoints,
    tracker: Tracker,
    callbacks: Callbacks,
    evaluation: Evaluation,
) -> list[Hook]:
    train = inputs.config.train
    wanted = [
        callbacks if train.callbacks else None,
        hooks.Logging(folder.log),
        hooks.Logging(tracker.log),
        hooks.DivergenceCheck(folder, checkpoints),
        hooks.ProgressBar(folder.summary.split.evaluated),
        hooks.Profiler(folder) if train.profile else None,
        evaluation if len(inputs.held_out) else None,
        hooks.Patience(folder, train.patience) if train.patience else None,
        hooks.Checkpointing(inputs.config, folder, checkpoints, layout),
    ]
    return [hook for hook in wanted if hook is not None]


def _check_plan(inputs: Inputs, total_steps: int) -> None:
    if not len(inputs.train):
        raise OrpoError(
            f"Every prompt of {inputs.corpus.name} was held out, which leaves nothing to train on. "
            "Lower data.eval_fraction, or set it to 0."
        )
    if inputs.config.data.test_fraction and not len(inputs.test):
        raise OrpoError(
            f"data.test_fraction holds back no prompt of {inputs.corpus.name}. Raise it."
        )
    for weight, (name, own) in zip(
        inputs.config.data.weights, inputs.train.by_source().items(), strict=False
    ):
        if weight and not own.any():
            raise OrpoError(
                f"Every prompt of {name} was held out. Lower data.eval_fraction, "
                "or give it the weight 0."
            )
    wanted, patience = inputs.config.export.step, inputs.config.train.patience
    needs = {"train.patience": patience, "export.step=best": wanted == "best"}
    needs |= {"data.retain_path": inputs.retained is not None}
    for setting in (key for key, is_set in needs.items() if is_set and not len(inputs.held_out)):
        raise OrpoError(
            f"{setting} needs held-out data, and there is none. Raise data.eval_fraction, "
            "or set data.eval_path."
        )
    if isinstance(wanted, int) and wanted > total_steps:
        raise OrpoError(f"export.step={wanted} is past the last step. Use {total_steps} or less.")


def _check_export_step(config: Config, folder: RunFolder, programs: Programs) -> None:
    """A step that the run has passed can be exported only if its checkpoint was kept."""
    wanted = config.export.step
    if isinstance(wanted, int) and folder.summary.is_training_run:
        steps = Checkpoints(folder.checkpoints, programs).steps()
        if wanted < max(steps, default=0):
            pick_step(wanted, steps, folder)


def _check_finished(config: Config, folder: RunFolder) -> None:
    """A finished run stays as it is, so it must not seem to have obeyed new settings."""
    stored, exported = folder.stored_settings(), folder.summary.export
    for name in ("step", "dtype") if exported and not folder.summary.weights_removed else ():
        key, wanted = f"export.{name}", getattr(config.export, name)
        if wanted not in (stored[key], getattr(exported, name)):
            raise OrpoError(
                f"{folder.path} is finished, with {key}={stored[key]}. To export it again, give "
                f"task=export {key}={wanted} with that run_dir."
            )
    if config.train.samples and config.judge.name:
        refuse_changes(folder.path, folder.summary.judge, judge_identity(config))


def _check_hub(job: Job) -> None:
    """A refusal should come before the training, not after it."""
    if job.config.export.hub_repo is None:
        return
    if job.trial is not None and "export.hub_repo=" not in job.trial.label:
        raise OrpoError(
            "Each trial would overwrite export.hub_repo. Leave it out, and upload the winner with "
            "task=export and its trial's run_dir."
        )
    hosts.on_main("hub checked", lambda: open_repo(job.config.export))


def _is_over(job: Job, folder: RunFolder, total_steps: int) -> bool:
    if job.rung in folder.summary.rungs:
        say(f"It is already scored at {job.rung} of its steps.")
        return True
    status = folder.summary.status if folder.summary.total_steps == total_steps else None
    if status == Status.DIVERGED and job.trial is not None:  # It would only do so again.
        raise Diverged(folder.summary.error)
    if status == Status.FINISHED:
        _check_finished(job.config, folder)
        if job.trial is None or not job.is_tested:
            say(f"The run in {folder.path} is already finished, and stays as it is.")
        if job.trial is None:
            say("More steps or epochs would reopen it, and task=export exports it again.")
    return status == Status.FINISHED


def _workload(inputs: Inputs) -> Workload:
    return inputs.workload(inputs.train, evaluated=[inputs.held_out, inputs.test])
