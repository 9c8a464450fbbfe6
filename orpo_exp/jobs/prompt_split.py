"""Splits a file of prompts, for the tasks that learn from their own answers."""

from typing import NamedTuple

from orpo_exp.data.prompts import Prompts, read_prompts
from orpo_exp.data.sources import find_source, find_sources
from orpo_exp.errors import OrpoError
from orpo_exp.jobs.answering import Answerer
from orpo_exp.jobs.job import Job


class PromptSplit(NamedTuple):
    """No prompt is in two of them."""

    trained: Prompts
    held_out: Prompts
    test: Prompts


def split_prompts(job: Job, answerer: Answerer, prompts: Prompts) -> PromptSplit:
    """By the same hash as a file of feedback, so both hold out the same prompts."""
    data = job.config.data
    named = data.eval_path if job.eval_data is None else job.eval_data
    if named is not None or data.eval_split:
        if named is None:
            sources = [find_source(data.path, data, held_out=True)]
        else:
            sources = find_sources(named, data, held_out=True)
        decode = answerer.chat.tokenizer.decode
        held_out = read_prompts(sources, data, decode).without(answerer.refusal)
        taken = {prompt.hash for prompt in held_out.kept}
        rest = prompts.without(lambda p: "the prompt is held out too" if p.hash in taken else None)
    else:
        is_held = {p.number for p in prompts.kept if p.hash / 2.0**64 < data.eval_fraction}
        held_out, rest = _parted(prompts, "held out", is_held)
    is_test = {p.number for p in rest.kept if ~p.hash % 2**64 / 2.0**64 < data.test_fraction}
    test, trained = _parted(rest, "test", is_test)
    if not trained.kept:
        raise OrpoError(
            f"Every prompt of {prompts.name} was held out, which leaves nothing to train on. "
            "Lower data.eval_fraction."
        )
    return PromptSplit(trained, *(own.distinct() if own.kept else own for own in (held_out, test)))


def _parted(prompts: Prompts, name: str, numbers: set[int]) -> tuple[Prompts, Prompts]:
    """Those with these numbers, and the others."""
    rest = prompts._replace(kept=[p for p in prompts.kept if p.number not in numbers])
    return Prompts(name, [p for p in prompts.kept if p.number in numbers], []), rest
