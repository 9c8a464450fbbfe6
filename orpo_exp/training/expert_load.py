"""How evenly a step's tokens spread over the experts.

A token that predicts another counts as often as it would unshared, with a prompt once for each
group. Filler never does.
"""

from typing import Any

import numpy as np

from orpo_exp.models.spec import ModelSpec

LOADS = "experts/loads"  # Among a step's metrics until its microbatches are added up.


def zero_loads(spec: ModelSpec) -> dict[str, Any]:
    return {LOADS: np.zeros(spec.load_shape, np.float32)} if all(spec.load_shape) else {}


def with_load_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replaces the counts, [layers, experts], by means over the layers. An even load is 1."""
    found = dict(metrics)
    if (counts := found.pop(LOADS, None)) is not None:
        loads = counts / counts.mean(axis=1, keepdims=True)
        found["experts/max_load"] = loads.max(axis=1).mean()
        found["experts/min_load"] = loads.min(axis=1).mean()
        found["experts/unused"] = (counts == 0).mean()
    return found
