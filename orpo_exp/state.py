"""The training state: weights, optimiser state and step count, laid out on a mesh."""

import os
from functools import cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import Mesh

from orpo_exp.batch import Params
from orpo_exp.hf.folder import ModelFolder, find_model
from orpo_exp.hf.weights import load_params, settled
from orpo_exp.mesh import make_mesh, place, sharding, shardings_of
from orpo_exp.models.architecture import Architecture, by_name, nested
from orpo_exp.models.decoder import Decoder
from orpo_exp.models.lora import first_values
from orpo_exp.optim import ADAM, OptimSettings, adamw_updates

Weights = tuple[Params, Params]  # The trained ones, and with LoRA the frozen ones.


class TrainState(struct.PyTreeNode):
    params: Params
    frozen: Params
    opt_state: Any
    step: jax.Array  # [], the steps done
    restraints: jax.Array  # [2]: weight decay and clip norm, so that a sweep recompiles nothing
    architecture: Architecture = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    tx: optax.GradientTransformation | None = struct.field(pytree_node=False)  # None is our AdamW.

    @property
    def weights(self) -> Weights:
        return self.params, self.frozen

    @property
    def model(self) -> Decoder:
        return self.architecture.bind(*self.weights)

    def apply_gradients(self, grads: Params, norm: jax.Array, rate: Any) -> "TrainState":
        if self.tx is not None:  # It brings its own rate.
            updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        else:
            parameters = self.architecture.parameters()
            decays = nested({name: parameters[name].decays for name in by_name(self.params)})
            updates, opt_state = adamw_updates(
                grads, norm, self.opt_state, self.params, decays, rate, *self.restraints
            )
        params = optax.apply_updates(self.params, updates)
        return self.replace(params=params, opt_state=opt_state, step=self.step + 1)


def default_dtype(platform: str | None = None) -> Literal["float32", "bfloat16"]:
    return "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"


def first_weights(
    folder: ModelFolder, architecture: Architecture, mesh: Mesh, seed: int = 0
) -> Weights:
    trained, frozen = architecture.shapes(mesh)
    if architecture.lora is None:
        return load_params(folder, trained), {}
    factors = {
        name: place(first_values(name, like.shape, seed), like.sharding)
        for name, like in by_name(trained).items()
    }
    return nested(factors), load_params(folder, frozen)


def abstract_state(
    architecture: Architecture, mesh: Mesh, tx: optax.GradientTransformation | None = None
) -> TrainState:
    """Shapes and shardings without values: what to restore into, or to compile for."""
    params, frozen = architecture.shapes(mesh)
    by_path = dict(jax.tree.leaves_with_path(params))

    def shard(path: tuple, leaf: Any) -> jax.ShapeDtypeStruct:
        """What has a parameter's path and shape, such as its moments, is sharded as it is."""
        twins = (by_path.get(path[skip:]) for skip in range(len(path)))
        twin = next((t for t in twins if t is not None and t.shape == leaf.shape), None)
        where = sharding(mesh) if twin is None else twin.sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    opt_state = jax.tree.map_with_path(shard, jax.eval_shape((tx or ADAM).init, params))
    step: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding(mesh))
    restraints: Any = jax.ShapeDtypeStruct((2,), jnp.float32, sharding=sharding(mesh))
    return TrainState(params, frozen, opt_state, step, restraints, architecture, mesh, tx)


def fill_state(
    like: TrainState,
    weights: Weights,
    settings: OptimSettings,
    step: int = 0,
    opt_state: Any = None,
) -> TrainState:
    """Without `opt_state` the optimiser starts afresh."""
    if opt_state is None:
        opt_state = _starter(like.architecture, like.mesh, like.tx)(weights[0])
    restraints = np.array([settings.weight_decay, settings.clip_norm], np.float32)
    return like.replace(
        params=weights[0],
        frozen=weights[1],
        opt_state=opt_state,
        step=place(np.array(step, np.int32), sharding(like.mesh)),
        restraints=place(restraints, sharding(like.mesh)),
    )


@cache
def _starter(architecture: Architecture, mesh: Mesh, tx: Any) -> Any:
    placed = shardings_of(abstract_state(architecture, mesh, tx).opt_state)
    return jax.jit((tx or ADAM).init, out_shardings=placed)


def load_state(
    model_path: str | os.PathLike[str], tx: optax.GradientTransformation | None = None
) -> TrainState:
    """A state at step 0, from a hub name or a Hugging Face folder, sharded over all devices.

    With `tx=None` the optimiser is the command line's default: AdamW, clipped to a norm of 1.
    """
    folder, mesh = settled(find_model(os.fspath(model_path))), make_mesh()
    architecture = Architecture(folder.spec, default_dtype())
    weights = first_weights(folder, architecture, mesh)
    return fill_state(abstract_state(architecture, mesh, tx), weights, OptimSettings())
