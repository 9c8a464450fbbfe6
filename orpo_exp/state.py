"""The training state: weights, optimiser state and step count, laid out on a mesh."""

import os
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from orpo_exp.batch import Params
from orpo_exp.hf.folder import find_model
from orpo_exp.hf.weights import load_params
from orpo_exp.mesh import make_mesh, sharding
from orpo_exp.models.decoder import Architecture, Decoder
from orpo_exp.optim import OptimSettings, adamw_direction


class TrainState(struct.PyTreeNode):
    params: Params
    opt_state: Any
    step: jax.Array  # [], the steps done
    architecture: Architecture = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    tx: optax.GradientTransformation = struct.field(pytree_node=False)
    tx_has_rate: bool = struct.field(pytree_node=False)  # A user's optimiser brings its own.

    @property
    def model(self) -> Decoder:
        return self.architecture.bind(self.params)

    def apply_gradients(self, grads: Params, rate: Any) -> "TrainState":
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        if not self.tx_has_rate:
            updates = jax.tree.map(lambda update: -rate * update, updates)
        params = optax.apply_updates(self.params, updates)
        return self.replace(params=params, opt_state=opt_state, step=self.step + 1)


def default_dtype() -> Literal["float32", "bfloat16"]:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def new_state(
    params: Params,
    architecture: Architecture,
    mesh: Mesh,
    optimiser: OptimSettings | optax.GradientTransformation,
) -> TrainState:
    """From `params` that are only shapes and shardings, a state that is too: a restore target."""
    if isinstance(optimiser, OptimSettings):
        decays = {name: parameter.decays for name, parameter in architecture.parameters().items()}
        tx = adamw_direction(optimiser, unflatten_dict(decays, sep="."))
    else:
        tx = optimiser

    def start(params: Params) -> tuple[Any, jax.Array]:
        return tx.init(params), jnp.zeros((), jnp.int32)

    # What has a parameter's path and shape, such as its moments, is sharded as it is.
    by_path = dict(jax.tree.leaves_with_path(params))

    def place(path: tuple, leaf: Any) -> jax.ShapeDtypeStruct:
        twins = (by_path.get(path[skip:]) for skip in range(len(path)))
        twin = next((t for t in twins if t is not None and t.shape == leaf.shape), None)
        where = sharding(mesh) if twin is None else twin.sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    rest = jax.tree.map_with_path(place, jax.eval_shape(start, params))
    if isinstance(jax.tree.leaves(params)[0], jax.Array):
        rest = jax.jit(start, out_shardings=shardings_of(rest))(params)
    opt_state, step = rest
    return TrainState(params, opt_state, step, architecture, mesh, tx, tx is optimiser)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def load_state(
    model_path: str | os.PathLike[str], tx: optax.GradientTransformation | None = None
) -> TrainState:
    """A state at step 0, from a hub name or a Hugging Face folder, sharded over all devices.

    With `tx=None` the optimiser is the command line's default: AdamW, clipped to a norm of 1.
    """
    folder, mesh = find_model(os.fspath(model_path)), make_mesh()
    architecture = Architecture(folder.spec, default_dtype())
    return new_state(load_params(folder, mesh), architecture, mesh, tx or OptimSettings())
