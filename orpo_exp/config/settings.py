"""The settings of a job, as records. `conf/config.yaml` says what each key means."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import asdict, field, fields
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from orpo_exp.config.values import Count, Flag, Natural, Number, Paths, Share, Text, Texts, Whole
from orpo_exp.errors import OrpoError

DEMO = "builtin:demo"
Dtype = Literal["float32", "bfloat16"]
AnswerTask = Literal["generate", "chat", "compare", "pairs", "iterate"]
ANSWER_TASKS, PAIRING_TASKS = get_args(AnswerTask), ("pairs", "iterate")
_STRICT = ConfigDict(extra="forbid")


@dataclass(frozen=True, config=_STRICT)
class LoraSettings:
    rank: Natural = 0
    alpha: Annotated[Number, Field(gt=0)] | None = None
    targets: Texts = ("all",)
    frozen_dtype: Literal[Dtype, "int8", "nf4"] | None = None  # None is the compute type.


@dataclass(frozen=True, config=_STRICT)
class ModelSettings:
    path: Text
    revision: Text | None
    dtype: Dtype | None
    lora: LoraSettings
    add_tokens: Flag = False
    base_path: Text | None = None


@dataclass(frozen=True, config=_STRICT)
class ColumnSettings:
    prompt: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    system: Text | None = None
    text: Text | None = None
    label: Text | None = None
    response_a: Text | None = None
    response_b: Text | None = None
    winner: Text | None = None
    score_a: Text | None = None
    score_b: Text | None = None
    answers: Text | None = None
    answer: Text | None = None
    score: Text | None = None
    rank: Text | None = None
    tools: Text | None = None


@dataclass(frozen=True, config=_STRICT)
class DataSettings:
    path: Paths
    eval_path: Paths | None
    eval_fraction: Share
    max_length: Annotated[Whole, Field(ge=2)] | None
    shuffle: Flag
    chat_template: Text
    columns: ColumnSettings
    winner_values: Texts
    label_seed: Whole
    encoding: Text | None
    config: Text | None
    revision: Text | None
    split: Text | None
    eval_split: Text | None
    weights: tuple[Annotated[Number, Field(ge=0)], ...] = ()
    max_rows: Count | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    retain_path: Paths | None = None
    test_fraction: Share = 0.0

    def __post_init__(self) -> None:
        is_split = self.eval_path is None and self.eval_split is None
        if self.test_fraction and self.test_fraction + self.eval_fraction * is_split >= 1:
            raise OrpoError(
                "data.test_fraction and data.eval_fraction leave nothing to train on. Lower one."
            )
        if self.weights and not any(self.weights):
            raise OrpoError("data.weights are all 0. Give at least one source a share.")
        if self.columns.score and self.columns.rank:
            raise OrpoError("data.columns.score and .rank both order the answers. Give one.")
        if self.winner_values and len(set(self.winner_values)) != 2:
            raise OrpoError(
                "data.winner_values needs two values: [first answer won, second answer won]."
            )
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise OrpoError(
                f"data.encoding={self.encoding} is not known. Use a name such as utf-8 or cp1251."
            ) from None


@dataclass(frozen=True, config=_STRICT)
class LossSettings:
    name: Text
    beta: Annotated[Number, Field(ge=0)]
    nll_scope: Literal["sequence", "response"]
    options: dict[str, Any]  # The group's other keys, for the loss function.


@dataclass(frozen=True, config=_STRICT)
class OptimSettings:
    name: Text = "adamw"
    lr: Annotated[Number, Field(ge=0)] = 1e-5
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    warmup_steps: Natural = 0
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    clip_norm: Annotated[Number, Field(ge=0)] = 1.0
    b1: Share | None = None  # None leaves these three to the optimiser.
    b2: Share | None = None
    eps: Annotated[Number, Field(gt=0)] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The group's other keys.

    @property
    def follows_horizon(self) -> bool:
        return self.schedule in ("linear", "cosine")


@dataclass(frozen=True, config=_STRICT)
class TrainSettings:
    steps: Count | None
    epochs: Annotated[Number, Field(gt=0)]
    batch_size: Count
    microbatch_tokens: Count | None
    layout: Literal["packed", "padded"]
    remat: Literal["auto", "none", "light", "full"]
    eval_every: Natural
    checkpoint_every: Natural
    keep_checkpoints: Natural
    seed: Annotated[Natural, Field(lt=2**32)]
    samples: Natural
    profile: Flag
    compile_cache: Flag
    attention: Literal["auto", "fused", "tiled"] = "auto"
    patience: Count | None = None
    callbacks: Texts = ()

    def __post_init__(self) -> None:
        if self.patience is not None and not self.eval_every:
            raise OrpoError("train.patience counts evaluations. Set train.eval_every above 0.")


@dataclass(frozen=True, config=_STRICT)
class GenerateSettings:
    max_tokens: Count = 64
    temperature: Annotated[Number, Field(ge=0)] = 0.0  # 0 is greedy.
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    batch_size: Count | None = None
    samples: Count = 1


@dataclass(frozen=True, config=_STRICT)
class JudgeSettings:
    name: Text | None = None
    path: Text | None = None
    url: Text | None = None
    model: Text | None = None
    criteria: Text = "helpful, correct, and faithful to the instructions"
    concurrency: Count = 8
    timeout: Annotated[Number, Field(gt=0)] = 120.0
    retries: Natural = 5
    max_tokens: Count | None = None

    def __post_init__(self) -> None:
        for key, owner in (("path", "reward_model"), ("url", "api"), ("model", "api")):
            if self.name == owner and getattr(self, key) is None:
                raise OrpoError(f"judge.name={owner} needs judge.{key}, which has no default.")
            if self.name != owner and getattr(self, key) is not None:
                raise OrpoError(
                    f"judge.{key} is for judge.name={owner}. Set that, or leave it out."
                )
        if self.url and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", self.url):
            raise OrpoError(
                "judge.url is not valid. Use the server's base address, such as "
                "http://127.0.0.1:8000/v1, and put any key in OPENAI_API_KEY."
            )


@dataclass(frozen=True, config=_STRICT)
class CompareSettings:
    baseline: Text | None = None


@dataclass(frozen=True, config=_STRICT)
class IterateSettings:
    rounds: Count = 3


@dataclass(frozen=True, config=_STRICT)
class MeshSettings:
    data: Whole | None
    fsdp: Whole | None
    tensor: Whole | None

    @property
    def is_auto(self) -> bool:
        return self.data is self.fsdp is self.tensor is None

    def __post_init__(self) -> None:
        given = {axis: size for axis, size in asdict(self).items() if size is not None}
        sizes = {f"mesh.{axis}": size for axis, size in ({"fsdp": -1} | given).items()}
        for key, size in sizes.items():
            if size < 1 and size != -1:
                raise OrpoError(
                    f"{key}={size} is not valid. Use 1 or more, or -1 for the devices left."
                )
        if len(open_ended := [key for key, size in sizes.items() if size == -1]) > 1:
            raise OrpoError(f"{' and '.join(open_ended)} are -1, but only one can be. Give a size.")


@dataclass(frozen=True, config=_STRICT)
class DistributedSettings:
    coordinator: Text | None
    num_processes: Count | None
    process_id: Natural | None

    def __post_init__(self) -> None:
        missing = [key for key, value in asdict(self).items() if value is None]
        if len(missing) == 3 or self.num_processes == 1:
            return
        if missing:
            raise OrpoError(
                f"distributed.{missing[0]} is missing. Set all three distributed keys, or none."
            )
        if not re.fullmatch(r".+:\d+", str(self.coordinator)):
            raise OrpoError(
                f"distributed.coordinator={self.coordinator} is not valid. Use HOST:PORT."
            )
        if self.process_id not in range(self.num_processes or 0):
            raise OrpoError(
                f"distributed.process_id={self.process_id} is not valid. "
                f"The {self.num_processes} processes count from 0."
            )


@dataclass(frozen=True, config=_STRICT)
class TrackerSettings:
    kind: Text
    project: Text | None
    entity: Text | None
    name: Text | None
    group: Text | None
    tags: Texts
    mode: Literal["online", "offline", "disabled"] | None
    system_stats: Flag


@dataclass(frozen=True, config=_STRICT)
class ExportSettings:
    step: Literal["last", "best"] | Count
    dtype: Dtype
    hub_repo: Text | None = None
    hub_private: Flag = True

    def __post_init__(self) -> None:
        if self.hub_repo and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.hub_repo, re.ASCII):
            raise OrpoError(f"export.hub_repo={self.hub_repo} is not valid. Use OWNER/NAME.")


@dataclass(frozen=True, config=_STRICT)
class PlanSettings:
    topology: Text | None
    slices: Count
    config: dict[str, Any] | None  # A preset's config.json, for planning with no download.
    hlo: Flag = False


@dataclass(frozen=True, config=_STRICT)
class Config:
    task: Literal["train", "inspect", "eval", "export", "plan", "bench", "report", AnswerTask]
    run_dir: Text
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
    plugins: Texts = ()
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    iterate: IterateSettings = field(default_factory=IterateSettings)

    def __post_init__(self) -> None:
        if "://" in self.run_dir and not re.match(r"gs://[^/]+/[^/]", self.run_dir):
            raise OrpoError(
                f"run_dir={self.run_dir} is not supported. "
                "Use a local folder, or gs://BUCKET/FOLDER."
            )
        if "://" in self.run_dir and re.search(r"[\[\]*?]", self.run_dir):
            raise OrpoError(
                f"run_dir={self.run_dir} holds one of [ ] * ?, which a bucket's clients take for "
                "a pattern. Choose another name."
            )
        if self.task == "plan" and self.plan.topology is None:
            raise OrpoError(
                "task=plan needs devices to plan for. Add plan.topology=v5e:4x4 or h100:8."
            )
        if self.task in PAIRING_TASKS and self.judge.name is None:
            raise OrpoError(
                f"task={self.task} needs a judge. Set judge.name to your own module.function, "
                "reward_model or api."
            )
        if self.task in PAIRING_TASKS and not (
            self.generate.samples > 1 and self.generate.temperature
        ):
            raise OrpoError(
                f"task={self.task} needs answers that differ. Set generate.samples to 2 or more, "
                "and generate.temperature above 0."
            )

    @property
    def needs_devices(self) -> bool:
        return self.task in ("train", "eval", "export", "bench", *ANSWER_TASKS)

    def as_dict(self) -> dict[str, Any]:
        """With the keys that users type."""
        tree = asdict(self)
        for group in OPEN_GROUPS:
            tree[group] |= tree[group].pop("options")
        return tree


# These groups take keys of any name, which go to the function that they name. By their own keys:
OPEN_GROUPS = {
    group: {item.name for item in fields(kind)} - {"options"}
    for group, kind in (("loss", LossSettings), ("optim", OptimSettings))
}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_group = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_group else {f"{prefix}{key}": value}
    return flat
