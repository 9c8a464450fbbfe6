"""Which examples train, which are held out, and which make up step n."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from orpo_exp.data.cache import Corpus
from orpo_exp.types import Example


@dataclass(frozen=True, eq=False)
class Subset:
    corpus: Corpus
    places: np.ndarray  # [examples], indices into the corpus

    def __len__(self) -> int:
        return len(self.places)

    @property
    def index(self) -> np.ndarray:
        return self.corpus.index[self.places]

    def examples(self, start: int, stop: int) -> list[Example]:
        return self.corpus.examples(self.places[start:stop])


def whole(corpus: Corpus) -> Subset:
    return Subset(corpus, np.arange(len(corpus)))


def split(corpus: Corpus, eval_fraction: float) -> tuple[Subset, Subset]:
    """(training, held out), by the raw prompt's hash: no prompt is on both sides."""
    held_out = corpus.index["prompt_hash"] / 2.0**64 < eval_fraction
    return Subset(corpus, np.flatnonzero(~held_out)), Subset(corpus, np.flatnonzero(held_out))


@dataclass(frozen=True)
class Stream:
    """A step's batch is a pure function of the data, the seed and the step: no state to save."""

    subset: Subset
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.subset) // self.batch_size)

    def places(self, step: int) -> np.ndarray:
        """Into the corpus. Steps count from 1, and an epoch may end in a short batch."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = self.subset.places
        span = slice(batch * self.batch_size, (batch + 1) * self.batch_size)
        order = _permutation(len(places), self.seed, epoch)[span] if self.shuffle else span
        return places[order]

    def batch(self, step: int) -> list[Example]:
        return self.subset.corpus.examples(self.places(step))


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, and makes no such promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(size)
