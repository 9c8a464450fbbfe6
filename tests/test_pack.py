"""Seeded properties of the packer and of the batch stream."""

from types import SimpleNamespace

import numpy as np
import pytest

from orpo_exp.batch import NO_SLOT, PARTS, Example
from orpo_exp.data.pack import pack, plan_rows, row_lengths, slots_needed
from orpo_exp.data.stream import Stream, Subset


def random_plan(seed):
    random = np.random.RandomState(seed)
    examples = [
        Example(*(random.randint(0, 99, random.randint(low, 60)) for low in (1, 1, 0)))
        for _ in range(random.randint(1, 20))
    ]
    sizes = [slots_needed(example) for example in examples]
    limit, devices = int(random.choice([1, 50, 100, 256, 1000])), random.randint(1, 5)
    plan = plan_rows(sizes, row_lengths(limit, max(sizes)), limit, devices)
    return examples, sizes, limit, devices, plan


@pytest.mark.parametrize("seed", range(40))
def test_every_pair_is_placed_once_within_the_limit(seed):
    examples, sizes, limit, devices, plan = random_plan(seed)
    placed = [pair for microbatch in plan for row in microbatch.rows for pair in row]
    assert sorted(placed) == list(range(len(examples)))
    for length, rows in plan:
        assert len(rows) == devices
        assert all(sum(sizes[pair] for pair in row) <= length for row in rows)
        assert length <= limit or max(sizes[pair] for row in rows for pair in row) > limit


@pytest.mark.parametrize("seed", range(15))
def test_each_slot_sees_exactly_the_tokens_before_its_target(seed):
    examples, _, _, _, plan = random_plan(seed)
    predicted = []
    for microbatch in plan:
        (tokens, positions, visible_until), targets, slots = pack(examples, microbatch, True)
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
    lengths = [m.length for s in steps for m in plan_rows(s, row_lengths(1024, 700), 1024, 1)]
    assert np.sum(steps) / sum(lengths) > 0.9
    assert len(set(lengths)) <= 4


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
