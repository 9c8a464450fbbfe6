import json
import os
import subprocess
import sys

from safetensors.numpy import load_file
from tokenizers import Tokenizer


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def metrics(run_dir, split="train"):
    return [line for line in read_jsonl(run_dir / "metrics.jsonl") if line["split"] == split]


def weights(run_dir):
    return load_file(run_dir / "export" / "model.safetensors")


def arguments(run_dir, model, data, *overrides):
    paths = [f"run_dir={run_dir}", f"model.path={model}", f"data.path={data}"]
    return [*paths, "tracker=none", *(word for line in overrides for word in _words(line))]


def _words(line):
    return [line] if line.count("=") == 1 else line.split()


def run(run_dir, model, data, *overrides):
    """A job in this process. One string may hold several overrides."""
    from orpo_exp.compose import compose_config
    from orpo_exp.run.inputs import Job
    from orpo_exp.run.tasks import run_job

    run_job(Job(compose_config(arguments(run_dir, model, data, *overrides))))
    return run_dir


def start(*words, cwd=None, **environment):
    """`python -m orpo_exp`, as a real process. A variable given as None is unset."""
    return subprocess.Popen(
        [sys.executable, "-m", "orpo_exp", *map(str, words)],
        cwd=cwd,
        env={k: v for k, v in (os.environ | environment).items() if v is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def command(*words, status=0, **options):
    process = start(*words, **options)
    output, _ = process.communicate()
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def chatml(*turns):
    """The tiny model's prompt for alternating user and assistant turns, or (role, text) ones."""
    rendered = ""
    for place, turn in enumerate(turns):
        role, text = turn if isinstance(turn, tuple) else (("user", "assistant")[place % 2], turn)
        rendered += f"<|im_start|>{role}\n{text}<|im_end|>\n"
    return rendered + "<|im_start|>assistant\n"


def chat_pair(prompt, chosen, rejected):
    turns = prompt if isinstance(prompt, list) else [prompt]
    return chatml(*turns), f"{chosen}<|im_end|>", f"{rejected}<|im_end|>"


class Inspected:
    def __init__(self, run_dir, model):
        self.run_dir = run_dir
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.examples = read_jsonl(run_dir / "examples.jsonl")
        self.skipped = {s["row"]: s["reason"] for s in read_jsonl(run_dir / "skipped.jsonl")}
        self.summary = summary(run_dir)
        self.rows = [example["row"] for example in self.examples]
        self.ids = [(e["prompt_ids"], e["chosen_ids"], e["rejected_ids"]) for e in self.examples]
        self.texts = [
            tuple(self.tokenizer.decode(part, skip_special_tokens=False) for part in parts)
            for parts in self.ids
        ]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids
