"""`task=train`: a run on a file of feedback."""

from orpo_exp.jobs.job import Job
from orpo_exp.jobs.offline import OfflineCourse
from orpo_exp.jobs.running import run_course
from orpo_exp.storage.run_folder import RunFolder


def run(job: Job, folder: RunFolder) -> None:
    run_course(job, folder, OfflineCourse(job, folder))
