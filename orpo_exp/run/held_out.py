"""An evaluation during training: the metrics, each pair's scores, and answers to a few prompts."""

from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import numpy as np

from orpo_exp.batch import Scores
from orpo_exp.console import say
from orpo_exp.folder import SAMPLES_FILE, RunFolder, first_and_last, scores_file
from orpo_exp.generate import generate
from orpo_exp.layouts import Layout
from orpo_exp.run.evaluate import evaluate, score_lines
from orpo_exp.run.inputs import Inputs
from orpo_exp.run.labels import Labels
from orpo_exp.state import TrainState
from orpo_exp.trackers import Tracker

_WORST_PAIRS = 8  # Their text is kept, so that a report needs neither the data nor the tokenizer.
_OPENING_TOKENS = 6  # Of a plain text, for the model to continue.


@dataclass
class HeldOut:
    inputs: Inputs
    layout: Layout
    folder: RunFolder
    tracker: Tracker
    labels: Labels | None
    reference: np.ndarray | None  # [the corpus's examples, 2]

    def __len__(self) -> int:
        return len(self.inputs.held_out)

    def evaluate(self, state: TrainState) -> dict[str, float]:
        subset, step = self.inputs.held_out, int(state.step)
        reference = None if self.reference is None else self.reference[subset.places]
        beta = self.inputs.config.loss.beta
        metrics, scores = evaluate(self.layout, state.weights, subset, beta, reference, self.labels)
        if answers := self._answers(state):
            earlier = [line for line in self.folder.read_lines(SAMPLES_FILE) if line["step"] < step]
            self.folder.write_lines(SAMPLES_FILE, earlier + answers)
            shown = [{key: line[key] for key in ("step", "prompt", "answer")} for line in answers]
            self.tracker.log_table("samples", step, shown)
        lines = self._lines(scores)
        self.folder.write_lines(scores_file(step), lines)
        if worst := [line for line in lines if "prompt" in line]:
            self.tracker.log_table("worst_pairs", step, worst)
        return metrics

    def _lines(self, scores: Scores) -> list[dict[str, Any]]:
        subset = self.inputs.held_out
        lines = list(score_lines(subset, scores))
        pairs = np.flatnonzero(subset.index["lengths"][:, 2])
        margins = np.subtract(scores.chosen_logps, scores.rejected_logps)[pairs]
        for at in pairs[np.argsort(margins)[:_WORST_PAIRS]]:
            prompt, chosen, rejected = subset.examples(at, at + 1)[0]
            lines[at] |= {"prompt": self._question(prompt)}
            lines[at] |= {"chosen": self._text(chosen), "rejected": self._text(rejected)}
        return lines

    def _prompts(self) -> dict[int, np.ndarray]:
        """The first few that differ, by their places in the corpus."""
        subset, found = self.inputs.held_out, dict[bytes, tuple[int, np.ndarray]]()
        for place in subset.places:
            if len(found) == self.inputs.config.train.samples:
                break
            prompt, chosen, rejected = subset.corpus.example(place)
            is_text = len(prompt) == 1 and not len(rejected) and not self.layout.has_encoder
            opening = chosen[: min(_OPENING_TOKENS, len(chosen) // 2) if is_text else 0]
            prompt = np.concatenate([prompt, opening])
            found.setdefault(prompt.tobytes(), (place, prompt))
        return dict(found.values())

    def _answers(self, state: TrainState) -> list[dict[str, Any]]:
        config, subset, step = self.inputs.config, self.inputs.held_out, int(state.step)
        places = self._prompts()
        if not (prompts := list(places.values())):
            return []
        ends, seed = self.inputs.corpus.facts["end_ids"], config.train.seed
        answers = generate(
            state.architecture, state.mesh, state.weights, prompts, ends, config.generate, seed
        )
        return [
            {"step": step, **subset.corpus.origin(place)}
            | {"prompt": self._question(prompt), "answer": self._text(answer)}
            | {"ended": bool(set(answer[-1:]) & set(ends))}
            | {"prompt_ids": prompt.tolist(), "answer_ids": answer}
            for place, prompt, answer in zip(places, prompts, answers, strict=True)
        ]

    def _text(self, ids: Any) -> str:
        return self.inputs.chat.tokenizer.decode(list(map(int, ids)), skip_special_tokens=True)

    def _question(self, ids: np.ndarray) -> str:
        chat = self.inputs.chat
        if not self.inputs.corpus.facts["used_template"]:
            return self._text(ids)
        text = chat.tokenizer.decode(ids.tolist())
        return chat.last_question(text.removesuffix(chat.tokenizer.eos_token))


def print_samples(folder: RunFolder) -> None:
    samples = folder.read_lines(SAMPLES_FILE)
    for before, after in first_and_last(samples, folder.summary["total_steps"]):
        say(f"\n  {' '.join(before['prompt'].split())[-200:]}")
        for when, line in (("before:", before), ("after: ", after)):
            say(f"    {when} {shorten(line['answer'] + ('' if line['ended'] else ' [...]'), 300)}")
