"""Samples groups of answers with a trainer's weights, and has them judged."""

import queue
import threading
from collections import abc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from orpo_exp.data.prompts import Prompt
from orpo_exp.evaluation.judges import Judge
from orpo_exp.inference.generate import Generator, Request
from orpo_exp.jobs.answering import Answerer, Line
from orpo_exp.jobs.judging import as_cases
from orpo_exp.parallel import hosts

Finished = tuple[int, Line]  # An answer, and its prompt's place.
Batches = abc.Generator[list[Finished], None, None]


def samples(
    answerer: Answerer, generator: Generator, prompts: Sequence[Prompt]
) -> list[list[Line]]:
    return _grouped(list(_as_finished(answerer, generator, prompts)), len(prompts))


def judged_samples(
    answerer: Answerer, generator: Generator, prompts: Sequence[Prompt], judge: Judge
) -> list[list[Line]]:
    """Each has its `reward`, which is None where the judge gave no verdict.

    A judge on the host takes the answers that have finished while the devices write the others.
    Hosts would see them finish in different batches, so with several it waits for them all.
    """
    answers, done = _as_finished(answerer, generator, prompts), list[Finished]()
    is_beside = not judge.uses_devices and hosts.count() == 1
    with closing(_in_background(answers) if is_beside else _at_once(answers)) as batches:
        for batch in batches:
            cases = as_cases([prompts[at] for at, _ in batch], [[line] for _, line in batch])
            for (_, line), (reward,) in zip(batch, judge.rewards(cases), strict=True):
                line["reward"] = reward
            done += batch
    return _grouped(done, len(prompts))


def _as_finished(
    answerer: Answerer, generator: Generator, prompts: Sequence[Prompt]
) -> Iterator[Finished]:
    places = {prompt.number: place for place, prompt in enumerate(prompts)}
    asked, each = list(map(answerer.ids, prompts)), range(generator.settings.samples)
    requests = [Request(p.number, ids, each) for p, ids in zip(prompts, asked, strict=True)]
    for answer in generator.answers(requests):
        at = places[answer.row]
        yield at, answerer.line(prompts[at], answer.sample, asked[at], answer.ids)


def _grouped(answers: list[Finished], count: int) -> list[list[Line]]:
    groups: list[list[Line]] = [[] for _ in range(count)]
    for place, line in sorted(answers, key=lambda answer: answer[1]["sample"]):
        groups[place].append(line)
    return groups


def _at_once(answers: Iterator[Finished]) -> Batches:
    yield list(answers)


def _in_background(answers: Iterator[Finished]) -> Batches:
    """The sampling moves to another thread, since a user's judge may need the main one."""
    ready, is_cancelled = queue.SimpleQueue[Finished | None](), threading.Event()

    def sample() -> None:
        try:
            for answer in answers:
                if is_cancelled.is_set():
                    return
                ready.put(answer)
        finally:
            ready.put(None)

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            while None not in (batch := [ready.get() for _ in range(max(1, ready.qsize()))]):
                yield [answer for answer in batch if answer]
            sampling.result()
            yield [answer for answer in batch if answer]
        finally:
            is_cancelled.set()
