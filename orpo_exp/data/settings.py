"""The `data` group of the config. `conf/config.yaml` says what each key means."""

from dataclasses import dataclass, field

DEMO = "builtin:demo"


@dataclass(frozen=True)
class ColumnSettings:
    prompt: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    system: str | None = None
    text: str | None = None
    label: str | None = None
    response_a: str | None = None
    response_b: str | None = None
    winner: str | None = None
    score_a: str | None = None
    score_b: str | None = None


@dataclass(frozen=True)
class DataSettings:
    path: str
    eval_path: str | None = None
    eval_fraction: float = field(default=0.05, metadata={"min": 0, "below": 1})
    max_length: int | None = field(default=None, metadata={"min": 2})
    shuffle: bool = True
    chat_template: str = "auto"
    columns: ColumnSettings = ColumnSettings()
    winner_values: tuple[str, ...] = ()
    label_seed: int = 0
    encoding: str | None = None
    config: str | None = None
    revision: str | None = None
    split: str | None = None
    eval_split: str | None = None
