"""`orpo_step`: one optimiser step, in either layout. Every step of a run goes through it."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.sharding import PartitionSpec

from orpo_exp.config.settings import OptimSettings
from orpo_exp.losses import Hyperparams, LossConfig
from orpo_exp.training.expert_load import with_load_metrics
from orpo_exp.training.packed.collate import PackedBatch
from orpo_exp.training.packed.gradients import packed_gradients
from orpo_exp.training.padded.forward import Batch, Forward
from orpo_exp.training.padded.gradients import padded_gradients
from orpo_exp.training.state import TrainState
from orpo_exp.types import Metrics, Params


class Compiled(Protocol):
    """The two halves of a packed step, compiled ahead for a run's own row lengths."""

    def gradients(
        self, state: TrainState, batch: PackedBatch, hyperparams: Hyperparams
    ) -> tuple[Params, Metrics]: ...

    def update(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, Metrics]: ...


def orpo_step(
    state: TrainState,
    batch: PackedBatch | Batch,
    concatenated_forward: Forward | None = None,
    beta: Any = 0.1,
    learning_rate_fn: Callable[[jax.Array], Any] | None = None,
    mode: str = "train",
    loss_config: LossConfig | None = None,
    partition_spec: PartitionSpec | None = None,
    gradient_accumulation_steps: int = 1,
    *,
    _compiled: Compiled | None = None,
) -> Any:
    """One step: `(state, metrics)`, or `metrics` alone for `mode="eval"`.

    A batch from `PackingCollator` needs nothing more. A padded one needs `concatenated_forward`,
    which is called as `(state, batch)` for each microbatch. Microbatches are weighed by their token
    counts, so their number never changes the result.
    """
    _check_arguments(batch, concatenated_forward, mode, partition_spec, gradient_accumulation_steps)
    loss, is_training = loss_config or LossConfig(), mode == "train"
    hyperparams = loss.hyperparams(beta)
    grads: Params | None
    if not isinstance(batch, PackedBatch):
        assert concatenated_forward is not None
        how = (concatenated_forward, partition_spec, gradient_accumulation_steps)
        grads, metrics = padded_gradients(state, batch, loss, hyperparams, is_training, *how)
    elif _compiled is None:
        grads, metrics = packed_gradients(state, batch, loss, hyperparams, is_training)
    else:
        grads, metrics = _compiled.gradients(state, batch, hyperparams)
    metrics = with_load_metrics(metrics)
    if grads is None:
        return metrics

    default_rate = OptimSettings().lr if state.optimizer.rate_parameter else None
    rate = learning_rate_fn(state.step) if learning_rate_fn else default_rate
    update = jax.jit(TrainState.apply_gradients) if _compiled is None else _compiled.update
    state, update_metrics = update(state, grads, rate)
    return state, metrics | update_metrics


def _check_arguments(
    batch: Any, forward: Forward | None, mode: str, spec: PartitionSpec | None, microbatches: int
) -> None:
    if mode not in ("train", "eval"):
        raise ValueError(f"mode is {mode!r}. Use 'train' or 'eval'.")
    if microbatches < 1:
        raise ValueError("gradient_accumulation_steps must be 1 or more.")
    if not isinstance(batch, PackedBatch):
        if forward is None:
            raise ValueError(
                "A padded batch needs concatenated_forward. Pass it, or collate the pairs with "
                "PackingCollator."
            )
    elif forward is not None or spec is not None or microbatches != 1:
        raise ValueError(
            "concatenated_forward, partition_spec and gradient_accumulation_steps are for padded "
            "batches. Leave them out: PackingCollator(microbatch_tokens=...) bounds the memory."
        )
