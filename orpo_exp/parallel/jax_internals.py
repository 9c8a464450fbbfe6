"""Every use of JAX's private modules. Look here first when a new JAX breaks something.

Each is imported on use, so that a command can refuse bad input without loading JAX.
"""

import sys
from typing import Any


def process_place() -> tuple[int, int]:
    """This process's index, and how many there are. JAX's public calls would start the devices."""
    if "jax" not in sys.modules:  # Then it has joined no other.
        return 0, 1
    return _distributed().process_id, _distributed().num_processes


def coordinator_client() -> Any:
    return _distributed().client


def _distributed() -> Any:
    from jax._src import distributed

    return distributed.global_state


def has_unopened_tpu() -> bool:
    """It reads only sysfs, and asks no server."""
    from jax._src import hardware_utils, xla_bridge

    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return chips > 0 and not xla_bridge.backends_are_initialized()


def drop_unused_kernels() -> None:
    """JAX 0.10 keeps a Pallas call whose results nothing reads, such as the forward kernel in a
    backward pass that has saved them. Later releases drop it, as this then does."""
    import jax
    from jax._src.interpreters import partial_eval
    from jax._src.pallas.pallas_call import pallas_call_p

    if jax.__version_info__ < (0, 11):
        partial_eval.dce_rules.pop(pallas_call_p, None)
