"""Which tokens some examples have in common, and so what any set of them costs in one row.

A slot is one position of a row. It reads a token and predicts the next, so a sequence takes one
slot for each token but its first.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from orpo_exp.trees.example import ROOT, Example, Role
from orpo_exp.trees.prefix_tree import Node, new_tree

_WORTH_SHARING = 16  # In slots. For less, it is better to be free to fill the rows evenly.


def slots_of(node: Node) -> int:
    return len(node.ids) - (node.start == 0)


class Sharing:
    """The examples, joined in one prefix tree. They are named by their places."""

    def __init__(self, examples: Sequence[Example], has_encoder: bool) -> None:
        self.examples, self.has_encoder, self.root = examples, has_encoder, new_tree()
        self.ends: list[dict[int, Node]] = []  # For each example, the last node of each span.
        for place, example in enumerate(examples):
            ends = {ROOT: self.root}
            for number, span in enumerate(example.spans):
                if has_encoder and span.role != Role.ANSWER:
                    # The decoder reads the prompt from the encoder. A start token of the example's
                    # own stands for it, so that no other example shares its answers.
                    ends[number] = self.root.add(np.array([-1 - place], np.int32))
                else:
                    ends[number] = ends[span.parent].add(span.ids)
            self.ends.append(ends)

    def span_nodes(self, example: int) -> list[list[Node]]:
        ends, spans = self.ends[example], self.examples[example].spans
        return [ends[number].since(ends[span.parent]) for number, span in enumerate(spans)]

    @cached_property
    def _nodes(self) -> list[set[Node]]:
        found = []
        for ends in self.ends:
            nodes = {self.root}
            for node in ends.values():
                while node not in nodes:
                    nodes.add(node)
                    node = node.parent or self.root
            found.append(nodes - {self.root})
        return found

    def slots(self, examples: Iterable[int]) -> int:
        """What they take of one row."""
        return sum(map(slots_of, set[Node]().union(*(self._nodes[place] for place in examples))))

    @cached_property
    def sizes(self) -> list[int]:
        """The slots of each example alone."""
        return [sum(map(slots_of, nodes)) for nodes in self._nodes]

    @cached_property
    def distinct(self) -> int:
        """The slots of all of them in one row."""
        return sum(map(slots_of, self.nodes))

    @cached_property
    def common(self) -> int:
        """The slots that every example has, and that every row must therefore compute."""
        return sum(map(slots_of, set.intersection(*self._nodes))) if len(self._nodes) > 1 else 0

    @cached_property
    def nodes(self) -> list[Node]:
        """In depth-first order."""
        return self.root.descendants()

    @cached_property
    def states_needed(self) -> dict[Node, int]:
        """For each subtree, the most states that the delta rule holds open in it.

        A fork's state stays open during all its branches but the last, so the neediest goes last.
        """
        needed: dict[Node, int] = {}
        for node in reversed(self.nodes):
            *others, last = sorted(needed[child] for child in node.children.values()) or [1]
            needed[node] = max(last, others[-1] + 1) if others else last
        return needed

    @property
    def open_states(self) -> int:
        return max(self.states_needed.values(), default=1)

    def clusters(self, room: int) -> list[tuple[list[int], int]]:
        """Examples that are best kept together, and their slots. Only a lone one exceeds `room`."""
        found: list[tuple[list[int], int]] = []
        held: set[Node] = set()
        for place in self._alike_together:
            own, size = self._nodes[place], self.sizes[place]
            members, used = found[-1] if found else ([], 0)
            shared = sum(map(slots_of, own & held))
            is_alike = shared >= min(self.common + _WORTH_SHARING, size, used)
            if members and is_alike and used + size - shared <= room:
                members.append(place)
                found[-1] = (members, used + size - shared)
                held |= own
            else:
                found.append(([place], size))
                held = set(own)
        return found

    @cached_property
    def _alike_together(self) -> list[int]:
        order = {node: place for place, node in enumerate(self.nodes)}
        last_answers = [order[ends[len(ends) - 2]] for ends in self.ends]
        return sorted(range(len(self.ends)), key=last_answers.__getitem__)


def unshared_slots(examples: Sequence[Example], has_encoder: bool) -> int:
    """With every answer behind its own copy of the prompt."""
    lengths = [length for example in examples for length in example.leaf_lengths]
    return sum(lengths) - (0 if has_encoder else len(lengths))
