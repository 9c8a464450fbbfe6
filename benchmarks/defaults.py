"""Does each loss learn with nothing set but its name? Prints a Markdown table.

python benchmarks/defaults.py PAIRS [--runs loss=dpo "loss=dpo optim.lr=5e-6"] [--steps 36]
"""

import argparse
import tempfile

import orpo_exp

LORA = "model.lora.rank=16"
RUNS = ["loss=orpo", "loss=dpo", "loss=simpo", f"loss=orpo {LORA}", f"loss=dpo {LORA}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("--runs", nargs="+", default=RUNS, help="the overrides of each")
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--eval-fraction", type=float, default=0.2)
    given = parser.parse_args()

    common = [f"train.steps={given.steps}", f"data.eval_fraction={given.eval_fraction}"]
    table = ["| Run | Rate | Accuracy | Margin | Answers that stop | That loop |", "|---" * 6 + "|"]
    for words in given.runs:
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*words.split(), *common, "tracker=none"]
            result = orpo_exp.train(given.pairs, run_dir=folder, overrides=overrides)
            evaluations = result.metrics.query("split == 'eval'")
        before, after = evaluations.iloc[0], evaluations.iloc[-1]
        shapes = {"pair_accuracy": ".1%", "log_odds_chosen": ".3f"}
        shapes |= {"answers/stopped": ".0%", "answers/looping": ".0%"}
        cells = [
            f"{before[name]:{shape}} to {after[name]:{shape}}" for name, shape in shapes.items()
        ]
        rate = result.summary["identity"]["optim.lr"]
        table.append(f"| `{words}` | {rate:g} | {' | '.join(cells)} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
