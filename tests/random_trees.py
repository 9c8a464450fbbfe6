"""Seeded examples of every shape, with many common prefixes."""

import numpy as np

from orpo_exp.trees.example import RANK, ROOT, WEIGHT, Example, Role, Span


def random_trees(random, count, has_forks=True):
    openings = [random.randint(3, 400, size) for size in (1, 2, 20, 45)]

    def ids():
        """They begin as some others do, and some are the whole beginning of others."""
        parts = [openings[random.randint(4)], random.randint(3, 400, random.choice([0, 1, 9]))]
        return np.concatenate(parts).astype(np.int32)

    def tree():
        context = [Span(ids(), ROOT)]
        for place in range(1, random.randint(1, 5) if has_forks else 1):
            role = Role(random.randint(2))
            context.append(Span(ids(), random.randint(place), role, random.choice([0, 0.5, 1, 1])))
        end = random.randint(len(context))
        answers = [
            Span(np.append(ids(), 3 + place).astype(np.int32), end, Role.ANSWER)
            for place in range(random.randint(2, 6))
        ]
        ranks = [0, *sorted(random.randint(1, 4, len(answers) - 1).tolist())]
        columns = {WEIGHT: random.choice([0.5, 1, 1, 3])}
        return Example(tuple(context), tuple(answers), columns, {RANK: ranks})

    return [tree() for _ in range(count)]
