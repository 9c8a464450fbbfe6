"""What a report knows of a run: its folder's files, read once."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orpo_exp.config.settings import flatten
from orpo_exp.storage.run_folder import (
    SAMPLES_FILE,
    SWEEP_FILE,
    RunFolder,
    first_and_last,
    open_trial,
    read_versioned,
    scores_file,
)
from orpo_exp.storage.summary import Status, Summary

PairKey = tuple[str, str, int]  # The data's fingerprint, the file and the row.
Pairs = dict[PairKey, dict[str, Any]]


@dataclass(eq=False)
class Run:
    folder: RunFolder
    swept: dict[str, str] = field(default_factory=dict)
    command: str | None = None

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items()) or self.name

    @property
    def summary(self) -> Summary:
        return self.folder.summary

    @property
    def status(self) -> Status:
        return self.summary.status

    @cached_property
    def config(self) -> dict[str, Any]:
        """By dotted keys."""
        has_config = (self.folder.path / "config.yaml").exists()
        return flatten(self.folder.read_config()) if has_config else {}

    @cached_property
    def step(self) -> int | None:
        """The evaluation that stands for the run: of the exported weights, or else the last."""
        evaluations, exported = self.folder.evaluations(), self.summary.export
        if exported and exported.step in evaluations:
            return exported.step
        return max(evaluations, default=None)

    @property
    def scores_file(self) -> str:
        return "scores.jsonl" if self.summary.task == "eval" else scores_file(self.step or 0)

    @cached_property
    def held_out(self) -> dict[str, Any]:
        return self.folder.evaluations().get(self.step or 0) or self.summary.eval

    @cached_property
    def before(self) -> Pairs:
        return self.pairs(scores_file(0))

    @cached_property
    def after(self) -> Pairs:
        return self.pairs(self.scores_file)

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        """Each prompt, with its answer before and after."""
        lines = first_and_last(self.folder.read_lines(SAMPLES_FILE), self.step)
        return [after | {"before": before["answer"]} for before, after in lines]

    def curve(self, split: str, name: str) -> np.ndarray:
        """[points, 2]: steps and values."""
        lines = [line for line in self.folder.metrics if line["split"] == split]
        points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
        return np.array(points, float).reshape(-1, 2)

    def pairs(self, name: str) -> Pairs:
        return {
            (self.summary.held_out, line.get("file", ""), line["row"]): line
            for line in self.folder.read_lines(name)
            if line["logps/chosen"] is not None and line["logps/rejected"] is not None
        }


def sweep_runs(path: Path) -> list[Run]:
    trials = read_versioned(path / SWEEP_FILE)["trials"]
    return [Run(open_trial(path / t["name"]), t["swept"], t.get("command")) for t in trials]


def logps(pairs: Pairs, keys: list[PairKey] | None = None) -> np.ndarray:
    """[pairs, 2]: the chosen and the rejected answer's mean log-probability."""
    lines = pairs.values() if keys is None else [pairs[key] for key in keys]
    return np.array([(n["logps/chosen"], n["logps/rejected"]) for n in lines]).reshape(-1, 2)
