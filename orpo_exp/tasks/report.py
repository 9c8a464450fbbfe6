"""`task=report`: reviews the run or the sweep in a folder."""

from orpo_exp.console import say
from orpo_exp.errors import OrpoError
from orpo_exp.parallel import hosts
from orpo_exp.reporting.write import REPORT_FILE, publish, write_run_report, write_sweep_report
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.tasks.job import Job


def run(job: Job, folder: RunFolder) -> None:
    if not (folder.holds_sweep or folder.summary.is_training_run):
        raise OrpoError(f"{folder.path} holds no run and no sweep. Set run_dir to one to review.")
    if not hosts.is_main():
        return
    if folder.holds_sweep:
        board = write_sweep_report(folder.path)
    else:
        board = write_run_report(folder)
        say(f"Report: {folder.path / REPORT_FILE}")
    publish(job.config.tracker, board, folder.path)
