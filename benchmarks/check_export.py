"""Checks a model folder in transformers against the scores that we gave it, and its LoRA adapter
in PEFT if it has one.

It needs torch. INSPECT and EVAL are the run_dirs of `task=inspect` and `task=eval` on that model,
with the same data settings.

    python check_export.py MODEL INSPECT EVAL
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from run_trl import loader, token_logprobs

TOLERANCE = 1e-3
PLAIN = {"dtype": torch.float32, "attn_implementation": "eager"}  # Only eager applies Gemma's cap.


def largest_difference(network: Any, inspected: str, evaluated: str) -> float:
    examples = Path(inspected, "examples.jsonl").read_text().splitlines()
    scores = Path(evaluated, "scores.jsonl").read_text().splitlines()
    worst = 0.0
    for example, score in zip(map(json.loads, examples), map(json.loads, scores), strict=True):
        for side in ("chosen", "rejected"):
            theirs = token_logprobs(
                network.eval().requires_grad_(False), example["prompt_ids"], example[f"{side}_ids"]
            )
            worst = max(worst, abs(theirs.mean().item() - score[f"logps/{side}"]))
    return worst


def main(model: str, inspected: str, evaluated: str) -> None:
    network, loading = loader(model).from_pretrained(model, output_loading_info=True, **PLAIN)
    faults = {kind: names for kind, names in loading.items() if names}
    gaps = {"export": largest_difference(network, inspected, evaluated)}
    if (adapter := Path(model, "adapter")).is_dir():
        start = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
        adapted = peft.PeftModel.from_pretrained(
            loader(start).from_pretrained(start, **PLAIN), adapter
        )
        gaps["adapter"] = largest_difference(adapted, inspected, evaluated)
    listed = ", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items())
    print(f"Weights: {faults or 'none missing or unexpected'}. Largest difference: {listed}")
    sys.exit(bool(faults) or max(gaps.values()) > TOLERANCE)


if __name__ == "__main__":
    main(*sys.argv[1:])
