"""The arithmetic that a step can't do without, and its share of what the devices could do."""

import math

import numpy as np

from orpo_exp.training.layout import Layout

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first match counts.
_PEAK_TFLOPS = {
    "TPU v3": 61.5,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "A100": 312,
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
}


def useful_flops(layout: Layout, lengths: np.ndarray) -> float:
    """Of the weights' products, with each prompt once, and nothing recomputed. Attention's own
    products are left out. `lengths` is [examples, 3]."""
    architecture, spec = layout.architecture, layout.architecture.spec
    prompts, chosen, rejected = lengths.sum(axis=0, dtype=np.int64).tolist()
    answers = chosen + rejected * layout.loss.needs_pairs
    trunks = 0 if layout.has_encoder else prompts - len(lengths)
    products = spec.vocab_size * spec.width * (answers + trunks * layout.loss.scores_prompt)
    for name, parameter in architecture.parameters().items():
        if len(parameter.shape) == 3:
            tokens = prompts if name.startswith(("encoder_", "memory_")) else trunks + answers
            products += math.prod(parameter.shape) * tokens
    return float(products * (4 if architecture.lora else 6))  # Frozen weights have no gradient.


def accelerator_rates(layout: Layout, lengths: np.ndarray, seconds: float) -> dict[str, float]:
    device = layout.mesh.devices.flat[0]
    if device.platform == "cpu":
        return {}
    rates = {"tokens_per_second": int((lengths @ [1, 1, layout.loss.needs_pairs]).sum()) / seconds}
    if peak := next((n for kind, n in _PEAK_TFLOPS.items() if kind in device.device_kind), None):
        rates["mfu"] = useful_flops(layout, lengths) / seconds / (peak * 1e12 * layout.mesh.size)
    return rates
