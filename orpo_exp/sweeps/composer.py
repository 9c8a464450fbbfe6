"""What a point of a sweep composes to, and the command that runs it alone."""

from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orpo_exp.composition.arguments import Arguments
from orpo_exp.composition.compose import to_config, typed_keys, with_tuning
from orpo_exp.composition.experiment import FILE_GROUP
from orpo_exp.composition.overrides import as_typed, key_of, literal, spell
from orpo_exp.composition.presets import UNSWEPT
from orpo_exp.config.defaults import with_loss_defaults
from orpo_exp.config.settings import Config, flatten
from orpo_exp.sweeps.space import Point

_OF_THE_SWEEP = ("sweep", "run_dir", "hydra", "distributed")  # No part of a trial on its own.


class Composer:
    def __init__(self, loader: Any, master: DictConfig, fixed: list[str]) -> None:
        self.loader, self.master = loader, master
        self.fixed = [line for line in fixed if not line.startswith("run_dir=")]
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def overrides(self, point: Point) -> list[str]:
        return with_tuning(self._typed(point), self._load)

    def config(self, point: Point) -> Config:
        return to_config(self._load(self.overrides(point)))

    def settings(self, point: Point) -> dict[str, Any]:
        flat = with_loss_defaults(self._flat(self._typed(point)))
        return {k: v for k, v in flat.items() if not k.startswith(("plan.", *_OF_THE_SWEEP))}

    def typed_keys(self, point: Point) -> frozenset[str]:
        hydra = self._load(self.overrides(point)).hydra
        return typed_keys(hydra, self._flat(self._typed(point)))

    def command(self, point: Point, arguments: Arguments | None) -> str:
        """A sweep's file can set other keys too, so we compare."""
        overrides = self._typed(point)
        alone = [line for line in overrides if not key_of(line).startswith(_OF_THE_SWEEP)]
        if self.master.hydra.runtime.choices.get("sweep"):
            wanted, found = self._flat(overrides), self._flat(alone)
            differing = [key for key in wanted if key not in found or found[key] != wanted[key]]
            kept = [key for key in differing if not key.startswith(_OF_THE_SWEEP)]
            alone += [f"{'' if key in found else '+'}{key}={spell(wanted[key])}" for key in kept]
        typed = [as_typed(line) for line in alone if key_of(line) != FILE_GROUP]
        config_name = self.master.hydra.job.config_name
        sweeper = self.loader.load_configuration(config_name, alone, RunMode.RUN).hydra.sweeper
        for key, value in UNSWEPT.items():  # An experiment's own file may describe the sweep.
            typed += [f"hydra.sweeper.{key}={value or 'null'}"] * (sweeper[key] != value)
        return (arguments or Arguments()).with_overrides(typed)

    def _typed(self, point: Point) -> list[str]:
        return [*self.fixed, *(f"{key}={value}" for key, value in point.items())]

    def _load(self, overrides: list[str]) -> DictConfig:
        run_dir = f"run_dir={literal(str(self.master.run_dir))}"
        if (key := tuple(overrides)) not in self._composed:
            self._composed[key] = self.loader.load_sweep_config(self.master, [*overrides, run_dir])
        return self._composed[key]

    def _compose(self, overrides: list[str]) -> DictConfig:
        composed = self._load(with_tuning(overrides, self._load))
        return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])

    def _flat(self, overrides: list[str]) -> dict[str, Any]:
        tree: Any = OmegaConf.to_container(self._compose(overrides), resolve=True)
        return flatten(tree)
