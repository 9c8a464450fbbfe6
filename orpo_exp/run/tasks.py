"""Runs a job's task in its locked folder."""

from importlib import import_module

from orpo_exp.errors import OrpoError
from orpo_exp.run.folder import RunFolder, open_run_folder
from orpo_exp.run.inputs import Job

# Imported when needed, so that `inspect` doesn't wait for Flax and Orbax.
_TASKS = {
    "train": ("train", "train"),
    "inspect": ("inspect", "inspect"),
    "eval": ("evaluate", "score_file"),
    "export": ("export", "export_task"),
}


def run_job(job: Job) -> RunFolder:
    task = job.config.task
    with open_run_folder(job.config.run_dir) as folder:
        if task in ("inspect", "eval") and folder.holds_training:
            raise OrpoError(
                f"run_dir {folder.path} holds a training run, which task={task} would overwrite. "
                f"Choose another run_dir; the run's model is model.path={folder.export}."
            )
        module, function = _TASKS[task]
        getattr(import_module(f"orpo_exp.run.{module}"), function)(job, folder)
    return folder
