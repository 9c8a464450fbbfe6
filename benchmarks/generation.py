"""`task=generate` against transformers, llama.cpp and an earlier release, on the same prompts."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import HUGE_PAGES, measure, trl_environment

from orpo_exp.storage.paths import read_jsonl, write_jsonl

HERE = Path(__file__).absolute().parent


def ours(args: argparse.Namespace, folder: Path, name: str, source: Path) -> float:
    """Tokens a second over the whole command, with its start, loading and any compiling."""
    command = [sys.executable, "-P", "-m", "orpo_exp", "task=generate", f"model.path={args.model}"]
    command += [f"data.path={folder / 'prompts.jsonl'}", f"run_dir={folder / name}"]
    command += [f"generate.samples={args.samples}", f"generate.max_tokens={args.max_tokens}"]
    cache = str(folder / f"cache of {source.name}")
    seconds = measure(command, folder / "log", PYTHONPATH=str(source), ORPO_EXP_CACHE=cache).seconds
    tokens = sum(len(line["answer_ids"]) for line in read_jsonl(folder / name / "answers.jsonl"))
    print(f"{name}: {tokens / seconds:.1f} tokens a second, in {seconds:.0f} s")
    return tokens / seconds


def peer(name: str, our_rate: float, *command: object) -> None:
    """A peer is timed over its generation alone."""
    said = subprocess.check_output(list(map(str, command)), env=os.environ | HUGE_PAGES)
    found = json.loads(said)
    rate = found["tokens"] / found["seconds"]
    print(f"{name}: {rate:.1f} tokens a second; ratio {our_rate / rate:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="JSONL with a prompt string in each row")
    parser.add_argument("--trl-python", help="a Python that has torch; by default one is installed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="*", default=[2, 4, 8], help="in prompts")
    parser.add_argument("--earlier", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--gguf", help="the model for llama-cpp-python, which --trl-python has")
    args = parser.parse_args()
    python = args.trl_python or trl_environment()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), read_jsonl(Path(args.file))[: args.prompts]
        write_jsonl(file := folder / "prompts.jsonl", ({"prompt": row["prompt"]} for row in rows))
        first = ours(args, folder, "First run", HERE.parent)
        rate = ours(args, folder, "With its programs cached", HERE.parent)
        if args.earlier:
            earlier = ours(args, folder, "Earlier release, first run", args.earlier.absolute())
            print(f"Ratio of first runs: {first / earlier:.2f}")
        job = (args.model, file, args.samples, args.max_tokens)
        for batch in args.batches:
            peer(
                f"transformers, {batch} a batch",
                rate,
                python,
                HERE / "run_generate.py",
                *job,
                batch,
            )
        if args.gguf:
            peer("llama.cpp", rate, python, HERE / "run_llama.py", *job, args.gguf)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
