"""The settings of a job, as validated dataclasses. `conf/config.yaml` says what each key means."""

import codecs
import inspect
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from orpo_exp.data.settings import DataSettings
from orpo_exp.errors import OrpoError
from orpo_exp.generate import GenerateSettings
from orpo_exp.hosts import DistributedSettings
from orpo_exp.losses import LossConfig
from orpo_exp.models.lora import LoraSettings
from orpo_exp.optim import OptimSettings
from orpo_exp.plugins import load_plugin, plugin_names
from orpo_exp.trackers import TrackerSettings
from orpo_exp.validate import build, unknown_key

Dtype = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class ModelSettings:
    path: str
    revision: str | None
    dtype: Dtype | None
    lora: LoraSettings


@dataclass(frozen=True)
class LossSettings:
    name: str
    beta: float = field(metadata={"min": 0})
    nll_scope: Literal["sequence", "response"]
    options: dict[str, float]  # The other keys of the loss's preset.

    @property
    def config(self) -> LossConfig:
        return LossConfig(self.nll_scope, name=self.name, options=self.options)


@dataclass(frozen=True)
class TrainSettings:
    steps: int | None = field(metadata={"min": 1})
    epochs: float = field(metadata={"above": 0})
    batch_size: int = field(metadata={"min": 1})
    microbatch_tokens: int | None = field(metadata={"min": 1})
    layout: Literal["packed", "padded"]
    remat: Literal["auto", "none", "light", "full"]
    eval_every: int = field(metadata={"min": 0})
    checkpoint_every: int = field(metadata={"min": 0})
    keep_checkpoints: int = field(metadata={"min": 0})
    seed: int = field(metadata={"min": 0, "below": 2**32})
    samples: int = field(metadata={"min": 0})
    profile: bool
    compile_cache: bool


@dataclass(frozen=True)
class MeshSettings:
    data: int
    fsdp: int
    tensor: int


@dataclass(frozen=True)
class ExportSettings:
    step: Literal["last", "best"] | int = field(metadata={"min": 1})
    dtype: Dtype


@dataclass(frozen=True)
class PlanSettings:
    topology: str | None
    slices: int = field(metadata={"min": 1})
    config: dict[str, Any] | None  # A preset's config.json, for planning with no download.


@dataclass(frozen=True)
class Config:
    task: Literal["train", "inspect", "eval", "export", "plan", "report"]
    run_dir: str
    model: ModelSettings
    data: DataSettings
    loss: LossSettings
    optim: OptimSettings
    train: TrainSettings
    mesh: MeshSettings
    tracker: TrackerSettings
    export: ExportSettings
    generate: GenerateSettings
    distributed: DistributedSettings
    plan: PlanSettings

    @property
    def needs_devices(self) -> bool:
        return self.task in ("train", "eval", "export")

    def as_dict(self) -> dict[str, Any]:
        """With the keys that users type."""
        tree = asdict(self)
        tree["loss"] |= tree["loss"].pop("options")
        return tree


def parse_config(tree: dict[str, Any]) -> Config:
    """From plain dicts. Whatever can be refused without a file or a download is refused here."""
    config = build(Config, tree | {"loss": _gather_options(tree.get("loss"))})
    _check_loss(config.loss)
    _check_plugin("tracker.kind", config.tracker.kind, "orpo_exp.trackers")
    _check_mesh(config.mesh)
    _check_data(config.data)
    _check_distributed(config.distributed)
    check_run_dir(config.run_dir)
    if config.task == "plan" and config.plan.topology is None:
        raise OrpoError(
            "task=plan needs a TPU to plan for. Add one, such as plan.topology=v5e:4x4."
        )
    return config


def check_run_dir(run_dir: str) -> None:
    if "://" in run_dir and not re.match(r"gs://[^/]+/[^/]", run_dir):
        raise OrpoError(
            f"run_dir={run_dir} is not supported. Use a local folder, or gs://BUCKET/FOLDER."
        )


def _check_distributed(given: DistributedSettings) -> None:
    if given == DistributedSettings() or given.num_processes == 1:
        return
    for key, value in asdict(given).items():
        if value is None:
            raise OrpoError(
                f"distributed.{key} is missing. Set all three distributed keys, or none."
            )
    if not re.fullmatch(r".+:\d+", str(given.coordinator)):
        raise OrpoError(f"distributed.coordinator={given.coordinator} is not valid. Use HOST:PORT.")
    if given.process_id not in range(given.num_processes or 0):
        raise OrpoError(
            f"distributed.process_id={given.process_id} is not valid. "
            f"The {given.num_processes} processes count from 0."
        )


def _gather_options(loss: Any) -> Any:
    if not isinstance(loss, dict):
        return loss
    common = {item.name for item in fields(LossSettings)}
    options = {key: value for key, value in loss.items() if key not in common}
    return {key: value for key, value in loss.items() if key in common} | {"options": options}


def _check_plugin(key: str, name: str, package: str) -> None:
    if name not in plugin_names(package):
        raise OrpoError(
            f"{key}={name} is not valid. Use one of: {', '.join(plugin_names(package))}."
        )


def _check_loss(loss: LossSettings) -> None:
    _check_plugin("loss.name", loss.name, "orpo_exp.losses")
    plugin = load_plugin("orpo_exp.losses", loss.name)
    if loss.beta == 0 and getattr(plugin, "NEEDS_POSITIVE_BETA", False):
        raise OrpoError(f"loss.beta=0 is not valid for loss={loss.name}. Use a number above 0.")
    accepted = inspect.signature(plugin.loss).parameters
    keywords = [name for name, kind in accepted.items() if kind.kind is kind.KEYWORD_ONLY]
    for key in loss.options.keys() - keywords:
        raise unknown_key(f"loss.{key}", [f"loss.{name}" for name in (*keywords, "nll_scope")])


def _check_mesh(mesh: MeshSettings) -> None:
    sizes = {f"mesh.{axis}": size for axis, size in asdict(mesh).items()}
    for key, size in sizes.items():
        if size < 1 and size != -1:
            raise OrpoError(
                f"{key}={size} is not valid. Use 1 or more, or -1 for the devices left."
            )
    if len(open_ended := [key for key, size in sizes.items() if size == -1]) > 1:
        raise OrpoError(f"{' and '.join(open_ended)} are -1, but only one can be. Give a size.")


def _check_data(data: DataSettings) -> None:
    if data.winner_values and len(set(data.winner_values)) != 2:
        raise OrpoError(
            "data.winner_values needs two values: [first answer won, second answer won]."
        )
    try:
        codecs.lookup(data.encoding or "utf-8")
    except LookupError:
        raise OrpoError(
            f"data.encoding={data.encoding} is not known. Use a name such as utf-8 or cp1251."
        ) from None
