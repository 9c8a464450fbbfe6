"""Several processes that run one command: joining, comparing notes, and failing together.

Hosts talk through JAX's coordinator, not through their devices, so that they still can when one of
them has failed. With one host every function here is trivial, and nothing is probed.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
from jax._src import distributed, hardware_utils, xla_bridge

from orpo_exp import console
from orpo_exp.errors import Interrupted, OrpoError, explain, first_line

T = TypeVar("T")

_HEARTBEAT_SECONDS = 40  # How long a killed host goes unnoticed.
_PATIENCE_SECONDS = 40  # How long a failed host waits for the others to hear of it.
_FOR_EVER_MS = 7 * 24 * 3600 * 1000  # Heartbeats, not this, catch a host that is gone.
_turn = 0


@dataclass(frozen=True)
class DistributedSettings:
    coordinator: str | None = None
    num_processes: int | None = field(default=None, metadata={"min": 1})
    process_id: int | None = field(default=None, metadata={"min": 0})


def count() -> int:
    return distributed.global_state.num_processes


def index() -> int:
    return distributed.global_state.process_id


def is_main() -> bool:
    return index() == 0


def join(settings: DistributedSettings, needs_devices: bool = True) -> None:
    """Once a process, and before JAX first looks at its devices."""
    how = None if jax.distributed.is_initialized() else _way_to_join(settings, needs_devices)
    if how is not None:
        jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
        try:
            jax.distributed.initialize(
                **how, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, shutdown_timeout_seconds=60
            )
        except (RuntimeError, ValueError) as error:
            if not how and isinstance(error, ValueError):  # A TPU outside any slice, as in Colab.
                return
            raise OrpoError(
                f"Can't join the other hosts: {first_line(error)}. Run the same command on each, "
                "and check distributed.coordinator, .num_processes and .process_id."
            ) from error
    if count() > 1:
        # Programs would record who called them, which differs between hosts. XLA on a CPU can then
        # order their collectives differently, and they wait for each other for ever.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    console.set_quiet(not is_main())


def _way_to_join(settings: DistributedSettings, needs_devices: bool) -> dict[str, Any] | None:
    if settings.num_processes == 1:
        return None
    if (address := settings.coordinator) is not None:
        is_loopback = address.startswith(("localhost:", "127.", "[::1]:"))
        return {
            "coordinator_address": address,
            "num_processes": settings.num_processes,
            "process_id": settings.process_id,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": address if is_loopback else None,
        }
    # srun names its nodes. An sbatch script alone has the count, but is one process.
    if "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS") or 1) > 1:
        return {"cluster_detection_method": "slurm"}
    if not needs_devices or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0  # Reads only sysfs.
    return {} if has_tpu and not xla_bridge.backends_are_initialized() else None


def gather(value: Any = None) -> list[Any]:
    """Every host's JSON value, in order. If one has failed instead, its error is raised here."""
    if count() == 1:
        return [value]
    notes = _exchange({"value": value})
    for place, note in enumerate(notes):
        if "error" in note:
            message = f"Process {place}: {note['error']}"
            raise _shared(Interrupted(message) if note["resumable"] else OrpoError(message))
    return [note["value"] for note in notes]


def on_main(action: Callable[[], T]) -> T:
    """Process 0 acts, and all get its result."""
    return gather(action() if is_main() else None)[0]


def require_same(facts: Mapping[str, Any]) -> None:
    first, *others = gather(dict(facts))
    for place, theirs in enumerate(others, 1):
        if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise OrpoError(
                f"Process {place} differs from process 0 in {'; '.join(differing)}. "
                "Give every host the same command, release, data and model."
            )


@contextmanager
def together() -> Iterator[None]:
    """All hosts leave this block the same way: an error on one is raised on every one.

    Hosts that are stuck in a device collective can't be told. Then this one ends itself, and its
    missing heartbeat ends them.
    """
    try:
        yield
        gather()
    except BaseException as error:
        if count() > 1 and not getattr(error, "is_shared", False):
            resumable = isinstance(error, Interrupted | KeyboardInterrupt)
            with deadline(error):
                _exchange({"error": explain(error) or repr(error), "resumable": resumable})
            _shared(error)
        raise


@contextmanager
def deadline(error: BaseException) -> Iterator[None]:
    """After `error`, wait only so long for the other hosts before ending the process."""

    def give_up() -> None:
        print(f"Error: {explain(error) or repr(error)}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(_PATIENCE_SECONDS, give_up)
    if count() > 1:
        timer.start()
    try:
        yield
    except jax.errors.JaxRuntimeError:  # The coordinator is gone, or knows that a host is.
        if count() == 1:
            raise
        give_up()
    finally:
        timer.cancel()


def _shared(error: BaseException) -> BaseException:
    error.is_shared = True  # type: ignore[attr-defined]
    return error


def _exchange(note: dict[str, Any]) -> list[dict[str, Any]]:
    global _turn
    _turn += 1
    client: Any = distributed.global_state.client
    folder = f"orpo_exp/{_turn}/"
    client.key_value_set(f"{folder}{index():06}", json.dumps(note))
    client.wait_at_barrier("orpo_exp", _FOR_EVER_MS)
    if is_main():  # Whoever passed the barrier has read the turn before.
        client.key_value_delete(f"orpo_exp/{_turn - 1}/")
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]
