"""CPU devices that stand in for absent chips, so that programs lower with no compiler for those."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from orpo_exp.errors import OrpoError

_LEAST_DEVICES = 256  # JAX fixes their number once, and a sweep may plan for a larger slice next.


class AbsentChip(NamedTuple):
    """What we read of a JAX device."""

    platform: str
    device_kind: str
    cores: int
    island: int  # The devices that fast links join.
    compute_capability: str = ""

    @property
    def target(self) -> str:
        return "cuda" if self.platform == "gpu" else self.platform


_kinds: list[type[Mesh]] = [Mesh]


def mesh_kind() -> type[Mesh]:
    return _kinds[-1]


@contextmanager
def standing_in(chip: AbsentChip, count: int) -> Iterator[list[Any]]:
    """Meanwhile every new mesh says that it is made of `chip`, and tracing takes its branches."""
    with suppress(RuntimeError):  # JAX has started its devices.
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", max(count, _LEAST_DEVICES))
    if len(devices := jax.devices("cpu")) < count:
        raise OrpoError("JAX has started with too few devices. Run this plan as its own command.")

    class StandInMesh(Mesh):
        stands_for = chip

        def __new__(cls, *arguments: Any) -> "StandInMesh":
            mesh = super().__new__(cls, *arguments)
            object.__setattr__(mesh, "__class__", cls)  # JAX may give an equal one that it kept.
            return mesh

        @property
        def abstract_mesh(self) -> AbstractMesh:
            device = AbstractDevice(chip.device_kind, chip.cores, chip.platform)
            return AbstractMesh(
                self.axis_sizes, self.axis_names, self.axis_types, abstract_device=device
            )

    _kinds.append(StandInMesh)
    try:
        yield devices[:count]
    finally:
        _kinds.pop()
