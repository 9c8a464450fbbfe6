"""Which examples train, which are held out, and which make up step n."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from orpo_exp.data.cache import Corpus
from orpo_exp.storage.paths import digest_values
from orpo_exp.trees.example import Example


@dataclass(frozen=True, eq=False)
class Subset:
    corpus: Corpus
    places: np.ndarray  # [examples], indices into the corpus

    def __len__(self) -> int:
        return len(self.places)

    @property
    def index(self) -> np.ndarray:
        return self.corpus.index[self.places]

    @cached_property
    def digest(self) -> str:
        """Of the examples' tokens, in order."""
        return digest_values([self.index["example_hash"].tolist(), self.index["lengths"].tolist()])

    def by_source(self) -> dict[str, np.ndarray]:
        """For each source of the corpus, which of these examples are its own: [examples]."""
        found = self.corpus.source_of(self.places)
        return {source.name: found == n for n, source in enumerate(self.corpus.sources)}

    @property
    def token_hashes(self) -> np.ndarray:
        """[examples], as `Example.token_hash`. A bad answer's `example_hash` is one bit off."""
        index = self.index
        return index["example_hash"] ^ ~index["is_good"]

    def examples(self, which: slice | np.ndarray | None = None) -> list[Example]:
        return self.corpus.examples(self.places if which is None else self.places[which])


def whole(corpus: Corpus) -> Subset:
    return Subset(corpus, np.arange(len(corpus)))


def split(corpus: Corpus, eval_fraction: float) -> tuple[Subset, Subset]:
    """(training, held out), by the raw prompt's hash: no prompt is on both sides."""
    held_out = corpus.index["prompt_hash"] / 2.0**64 < eval_fraction
    return Subset(corpus, np.flatnonzero(~held_out)), Subset(corpus, np.flatnonzero(held_out))


def unseen(held_out: Subset, train: Subset) -> Subset:
    """The part whose prompts training never meets. If there is none, all of it."""
    is_new = ~np.isin(held_out.index["prompt_hash"], train.index["prompt_hash"])
    return Subset(held_out.corpus, held_out.places[is_new]) if is_new.any() else held_out


def hold_back(train: Subset, held_out: Subset, test_fraction: float) -> tuple[Subset, Subset]:
    """(training, test). It takes the hash's other end, so the held-out prompts stay the same."""
    prompts = train.index["prompt_hash"]
    is_test = ~prompts.astype(np.uint64) / 2.0**64 < test_fraction
    is_test &= ~np.isin(prompts, held_out.index["prompt_hash"])  # Choices are made on those.
    return Subset(train.corpus, train.places[~is_test]), Subset(train.corpus, train.places[is_test])


@dataclass(frozen=True)
class Stream:
    """A step's batch is a pure function of the data, the seed and the step: no state to save."""

    subset: Subset
    batch_size: int
    seed: int
    shuffle: bool
    weights: tuple[float, ...] = ()  # Of the corpus's sources.

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.subset) // self.batch_size)

    def places(self, step: int) -> np.ndarray:
        """Into the corpus. Steps count from 1, and an epoch may end in a short batch."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = self.subset.places
        span = slice(batch * self.batch_size, (batch + 1) * self.batch_size)
        if len(self.weights) > 1:
            return _mixed_epoch(self, epoch)[span]
        order = permutation(len(places), self.seed, epoch)[span] if self.shuffle else span
        return places[order]

    def batch(self, step: int) -> list[Example]:
        return self.subset.corpus.examples(self.places(step))

    def first_steps(self, steps: int) -> dict[int, int]:
        """For each prompt that so many steps draw, by its hash, the step that first does."""
        last = steps if self.weights else min(steps, self.steps_per_epoch)
        hashes = self.subset.corpus.index["prompt_hash"]
        return {h: n for n in range(last, 0, -1) for h in hashes[self.places(n)].tolist()}

    def indices_seen(self, steps: int) -> np.ndarray:
        """The places that so many steps draw, each once."""
        last = steps if self.weights else min(steps, self.steps_per_epoch)
        drawn = np.concatenate([self.places(step) for step in range(1, last + 1)])
        return drawn[np.sort(np.unique(drawn, return_index=True)[1])]


def draws_an_epoch(total: int, weights: Sequence[float]) -> list[int]:
    """From each source, to the nearest pair."""
    shares = np.cumsum([0, *weights]) / sum(weights)
    return np.diff(np.round(shares * total)).astype(int).tolist()


@lru_cache(maxsize=2)
def _mixed_epoch(stream: Stream, epoch: int) -> np.ndarray:
    """An epoch is as long as the data. Each source goes on from where the last epoch left it, and
    starts again when it runs out. Its pairs are spread evenly, so every step has the mixture."""
    subset, drawn, times = stream.subset, [], []
    counts = draws_an_epoch(len(subset), stream.weights)
    for source, (own, count) in enumerate(zip(subset.by_source().values(), counts, strict=True)):
        places, at = subset.places[own], epoch * count + np.arange(count)
        for lap in np.unique(at // max(len(places), 1)):
            random = np.random.RandomState([stream.seed, source, int(lap)])
            order = random.permutation(places) if stream.shuffle else places
            drawn.append(order[at[at // len(places) == lap] % len(places)])
        times.append((np.arange(count) + 0.5) / max(count, 1))
    return np.concatenate(drawn)[np.argsort(np.concatenate(times), kind="stable")]


@lru_cache(maxsize=2)
def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, and makes no such promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(size)
