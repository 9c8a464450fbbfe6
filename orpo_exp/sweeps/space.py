"""What a sweep varies: a grid to run whole, or a space for Optuna to search."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override

from orpo_exp.errors import OrpoError

Point = dict[str, str]  # From each swept key to its value, both as they would be typed.

_FIRST_GUESSES = 4  # Random trials, before the search learns from the results.


def is_seed(key: str) -> bool:
    return key.lstrip("+") == "train.seed"


class Space:
    def __init__(self, overrides: Sequence[Override]) -> None:
        """A later override of a key replaces an earlier one."""
        latest = {override.key_or_group: override for override in overrides}
        for key in ("optim.lr", "loss.beta"):  # Its factor would only repeat each trial.
            if key in latest:
                latest.pop(f"{key}_factor", None)
        self.fixed = [str(o.input_line) for o in latest.values() if not o.is_sweep_override()]
        self.swept = {o.get_key_element(): o for o in latest.values() if o.is_sweep_override()}
        for key in self.swept:
            if key.startswith(("run_dir", "distributed.")):
                raise OrpoError(
                    f"{key} can't be swept. Give it one value, in quotes if it has commas."
                )

    def grid(self) -> list[Point]:
        for key, override in self.swept.items():
            if not override.is_discrete_sweep():
                raise OrpoError(
                    f"{key} is given an interval, which only a search can take. "
                    "Add hydra.sweeper.trials=10, or list its values."
                )
        values = [list(override.sweep_string_iterator()) for override in self.swept.values()]
        points = dict.fromkeys(product(*values))
        return [dict(zip(self.swept, point, strict=True)) for point in points]

    @property
    def searched(self) -> dict[str, Override]:
        """A list of seeds repeats each setting, so a search doesn't pick among them."""
        picked = {k: o for k, o in self.swept.items() if not (is_seed(k) and o.is_discrete_sweep())}
        return picked or self.swept

    def repeats(self, picked: Point) -> list[Point]:
        """What a search picked, with each seed."""
        values = [
            [picked[key]] if key in self.searched else list(override.sweep_string_iterator())
            for key, override in self.swept.items()
        ]
        return [dict(zip(self.swept, x, strict=True)) for x in dict.fromkeys(product(*values))]

    def suggest(self, results: Sequence[tuple[Point, float]], seed: int) -> Point:
        """The next point, from the results so far and the seed alone. So a search needs no storage
        to resume, and every host finds the same one."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        shapes = {key: _distribution(key, override) for key, override in self.searched.items()}
        sampler = optuna.samplers.TPESampler(
            seed=(seed * 1_000_003 + len(results)) % 2**32, n_startup_trials=_FIRST_GUESSES
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for point, merit in results:
            try:
                params = {key: self._typed(key, value) for key, value in point.items()}
                trial = optuna.trial.create_trial(params=params, distributions=shapes, value=merit)
            except (KeyError, ValueError):  # It is from before the space was changed.
                continue
            study.add_trial(trial)
        return {key: _spell(value, shapes[key]) for key, value in study.ask(shapes).params.items()}

    def _typed(self, key: str, value: str) -> Any:
        return value if self.swept[key].is_discrete_sweep() else float(value)


def _distribution(key: str, override: Override) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    span = override.value()
    if not isinstance(span, IntervalSweep):
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    try:
        return FloatDistribution(span.start, span.end, log="log" in span.tags)
    except ValueError as error:
        raise OrpoError(f"The interval of {key} is not valid: {error}") from error


def _spell(value: Any, distribution: Any) -> str:
    """Three digits are plenty, and keep a trial's name short."""
    if isinstance(value, str):
        return value
    return repr(min(max(float(f"{value:.3g}"), distribution.low), distribution.high))
