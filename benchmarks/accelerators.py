"""Compiles Mistral-7B's recipe for several machines, and prints the plans as one table.

These are compiled estimates. Nothing runs on an accelerator.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TOPOLOGIES = ("v5e:4x4", "v5e:8x8", "v5p:4x4x4", "h100:8")
PLANNED = ("mesh", "remat", "token_fill", "peak_gib")
COSTS = ("executed_over_useful", "open_loops_in_layers", "blocking_gb", "mfu")


def row(topology: str, args: argparse.Namespace, folder: Path) -> list[object]:
    words = ["task=plan", "model=mistral_7b", f"data.path={args.examples}", f"run_dir={folder}"]
    words += [f"plan.topology={topology}", f"plan.hlo={args.yardstick is not None}"]
    done = subprocess.run(
        [sys.executable, "-m", "orpo_exp", *words], capture_output=True, text=True
    )
    if done.returncode:
        return [topology, done.stderr.splitlines()[-1]]
    found = json.loads((folder / "plan.json").read_text())
    found["mesh"] = " ".join(f"{axis} {size}" for axis, size in found["mesh"].items() if size > 1)
    if args.yardstick:
        found |= json.loads(subprocess.check_output([sys.executable, args.yardstick, folder]))
    return [topology, *(found.get(name, "") for name in PLANNED + COSTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", help="the examples.jsonl of task=inspect")
    parser.add_argument("topologies", nargs="*", default=TOPOLOGIES)
    parser.add_argument("--yardstick", help=f"a script that prints a plan folder's {COSTS} as JSON")
    args = parser.parse_intermixed_args()
    print("| topology |", " | ".join(PLANNED + COSTS), "|\n" + "|---" * 9 + "|")
    for topology in args.topologies:
        with tempfile.TemporaryDirectory() as folder:
            cells = row(topology, args, Path(folder))
        print(
            "|",
            " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
