"""The keys of `hydra.sweeper`, checked before any trial starts."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from orpo_exp import registry
from orpo_exp.composition.presets import UNSWEPT
from orpo_exp.config.settings import Config
from orpo_exp.errors import OrpoError
from orpo_exp.reporting.metric import ACCURACY, REWARD

_HELD_OUT = (
    *("pair_accuracy", "log_odds_chosen", "log_odds_ratio", "loss", "nll_loss", "retain_nll"),
    *("logps/chosen", "logps/rejected", "chosen_accuracy", "classification_accuracy"),
    *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "kl"),
    *("answers/reward", "answers/stopped", "answers/looping", "answers/tokens", "win_rate"),
)


@dataclass(frozen=True)
class Options:
    params: Any = None
    trials: int | None = None
    seed: int = 0
    halving: int | None = None
    rank_by: str | None = None
    keep: str = "all"

    def __post_init__(self) -> None:
        for key, least in (("trials", 1), ("halving", 2)):
            value = getattr(self, key)
            if not (value is None or (type(value) is int and value >= least)):
                raise _invalid(key, value, f"{least} or more, or null")
        if self.keep not in ("all", "best"):
            raise _invalid("keep", self.keep, "all or best")
        is_name = isinstance(self.rank_by, str) and self.rank_by.lstrip("+-")
        if not (is_name or self.rank_by is None):
            raise _invalid("rank_by", self.rank_by, "a held-out metric, such as pair_accuracy")

    def metric_for(self, config: Config) -> str:
        """A judge's verdict on answers favours no loss, as accuracy may."""
        is_answered = config.job_kind.is_online or (config.job_kind.is_run and config.train.samples)
        return self.rank_by or (REWARD if is_answered and config.judge.name else ACCURACY)

    def check(self, config: Config) -> None:
        """Against a trial's config."""
        for key in ("halving", "keep") if not config.job_kind.is_run else ():
            if getattr(self, key) != UNSWEPT[key]:
                raise OrpoError(f"hydra.sweeper.{key} is for task=train and online. Leave it out.")
        name = self.metric_for(config).lstrip("+-")
        may_be_own = config.train.callbacks or not registry.is_built_in(
            "loss.name", config.loss.name
        )
        if not (
            name in _HELD_OUT
            or name.startswith(("sources/", "categories/", "tasks/"))
            or may_be_own
        ):
            choices = get_close_matches(name, _HELD_OUT) or _HELD_OUT
            raise _invalid("rank_by", name, f"a held-out metric: {', '.join(choices)}")
        is_answered = config.train.samples or config.job_kind.is_online
        needs = {
            "task=train": (name.startswith("answers/") and not config.job_kind.is_run),
            "train.samples above 0": name.startswith("answers/") and not is_answered,
            "task=online": name == "win_rate" and not config.job_kind.is_online,
            "judge.name": name == "answers/reward" and not config.judge.name,
            "data.retain_path": name == "retain_nll" and not config.data.retain_path,
        }
        for setting in (key for key, is_lacking in needs.items() if is_lacking):
            raise OrpoError(f"hydra.sweeper.rank_by={name} needs {setting}. Set that too.")


def _invalid(key: str, value: Any, remedy: str) -> OrpoError:
    return OrpoError(f"hydra.sweeper.{key}={value} is not valid. Use {remedy}.")
