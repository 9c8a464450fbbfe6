"""Runs a job's task in its locked folder, on every host."""

from importlib import import_module

from flax.traverse_util import flatten_dict

from orpo_exp import hosts, stopping
from orpo_exp.config import Config
from orpo_exp.errors import OrpoError
from orpo_exp.folder import SWEEP_FILE, RunFolder
from orpo_exp.lock import claim
from orpo_exp.run.engine import use_compile_cache
from orpo_exp.run.inputs import Job

_TASKS = {
    "train": ("train", "train"),
    "inspect": ("inspect", "inspect"),
    "eval": ("evaluate", "score_file"),
    "export": ("export", "export_task"),
    "plan": ("plan", "plan"),
}
# Hosts may keep the same files in different places. Their contents are compared later.
_OWN_KEYS = ("distributed.", "run_dir", "model.path", "data.path", "data.eval_path", "data.chat")


def run_job(job: Job) -> RunFolder:
    config = job.config
    hosts.join(config.distributed, config.needs_devices)
    use_compile_cache(config)
    if config.task == "report":  # It only reads a run's own files, so the run may be live.
        return import_module("orpo_exp.report.task").report_task(config)
    # One host must not drop out of a collective, so with several a signal always waits its turn.
    with stopping.deferred(hosts.count() > 1), hosts.together():
        _require_same_config(config)
        with claim(config.run_dir) as path:
            with hosts.together():  # All have read the folder before process 0 changes it.
                folder = RunFolder(path)
                _refuse_overwriting(config, folder)
            module, function = _TASKS[config.task]
            with hosts.together():
                getattr(import_module(f"orpo_exp.run.{module}"), function)(job, folder)
    return folder


def _require_same_config(config: Config) -> None:
    flat = flatten_dict(config.as_dict(), sep=".")
    hosts.require_same({key: value for key, value in flat.items() if not key.startswith(_OWN_KEYS)})


def _refuse_overwriting(config: Config, folder: RunFolder) -> None:
    if config.task == "train":
        folder.refuse_strangers()
    elif (folder.path / SWEEP_FILE).exists():
        raise OrpoError(f"run_dir {folder.path} holds a sweep. Name one of its trials' folders.")
    elif config.task != "export" and folder.holds_training:
        raise OrpoError(
            f"run_dir {folder.path} holds a training run, which task={config.task} would spoil. "
            f"Choose another run_dir; the run's model is model.path={folder.export}."
        )
