"""Time and peak memory of `task=inspect` on many pairs, with an empty cache and then a full one."""

import argparse
import json
import os
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from measure import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="JSONL of real pairs, repeated with numbered prompts")
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 200_000])
    args = parser.parse_args()
    with open(args.pairs, encoding="utf-8") as lines:
        pairs = [json.loads(line) for line in lines]

    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ORPO_EXP_CACHE"] = f"{scratch}/cache"
            file = Path(scratch, "pairs.jsonl")
            with file.open("w", encoding="utf-8") as stream:
                for number, pair in zip(range(size), cycle(pairs)):
                    stream.write(
                        json.dumps(pair | {"prompt": f"{pair['prompt']} ({number})"}) + "\n"
                    )
            command = [sys.executable, "-m", "orpo_exp", "task=inspect", f"data.path={file}"]
            for cache in ("empty", "full"):
                seconds, peak = measure([*command, f"run_dir={scratch}/run"], Path(scratch, "log"))
                facts = f"{size:,} pairs ({file.stat().st_size / 2**20:.0f} MiB), {cache} cache"
                print(f"{facts}: {seconds:.0f} s, {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
