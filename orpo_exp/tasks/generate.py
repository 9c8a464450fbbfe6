"""`task=generate`: answers each prompt of a file."""

from collections.abc import Sequence

from orpo_exp.console import say, warn
from orpo_exp.data.prompts import Prompt
from orpo_exp.evaluation.judges import Case, Score
from orpo_exp.evaluation.judges.find import find_judge
from orpo_exp.evaluation.quality import answer_metrics
from orpo_exp.reporting.comparison import describe_answers
from orpo_exp.storage.run_folder import RunFolder
from orpo_exp.storage.summary import Status
from orpo_exp.tasks.answering import Line, open_answers, start_answering
from orpo_exp.tasks.job import Job


def run(job: Job, folder: RunFolder) -> None:
    config, (answerer, prompts) = job.config, start_answering(job)
    judge = find_judge(config, job.shared.programs)
    open_answers(job, folder, prompts, {"model.path": answerer.fingerprint})
    answers = answerer.answer(prompts.kept, config.generate, config.train.seed, folder, "answers")
    lines = [line for own in answers for line in own]
    if judge is not None:
        folder.write_lines("answers.jsonl", lines)  # They stand even if the judge fails.
        add_rewards(answers, judge.rewards(as_cases(prompts.kept, answers)))
    folder.write_lines("answers.jsonl", lines)
    metrics = answer_metrics(lines)
    folder.update_summary(status=Status.FINISHED, model=answerer.model.record(), answers=metrics)
    say(f"\n{len(lines):,} answers: {describe_answers(metrics)}")
    say(f"Wrote answers.jsonl in {folder.path}")


def as_cases(prompts: Sequence[Prompt], answers: list[list[Line]]) -> list[Case]:
    texts = [[line["answer"] for line in own] for own in answers]
    return [Case(prompt.messages, own) for prompt, own in zip(prompts, texts, strict=True)]


def add_rewards(answers: list[list[Line]], rewards: list[list[Score]]) -> None:
    for lines, own in zip(answers, rewards, strict=True):
        for line, reward in zip(lines, own, strict=True):
            line["reward"] = reward
    if unjudged := sum(own.count(None) for own in rewards):
        warn(f"{unjudged:,} answers got no readable verdict, so their reward is null.")
