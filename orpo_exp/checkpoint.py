"""Asynchronous Orbax checkpoints. They hold arrays only, and restore onto any mesh."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from orpo_exp.batch import Params
from orpo_exp.errors import OrpoError, first_line
from orpo_exp.state import TrainState

Keep = Callable[[list[int]], set[int]]


class _KeepPolicy:
    def __init__(self, keep: Keep) -> None:
        self.keep = keep

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = self.keep([checkpoint.step for checkpoint in checkpoints])
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Checkpoints:
    """`keep` picks, from the steps on disk, those that outlive the next save."""

    def __init__(self, folder: Path, keep: Keep = set) -> None:
        self.folder = folder.resolve()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_KeepPolicy(keep), cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._manager.close()

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, state: TrainState) -> None:
        """Returns once the arrays are copied; they are written while training goes on."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        self._manager.save(int(state.step), args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> TrainState:
        """`like` gives the shapes and shardings."""
        found = self._restore(step, _items(like))
        moments = [found["optimiser"][name] for name in _by_name(like.opt_state)]
        return like.replace(
            params=found["params"],
            opt_state=jax.tree.unflatten(jax.tree.structure(like.opt_state), moments),
            step=jax.device_put(jnp.int32(step), like.step.sharding),
        )

    def restore_params(self, step: int, like: Params) -> Params:
        return self._restore(step, {"params": like})["params"]

    def _restore(self, step: int, like: dict[str, Any]) -> Any:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in like.items()}
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax wraps TensorStore's errors in plain Exceptions.
            raise OrpoError(
                f"The checkpoint {self.folder / str(step)} is damaged ({first_line(error)}). "
                "Restore it from a copy, or move it away to fall back on the one before."
            ) from error


def _items(state: TrainState) -> dict[str, Any]:
    return {"params": state.params, "optimiser": _by_name(state.opt_state)}


def _by_name(opt_state: Any) -> dict[str, Any]:
    """Names such as `mu.tokens.weight`. They leave out the places in Optax's chain, so that a
    change to the chain does not orphan stored checkpoints."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(opt_state):
        keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        named[jax.tree_util.keystr(keys, simple=True, separator=".")] = leaf
    return named
