"""From prompts alone to a model that follows their instructions, under three losses.

    python -m benchmarks.iterate_study outputs/iterate_study      # from the repository's root

It resumes if it is stopped. More arguments are overrides.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks import instructions
from orpo_exp.storage.paths import read_json, read_jsonl, write_jsonl, write_text

SETTINGS = (
    "task=iterate model=smollm2_135m judge.name=benchmarks.instructions.judge iterate.rounds=3 "
    "generate.max_tokens=40 generate.temperature=0.8 loss.nll_scope=response optim.lr=5e-5 "
    "train.checkpoint_every=0 tracker=none"
)
LOSSES = {"ORPO": "loss=orpo loss.beta=1.0", "SFT": "loss=sft", "DPO": "loss=dpo optim.lr=1e-5"}


def row(name: str, figures: dict, side: str, lines: list[dict]) -> str:
    own = figures["answers" if side == "answer" else "baseline_answers"]
    obeys = sum(line[f"{side}_reward"] == 1 for line in lines) / len(lines)
    rates = "{win_rate:.1%} ({win_rate_low:.1%} to {win_rate_high:.1%}) | "
    rates = (rates + "{length_controlled_win_rate:.1%}").format(**figures)
    cells = [name, rates if side == "answer" else " | ", f"{obeys:.1%}"]
    cells += [f"{own['answers/tokens']:.1f}", f"{own['answers/looping']:.1%}"]
    return f"| {' | '.join(cells)} | {own['retain_nll']:.3f} |"


def main(target: str, *overrides: str) -> None:
    (folder := Path(target)).mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / "train.jsonl", instructions.prompts(instructions.TRAINING_TOPICS, 96))
    write_jsonl(folder / "test.jsonl", instructions.prompts(instructions.HELD_OUT_TOPICS, 200))
    write_text(folder / "retain.txt", "\n".join(instructions.RETAINED) + "\n")
    files = {"path": "train.jsonl", "eval_path": "test.jsonl", "retain_path": "retain.txt"}
    table = ["| | Win rate | At equal length | Obeys | Tokens | Loops | `retain_nll` |"]
    table += ["|---" * 7 + "|"]
    for name, own in LOSSES.items():
        run_dir = folder / name.lower()
        words = [*SETTINGS.split(), *own.split(), f"run_dir={run_dir}", *overrides]
        words += [f"data.{key}={folder / file}" for key, file in files.items()]
        subprocess.run([sys.executable, "-m", "orpo_exp", *words], check=True)
        for number, figures in enumerate(read_json(run_dir / "summary.json")["rounds"], 1):
            lines = read_jsonl(run_dir / f"round_{number}" / "comparison.jsonl")
            table += [row("Start", figures, "baseline", lines)] * (len(table) == 2)
            table.append(row(f"{name}, round {number}", figures, "answer", lines))
    print("\n".join(table))


if __name__ == "__main__":
    main(*sys.argv[1:])
