"""`orpo_step` from a script: packed batches against padded ones, on the same pairs."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import orpo_exp

BATCH = 8


def padded(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    features = []
    for pair in pairs:
        prompt, feature = pair["prompt_ids"], {}
        for side in ("chosen", "rejected"):
            answer = pair[f"{side}_ids"]
            feature[f"{side}_input_ids"] = prompt + answer
            feature[f"{side}_attention_mask"] = [1] * len(prompt + answer)
            feature[f"{side}_labels"] = [-100] * len(prompt) + answer
        features.append(feature)
    return orpo_exp.DPODataCollatorWithPadding()(features)


def run(name: str, model: str, step: Callable[..., Any], batches: list[Any]) -> float:
    """Each shape is compiled before its step is timed."""
    state, jitted = orpo_exp.load_state(model), jax.jit(step, donate_argnums=0)
    seconds, losses, compiled = [], [], {}
    for batch in batches:
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch))
        compiled[shapes] = compiled.get(shapes) or jitted.lower(state, batch).compile()
        began = time.perf_counter()
        state, metrics = jax.block_until_ready(compiled[shapes](state, batch))
        seconds.append(time.perf_counter() - began)
        losses.append(f"{metrics['loss']:.6f}")
    rate = BATCH * len(batches) / sum(seconds)
    print(f"{name}: {rate:.3f} pairs a second, losses {' '.join(losses)}", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="the examples.jsonl of task=inspect")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    pairs = [json.loads(line) for line in args.examples.read_text().splitlines()]
    steps = [pairs[BATCH * n : BATCH * (n + 1)] for n in range(args.steps)]
    fast = run(
        "Packed", args.model, orpo_exp.orpo_step, list(map(orpo_exp.PackingCollator(), steps))
    )
    forward = partial(
        orpo_exp.concatenated_forward,
        is_encoder_decoder=False,
        label_pad_token_id=-100,
        padding_value=0,
    )
    step = partial(orpo_exp.orpo_step, concatenated_forward=forward, gradient_accumulation_steps=4)
    slow = run("Padded", args.model, step, list(map(padded, steps)))
    print(f"Ratio: {fast / slow:.2f}")


if __name__ == "__main__":
    main()
