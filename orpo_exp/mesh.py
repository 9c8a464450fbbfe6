"""The device mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from orpo_exp.errors import OrpoError

RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

Axes = Sequence[str | None]


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1) -> Mesh:
    """A mesh over every device. An axis of size -1 takes the devices that are left."""
    asked = {"data": data, "fsdp": fsdp, "tensor": tensor}
    devices = jax.device_count()
    fixed = math.prod(size for size in asked.values() if size != -1)
    shape = [devices // fixed if size == -1 else size for size in asked.values()]
    if math.prod(shape) != devices:
        sizes = " ".join(f"mesh.{axis}={size}" for axis, size in asked.items())
        raise OrpoError(
            f"{sizes} does not fit the {devices} device(s) here. "
            f"Make the sizes multiply to {devices}, or use mesh=auto."
        )
    return Mesh(mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True), tuple(asked))


def row_count(mesh: Mesh) -> int:
    """How many devices work on different rows."""
    return math.prod(mesh.shape[axis] for axis in RULES["rows"])


def partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    """A dimension that its mesh axes don't divide stays whole, so any model fits any mesh."""
    spec = []
    for axis, size in zip(axes, shape, strict=True):
        names = tuple(name for name in RULES.get(axis or "", ()) if name in mesh.shape)
        ways = math.prod(mesh.shape[name] for name in names)
        spec.append(names if ways > 1 and size % ways == 0 else None)
    return PartitionSpec(*spec)


def sharding(mesh: Mesh, axes: Axes = (), shape: Sequence[int] = ()) -> NamedSharding:
    """With no axes, a copy on every device."""
    return NamedSharding(mesh, partition(mesh, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's layout under `jax.set_mesh`. Without a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return x
    return jax.lax.with_sharding_constraint(x, partition(mesh, axes, x.shape))
