"""Classification accuracy for labelled text: is the right label the likeliest of them all?"""

from dataclasses import dataclass

import numpy as np

from orpo_exp.data.cache import Corpus
from orpo_exp.data.stream import Subset
from orpo_exp.trees.example import Example


@dataclass(frozen=True)
class Labels:
    """Every text with every label, as examples that each hold two labels behind one prompt."""

    texts: Subset
    right: np.ndarray  # [texts], places in `ids`
    ids: list[np.ndarray]
    prompt_room: int

    @property
    def longest(self) -> np.ndarray:
        """[1, 3], lengths that no example exceeds."""
        return np.array([[self.texts.index["lengths"][:, 0].max(), *[max(map(len, self.ids))] * 2]])

    def examples(self) -> list[Example]:
        last = len(self.ids) - 1
        return [
            Example.of(
                text.prompt_ids[-self.prompt_room :], self.ids[at], self.ids[min(at + 1, last)]
            )
            for text in self.texts.examples()
            for at in range(0, len(self.ids), 2)
        ]

    def accuracy(self, sums: np.ndarray) -> float:
        """`sums` is [examples, 2], the labels' summed log-probabilities."""
        by_label = sums.reshape(len(self.texts), -1)[:, : len(self.ids)]
        return float((by_label.argmax(axis=1) == self.right).mean())


def find_labels(subset: Subset, trained: Corpus, window: int, has_encoder: bool) -> Labels | None:
    """`window` is `data.max_length`."""
    texts = Subset(subset.corpus, subset.places[subset.index["label"] >= 0])
    if not len(texts):
        return None
    own = subset.corpus.facts.labels
    known = own | trained.facts.labels  # The order stays that of `own`.
    ids = [np.array(tokens, np.int32) for tokens in known.values()]
    room = window if has_encoder else window - max(map(len, ids))
    return Labels(texts, texts.index["label"], ids, room)
