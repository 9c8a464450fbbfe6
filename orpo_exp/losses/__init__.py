"""Losses: pure functions from per-pair scores to a loss and its metrics.

    def loss(scores, totals, *, beta, **options)

It returns each pair's loss, or a dict with the key "loss". A scalar in that dict is these scores'
*share* of the step's figure: a sum over them, divided by a count in `totals`. The shares of a
step's microbatches then simply add up.

The function, or its module, may set NEEDS_PAIRS (true unless set), NEEDS_REFERENCE and
NEEDS_POSITIVE_BETA.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp import registry
from orpo_exp.config.settings import LossSettings
from orpo_exp.errors import OrpoError, UserCodeError
from orpo_exp.losses._shares import chosen_metrics, gains, pair_mean, pair_metrics, reward_metrics
from orpo_exp.types import Metrics, Scores, Totals

__all__ = ["Hyperparams", "LossConfig", "loss_shares", "pair_metrics"]

Hyperparams = dict[str, Any]  # `beta` and numeric options. As arrays, new values compile nothing.


@dataclass(frozen=True)
class LossConfig:
    """`nll_scope` is "sequence" (prompt and answer, as TRL) or "response" (the answer alone)."""

    nll_scope: str = "sequence"
    _: KW_ONLY
    name: str = "orpo"
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # It counts in comparisons, so a function that a notebook defines again is compiled again.
    function: Callable[..., Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.nll_scope not in ("sequence", "response"):
            raise OrpoError(f"nll_scope is {self.nll_scope!r}. Use 'sequence' or 'response'.")
        object.__setattr__(self, "function", registry.resolve("loss.name", self.name))

    @classmethod
    def of(cls, settings: LossSettings) -> "LossConfig":
        return cls(settings.nll_scope, name=settings.name, options=settings.options)

    @property
    def scores_prompt(self) -> bool:
        return self.nll_scope == "sequence"

    @property
    def needs_pairs(self) -> bool:
        return self.flag("NEEDS_PAIRS", True)

    @property
    def needs_reference(self) -> bool:
        return self.flag("NEEDS_REFERENCE", False)

    def flag(self, name: str, default: bool) -> bool:
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        return getattr(self.function, name, getattr(module, name, default))

    def hyperparams(self, beta: Any) -> Hyperparams:
        found = {"beta": beta} | {name: self.options[name] for name in self._array_options}
        return {k: n if isinstance(n, jax.Array) else np.float32(n) for k, n in found.items()}

    @cached_property
    def compiled_part(self) -> "LossConfig":
        """Without the options that `hyperparams` holds: what a compiled step depends on."""
        fixed = {k: value for k, value in self.options.items() if k not in self._array_options}
        return replace(self, options=fixed) if self._array_options else self

    @cached_property
    def _array_options(self) -> list[str]:
        """Floats are passed as arrays, unless the function uses one as only Python's can be."""
        defaults = {name: item.default for name, item in registry.parameters(self.function).items()}
        arrays = [name for name, value in self.options.items() if isinstance(value, jax.Array)]
        floats = [
            name
            for name, value in self.options.items()
            if isinstance(value, float) or (type(value), type(defaults.get(name))) == (int, float)
        ]
        try:
            if floats:
                zero_metrics(self, dict.fromkeys(["beta", *arrays, *floats], np.float32(1)))
        except UserCodeError:
            return arrays
        return arrays + floats


def loss_shares(
    config: LossConfig, scores: Scores, totals: Totals, hyperparams: Hyperparams
) -> Metrics:
    """The loss's own figures, and the usual metrics that it left out."""
    setting = f"loss.name={config.name}"
    with registry.user_code(setting, when=not registry.is_built_in("loss.name", config.name)):
        returned = config.function(scores, totals, **{**config.options, **hyperparams})
    found = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    shapes = [scores.is_pair.shape, *[()] * isinstance(returned, Mapping)]
    for name in ("loss", *found):
        value: Any = found.get(name)
        is_numeric = isinstance(value, jax.Array | np.ndarray | np.generic | float | int)
        if not is_numeric or jnp.shape(value) not in shapes:
            what = f"the shape {list(jnp.shape(value))}" if is_numeric else repr(value)
            raise OrpoError(
                f"{setting} gave {what} for '{name}'. Return each pair's loss, [pairs], without "
                "taking a mean, or a dict of shares with the key 'loss'."
            )
    shares = {
        name: pair_mean(value, scores, totals) if jnp.ndim(value) else value
        for name, value in found.items()
    }
    shares = _usual_metrics(config, scores, totals, hyperparams["beta"]) | shares
    return {name: jnp.asarray(value, jnp.float32) for name, value in shares.items()}


def _usual_metrics(config: LossConfig, scores: Scores, totals: Totals, beta: Any) -> Metrics:
    if not config.needs_pairs:
        return chosen_metrics(scores, totals)
    means = (scores.chosen_logps, scores.rejected_logps)
    chosen, rejected = gains(scores).T if config.needs_reference else means
    return reward_metrics(beta * chosen, beta * rejected, scores, totals, beta)


def zero_metrics(config: LossConfig, hyperparams: Hyperparams) -> dict[str, np.float32]:
    """A zero for each of the loss's figures, to add shares to."""
    one, each, both = np.ones((), np.float32), np.ones(3, np.float32), np.ones((3, 2), np.float32)
    scores = Scores(
        -each, -each, each > 0, one, one, both, -both if config.needs_reference else None
    )
    shapes = jax.eval_shape(
        lambda *arrays: loss_shares(config, *arrays), scores, Totals(one, one, one), hyperparams
    )
    return dict.fromkeys(shapes, np.float32(0))
