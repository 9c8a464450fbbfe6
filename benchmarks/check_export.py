"""Checks a model folder in transformers against the scores that we gave it.

It needs torch. INSPECT and EVAL are the run_dirs of `task=inspect` and `task=eval` on that model,
with the same data settings.

    python check_export.py MODEL INSPECT EVAL
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


def main(model: str, inspected: str, evaluated: str) -> None:
    network, loading = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    faults = {kind: names for kind, names in loading.items() if names}
    examples = Path(inspected, "examples.jsonl").read_text().splitlines()
    scores = Path(evaluated, "scores.jsonl").read_text().splitlines()
    worst = 0.0
    for example, score in zip(map(json.loads, examples), map(json.loads, scores), strict=True):
        for side in ("chosen", "rejected"):
            prompt, answer = example["prompt_ids"], example[f"{side}_ids"]
            with torch.no_grad():
                logits = network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            theirs = -torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).item()
            worst = max(worst, abs(theirs - score[f"logps/{side}"]))
    print(f"Weights: {faults or 'none missing or unexpected'}. Largest difference: {worst:.1e}")
    sys.exit(bool(faults) or worst > TOLERANCE)


if __name__ == "__main__":
    main(*sys.argv[1:])
