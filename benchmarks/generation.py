"""`task=generate` against transformers' batched `generate`, on the same prompts, by turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import HERE, HUGE_PAGES, trl_environment

from orpo_exp.storage.paths import read_jsonl, write_jsonl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="JSONL with a prompt string in each row")
    parser.add_argument("--trl-python", help="a Python that has torch; by default one is installed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="*", default=[2, 4, 8], help="in prompts")
    args = parser.parse_args()
    python = args.trl_python or trl_environment()
    with tempfile.TemporaryDirectory() as scratch:
        file, rows = Path(scratch, "prompts.jsonl"), read_jsonl(Path(args.file))[: args.prompts]
        write_jsonl(file, ({"prompt": row["prompt"]} for row in rows))
        ours = [sys.executable, "-m", "orpo_exp", "task=generate", f"model.path={args.model}"]
        ours += [f"data.path={file}", f"generate.samples={args.samples}", f"run_dir={scratch}/run"]
        ours += [f"generate.max_tokens={args.max_tokens}", "train.compile_cache=false"]
        began = time.perf_counter()
        subprocess.run(ours, check=True)
        seconds, lines = time.perf_counter() - began, read_jsonl(Path(scratch, "run/answers.jsonl"))
        rate = sum(len(line["answer_ids"]) for line in lines) / seconds
        print(f"orpo-exp, the whole command: {rate:.1f} tokens a second, in {seconds:.0f} s")
        for batch in args.batches:
            theirs = [python, HERE / "run_generate.py", args.model, file]
            theirs += map(str, (args.samples, args.max_tokens, batch))
            found = json.loads(subprocess.check_output(theirs, env=os.environ | HUGE_PAGES))
            other = found["tokens"] / found["seconds"]
            print(f"transformers, {batch} prompts a batch: {other:.1f}; ratio {rate / other:.2f}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
