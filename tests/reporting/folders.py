"""Run folders and sweeps, written by hand."""

import numpy as np

from orpo_exp.composition.compose import compose_config
from orpo_exp.reporting.runs import Run
from orpo_exp.storage.paths import write_json
from orpo_exp.storage.run_folder import RunFolder, scores_file

ATTACK = "</script><img src=x onerror=alert(1)>"
PAIRS = 120
START = -2 + np.random.RandomState(0).normal(0, 0.2, (PAIRS, 2))


def make_run(
    path,
    chosen=0.0,
    rejected=0.0,
    losses=(2.0, 1.9, 1.8),
    settings=(),
    start=START,
    categories=None,
    **summary,
):
    """`chosen` and `rejected` are how far the held-out log-probabilities moved."""
    path.mkdir()
    folder = RunFolder(path)
    facts = {"status": "finished", "total_steps": 8, "held_out": "data", "id": f"id-{path.name}"}
    folder.start_summary(task="train", **facts | summary)
    folder.write_config(compose_config(["data.path=x", *settings]).as_dict())
    after = start + np.stack(np.broadcast_arrays(chosen, rejected), axis=-1)
    for step in range(1, 9):
        folder.log("train", step, {"loss": 3 - step / 10, "rewards/chosen": -0.2})
    for step, loss, logps in zip((0, 4, 8), losses, (start, after, after), strict=True):
        hits = np.diff(logps)[:, 0] < 0
        found = {"loss": loss, "pair_accuracy": float(hits.mean()), "rewards/chosen": -step / 10}
        names = [] if categories is None else np.where(categories, "math", "chat").tolist()
        for name in set(names):
            found[f"categories/{name}/pair_accuracy"] = float(hits[np.equal(names, name)].mean())
        folder.log("eval", step, found)
        lines = [
            {"row": row, "logps/chosen": c, "logps/rejected": r}
            | {"tokens/chosen": 5 + row % 7, "tokens/rejected": 8}
            for row, (c, r) in enumerate(logps.tolist())
        ]
        for line, name in zip(lines, names, strict=False):
            line["category"] = name
        lines[0] |= dict.fromkeys(("prompt", "chosen", "rejected"), ATTACK)
        folder.write_lines(scores_file(step), lines)
    folder.write_lines(
        "samples.jsonl", [{"step": n, "prompt": "Hi", "answer": ATTACK} for n in (0, 8)]
    )
    return Run(folder)


def make_sweep(path, trials, **record):
    """`trials` are each the swept values, and `make_run`'s other arguments."""
    listed = []
    for number, (swept, how) in enumerate(trials):
        make_run(path / f"trial_{number}", settings=list(map("=".join, swept.items())), **how)
        listed.append({"name": f"trial_{number}", "swept": swept, "command": ATTACK})
    write_json(path / "sweep.json", {"format_version": 1, "trials": listed} | record)
    return path
