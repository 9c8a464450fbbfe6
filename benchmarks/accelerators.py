"""Plans Mistral-7B's recipe for several machines, and prints the plans as one table.

These are estimates. Nothing runs on an accelerator.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TOPOLOGIES = ("v5e:4x4", "v5e:8x8", "h100:8")
COLUMNS = ("mesh", "remat", "token_fill", "peak_gib", "memory", "weights", "activations")


def row(topology: str, examples: str, folder: Path) -> list[object]:
    words = ["task=plan", "model=mistral_7b", f"data.path={examples}", f"run_dir={folder}"]
    command = [sys.executable, "-m", "orpo_exp", *words, f"plan.topology={topology}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return [topology, done.stderr.splitlines()[-1]]
    found = json.loads((folder / "plan.json").read_text())
    found["mesh"] = " ".join(f"{axis}={size}" for axis, size in found["mesh"].items() if size > 1)
    found |= found["exchanged_gb"]
    return [topology, *(found[name] for name in COLUMNS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", help="the examples.jsonl of task=inspect")
    parser.add_argument("topologies", nargs="*", default=TOPOLOGIES)
    args = parser.parse_args()
    print("| topology |", " | ".join(COLUMNS), "|\n" + "|---" * 8 + "|")
    for topology in args.topologies:
        with tempfile.TemporaryDirectory() as folder:
            cells = row(topology, args.examples, Path(folder))
        shown = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("|", " | ".join(shown), "|", flush=True)


if __name__ == "__main__":
    main()
