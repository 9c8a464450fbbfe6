"""Asynchronous Orbax checkpoints. They hold arrays and checksums, and restore onto any mesh."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orpo_exp.errors import OrpoError, first_line, is_out_of_memory
from orpo_exp.parallel import hosts
from orpo_exp.parallel.mesh import LEAF_BY_LEAF, place
from orpo_exp.parallel.programs import Programs
from orpo_exp.storage.paths import in_bucket, read_json, remove_folder
from orpo_exp.training.state import TrainState
from orpo_exp.types import Params

Keep = Callable[[list[int]], set[int]]
# Far above any trained weight. Larger ones overflow the norms, and the loss can stay finite.
LARGEST_WEIGHT = 1e5


class Damaged(OrpoError):
    pass


def _orbax() -> Any:
    """It takes seconds to import, which a new run's first step shouldn't wait for."""
    import orbax.checkpoint

    return orbax.checkpoint


class _KeepPolicy:
    def __init__(self, keep: Keep) -> None:
        self.keep = keep

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = self.keep([checkpoint.step for checkpoint in checkpoints])
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Checkpoints:
    """`keep` picks, from the steps on disk, those that outlive the next save."""

    def __init__(self, folder: Path, programs: Programs, keep: Keep = set) -> None:
        self.folder, self._keep = folder if in_bucket(folder) else folder.resolve(), keep
        self._manager: Any = None
        self._examine = programs.get(_jit_examine)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._manager is None:
            return
        try:
            with nullcontext() if error is None else hosts.deadline(error):
                self._manager.close()
        finally:
            if hosts.is_main() and not in_bucket(self.folder):  # They may be what fills the disk.
                for unfinished in self.folder.glob("*.orbax-checkpoint-tmp*"):
                    shutil.rmtree(unfinished, ignore_errors=True)

    def steps(self) -> list[int]:
        """Those that are whole, or are being written by this run."""
        if self._manager is not None:
            return sorted(self._manager.all_steps())
        return hosts.on_main("checkpoints listed", self._stored_steps)

    def _stored_steps(self) -> list[int]:
        return sorted(_orbax().utils.checkpoint_steps(self.folder)) if self.folder.exists() else []

    def save(self, state: TrainState) -> bool:
        """Starts the writing, which goes on beside training. False if a weight is beyond use."""
        ocp, trees = _orbax(), _items(state)
        is_sound, checksums = jax.device_get(self._examine(trees))
        if not is_sound:
            return False
        if self._manager is None:
            options = ocp.CheckpointManagerOptions(
                preservation_policy=_KeepPolicy(self._keep), cleanup_tmp_directories=True
            )
            # Weights barely compress, and trying takes time and a second copy of them.
            handlers = {name: ocp.PyTreeCheckpointHandler(use_compression=False) for name in trees}
            handlers["checksums"] = ocp.JsonCheckpointHandler()
            self._manager = ocp.CheckpointManager(
                self.folder, options=options, item_handlers=handlers
            )
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        items["checksums"] = ocp.args.JsonSave(jax.tree.map(int, checksums))
        self._manager.save(int(state.step), args=ocp.args.Composite(**items), force=True)
        return True

    def raise_failure(self) -> None:
        """Of a save in the background."""
        if self._manager is not None:
            self._manager.check_for_errors()

    def wait(self) -> None:
        if self._manager is not None:
            self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> tuple[Params, Any]:
        """The trained weights and the optimiser's state. `like` gives shapes and shardings."""
        found = self._restore(step, _items(like))

        def restored(path: tuple, leaf: Any) -> jax.Array:
            if not leaf.size:
                return place(np.zeros(leaf.shape, leaf.dtype), leaf.sharding)
            value = found["optimiser"][_name(path)]
            return jax.random.wrap_key_data(value) if _is_key(leaf) else value

        return found["params"], jax.tree.map_with_path(restored, like.opt_state)

    def restore_params(self, step: int, like: Params) -> Params:
        return self._restore(step, {"params": like})["params"]

    def set_aside(self, step: int) -> None:
        """Make room for saving this step again. A bucket can't rename it, so there it goes."""
        folder, aside = self.folder / str(step), self.folder.parent / f"damaged_checkpoint_{step}"
        with hosts.together("checkpoint set aside"):
            if hosts.is_main():
                remove_folder(folder if in_bucket(folder) else aside)
                if not in_bucket(folder):
                    folder.rename(aside)

    def _restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        # The bare handler waits for no other host, so one host's failure leaves none hanging.
        ocp, folder, fault = _orbax(), self.folder / str(step), None
        try:
            stored = read_json(folder / "checksums" / "metadata")
            found = {
                name: ocp.StandardCheckpointHandler().restore(
                    _as_theirs(folder / name), args=ocp.args.StandardRestore(tree)
                )
                for name, tree in like.items()
            }
        except Exception as error:  # Orbax wraps TensorStore's errors in plain Exceptions.
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
        fault = next(filter(None, hosts.gather("restored", fault)), None)
        if fault is None:
            checksums = jax.device_get(self._examine(found)[1])
            if any(checksum != stored.get(name) for name, checksum in checksums.items()):
                fault = "its values are not the ones that were saved"
        if fault is not None:
            raise Damaged(f"the checkpoint {folder} is damaged ({fault})")
        return found


def _as_theirs(path: Path) -> Any:
    from etils import epath

    return epath.Path(path)


def _jit_examine() -> Any:
    return jax.jit(_examine, compiler_options=LEAF_BY_LEAF)


def _examine(trees: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether the weights are sound, and each tree's bits summed, which no mesh changes."""

    def checksum(tree: Any) -> jax.Array:
        sums = [_bits(leaf).sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(tree)]
        return jnp.stack(sums).sum(dtype=jnp.uint32)

    sound = [(jnp.abs(leaf) < LARGEST_WEIGHT).all() for leaf in jax.tree.leaves(trees["params"])]
    return jnp.stack(sound).all(), {name: checksum(tree) for name, tree in trees.items()}


def _bits(leaf: jax.Array) -> jax.Array:
    return leaf if leaf.dtype == bool else leaf.view(f"uint{8 * leaf.dtype.itemsize}")


def _items(state: TrainState) -> dict[str, Any]:
    """Orbax stores no empty array and no empty tree, and plain SGD has no state."""
    leaves = jax.tree.leaves_with_path(state.opt_state)
    optimiser = {_name(path): _plain(leaf) for path, leaf in leaves if leaf.size}
    return {"params": state.params} | ({"optimiser": optimiser} if optimiser else {})


def _name(path: tuple) -> str:
    """Such as `mu.tokens.weight`, which still fits if Optax renames its own types."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    """A random key is stored as its bits."""
    if not _is_key(leaf):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    bits = jax.eval_shape(jax.random.key_data, leaf)
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=leaf.sharding)
