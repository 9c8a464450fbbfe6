"""Seeded properties of the packer and of the batch stream."""

from types import SimpleNamespace

import numpy as np
import pytest

from orpo_exp.data.stream import Stream, Subset
from orpo_exp.training.packed.pack import pack
from orpo_exp.training.packed.row_plan import (
    plan_rows,
    plan_two_streams,
    row_lengths,
    two_stream_shapes,
)
from orpo_exp.types import NO_SLOT, PARTS, Example


def slots_needed(example):
    return sum(map(len, example)) - 1


def random_plan(seed):
    random = np.random.RandomState(seed)
    examples = [
        Example(*(random.randint(0, 99, random.randint(low, 60)) for low in (1, 1, 0)))
        for _ in range(random.randint(1, 20))
    ]
    sizes = [slots_needed(example) for example in examples]
    limit, devices = int(random.choice([1, 50, 100, 256, 1000])), random.randint(1, 5)
    plan = plan_rows(sizes, row_lengths(np.array(sizes), 8, devices, limit, 4), limit, devices)
    return examples, sizes, limit, devices, plan


@pytest.mark.parametrize("seed", range(40))
def test_every_pair_is_placed_once_within_the_limit(seed):
    examples, sizes, limit, devices, plan = random_plan(seed)
    placed = [pair for microbatch in plan for row in microbatch.rows for pair in row]
    assert sorted(placed) == list(range(len(examples)))
    for (length, _), rows in plan:
        assert len(rows) == devices
        assert all(sum(sizes[pair] for pair in row) <= length for row in rows)
        assert length <= limit or max(sizes[pair] for row in rows for pair in row) > limit


@pytest.mark.parametrize("seed", range(15))
def test_each_slot_sees_exactly_the_tokens_before_its_target(seed):
    examples, _, _, _, plan = random_plan(seed)
    predicted = []
    for microbatch in plan:
        (tokens, positions, visible_until, _), targets, slots, _ = pack(examples, microbatch)
        for row, at in np.ndindex(slots.shape):
            seen = [j for j in range(at + 1) if at < visible_until[row, j]]
            if slots[row, at] == NO_SLOT:
                assert seen == [at]
                continue
            place, part = divmod(slots[row, at], PARTS)
            pair = microbatch.rows[row][place]
            sequence = [*examples[pair][0], *(examples[pair][part] if part else [])]
            assert [*tokens[row, seen], targets[row, at]] == sequence[: len(seen) + 1]
            assert positions[row, seen].tolist() == list(range(len(seen)))
            predicted.append((pair, part, len(seen)))
    assert len(set(predicted)) == len(predicted) == sum(map(slots_needed, examples))


def test_rows_are_well_filled_with_few_lengths():
    random = np.random.RandomState(0)
    steps = [random.randint(60, 700, 8).tolist() for _ in range(50)]
    choices = row_lengths(np.ravel(steps), 8, 1, 1024, 4)
    lengths = [m.shape.length for step in steps for m in plan_rows(step, choices, 1024, 1)]
    assert np.sum(steps) / sum(lengths) > 0.95
    assert len(choices) <= 4


@pytest.mark.parametrize("seed", range(15))
def test_an_encoder_gets_each_prompt_once_and_only_its_own_answers_see_it(seed):
    examples, _, limit, devices, _ = random_plan(seed)
    sizes = np.array([(len(chosen) + len(rejected), len(p)) for p, chosen, rejected in examples])
    placed = []
    for microbatch in plan_two_streams(sizes, two_stream_shapes(sizes, limit, 4), devices):
        assert len(microbatch.rows) == devices
        inputs, targets, slots, _ = pack(examples, microbatch, has_encoder=True)
        first, until = inputs.prompts.reader_span
        for row, at in zip(*np.nonzero(slots != NO_SLOT), strict=True):
            place, part = divmod(slots[row, at], PARTS)
            example = examples[microbatch.rows[row][place]]
            read = inputs.prompts.tokens[row, (first[row] <= at) & (at < until[row])]
            seen = [j for j in range(at + 1) if at < inputs.visible_until[row, j]]
            assert read.tolist() == example.prompt_ids.tolist()
            assert [*inputs.tokens[row, seen], targets[row, at]] == [0, *example[part][: len(seen)]]
        placed += [pair for row in microbatch.rows for pair in row]
    assert sorted(placed) == list(range(len(examples)))


def test_each_epoch_is_a_new_order_of_every_example():
    subset = Subset(SimpleNamespace(examples=list), np.arange(100, 110))
    stream = Stream(subset, batch_size=4, seed=3, shuffle=True)
    batches = [stream.batch(step) for step in range(1, 7)]
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(batches[:3]), np.concatenate(batches[3:])
    assert sorted(first) == sorted(second) == list(range(100, 110))
    assert first.tolist() != second.tolist()
    assert Stream(subset, 4, 3, True).batch(5) == batches[4]
    assert Stream(subset, 4, 4, True).batch(5) != batches[4]
    assert Stream(subset, 4, 3, False).batch(6) == [108, 109]
