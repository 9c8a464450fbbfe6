"""Pairs a second and peak memory, ours against TRL's, one after the other on the same pairs."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import measure

BATCH = 8
OURS = (
    "data.chat_template=none data.shuffle=false data.eval_fraction=0 model.dtype=float32 "
    f"loss.beta=0.1 optim.lr=1e-5 optim.schedule=constant train.batch_size={BATCH}"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="JSONL of prompt, chosen and rejected strings")
    parser.add_argument("--trl-python", required=True, help="a Python that has torch and trl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="the first is left out of the rate")
    parser.add_argument("overrides", nargs="*", help="more of our overrides")
    args = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory() as scratch:
        metrics, log = Path(scratch, "run", "metrics.jsonl"), Path(scratch, "log")
        ours = [sys.executable, "-m", "orpo_exp", *OURS.split(), f"run_dir={metrics.parent}"]
        ours += [f"model.path={args.model}", f"data.path={args.pairs}", f"train.steps={args.steps}"]
        # One pair at a time is TRL's fastest setting on a CPU, because it pads least.
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
        trl = [args.trl_python, str(Path(__file__).with_name("run_trl.py")), args.model, args.pairs]
        trl += [str(metrics), json.dumps(settings | {"max_steps": args.steps})]
        rates = []
        for name, command in (("orpo-exp", ours + args.overrides), ("TRL", trl)):
            peak = measure(command, log).peak_gib
            seconds = [json.loads(line)["seconds"] for line in metrics.read_text().splitlines()]
            rates.append(BATCH * len(seconds[1:]) / sum(seconds[1:]))
            steps = " ".join(f"{value:.1f}" for value in seconds)
            print(f"{name:9} {rates[-1]:.3f} pairs/s, {peak:.2f} GiB; steps: {steps}", flush=True)
    print(f"{rates[0] / rates[1]:.2f} times TRL's rate")


if __name__ == "__main__":
    main()
