"""The hook that evaluates: held-out metrics, each pair's scores, and answers to a few prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orpo_exp.config.settings import Config
from orpo_exp.data.cache import CorpusFacts
from orpo_exp.data.chat import ChatFormat
from orpo_exp.data.stream import Subset
from orpo_exp.data.turns import turn
from orpo_exp.evaluation.judges import Case, Judge
from orpo_exp.evaluation.labels import Labels
from orpo_exp.evaluation.quality import answer_metrics, describe_answer
from orpo_exp.evaluation.scores import evaluate, retain_nll, score_lines
from orpo_exp.inference.generate import generate
from orpo_exp.storage.run_folder import SAMPLES_FILE, RunFolder, scores_file
from orpo_exp.training.layout import Layout
from orpo_exp.training.loop import Hook, Loop, recurs
from orpo_exp.training.state import TrainState
from orpo_exp.types import Scores

_WORST_PAIRS = 8  # Their text is kept, so that a report needs neither the data nor the tokenizer.
_SHOWN = ("step", "prompt", "answer", "reward")
_OPENING_TOKENS = 6  # Of a plain text, for the model to continue.


@dataclass
class Evaluation(Hook):
    config: Config
    subset: Subset
    chat: ChatFormat
    facts: CorpusFacts  # Of the training data.
    labels: Labels | None
    reference: np.ndarray | None  # [the corpus's examples, 2]
    layout: Layout
    folder: RunFolder
    log_table: Callable[[str, int, list[dict[str, Any]]], None]
    retained: Subset | None = None
    judge: Judge | None = None

    def on_start(self, loop: Loop) -> None:
        if loop.step not in self.folder.evaluations():
            self.after_step(loop)

    def needs_state(self, step: int) -> bool:
        return recurs(step, self.config.train.eval_every)

    def after_step(self, loop: Loop) -> None:
        if loop.step == 0 or loop.is_due(self.config.train.eval_every):
            metrics = self._evaluate(loop.state)
            loop.report("eval", metrics)
            self.folder.update_summary(eval={"step": loop.step, **metrics})

    def _evaluate(self, state: TrainState) -> dict[str, float]:
        subset, step = self.subset, int(state.step)
        reference = None if self.reference is None else self.reference[subset.places]
        beta = self.config.loss.beta
        metrics, scores = evaluate(self.layout, state.weights, subset, beta, reference, self.labels)
        if self.retained is not None:
            metrics["retain_nll"] = retain_nll(self.layout, state.weights, self.retained)
        if answers := self._answers(state):
            metrics |= answer_metrics(answers)
            earlier = [line for line in self.folder.read_lines(SAMPLES_FILE) if line["step"] < step]
            self.folder.write_lines(SAMPLES_FILE, earlier + answers)
            shown = [{key: line[key] for key in _SHOWN if key in line} for line in answers]
            self.log_table("samples", step, shown)
        lines = self._lines(scores)
        self.folder.write_lines(scores_file(step), lines)
        if worst := [line for line in lines if "prompt" in line]:
            self.log_table("worst_pairs", step, worst)
        return metrics

    def _lines(self, scores: Scores) -> list[dict[str, Any]]:
        subset = self.subset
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
        subset, found = self.subset, dict[bytes, tuple[int, np.ndarray]]()
        for place in subset.places:
            if len(found) == self.config.train.samples:
                break
            prompt, chosen, rejected = subset.corpus.example(place)
            is_text = len(prompt) == 1 and not len(rejected) and not self.layout.has_encoder
            opening = chosen[: min(_OPENING_TOKENS, len(chosen) // 2) if is_text else 0]
            prompt = np.concatenate([prompt, opening])
            found.setdefault(prompt.tobytes(), (place, prompt))
        return dict(found.values())

    def _answers(self, state: TrainState) -> list[dict[str, Any]]:
        config, subset, step = self.config, self.subset, int(state.step)
        places = self._prompts()
        if not (prompts := list(places.values())):
            return []
        ends, seed = self.facts.end_ids, config.train.seed
        model = (state.architecture, state.mesh, state.weights)
        answers = generate(self.layout.programs, *model, prompts, ends, config.generate, seed)
        lines = []
        for place, prompt, ids in zip(places, prompts, answers, strict=True):
            line = {"step": step, **subset.corpus.origin(place), "prompt": self._question(prompt)}
            line |= describe_answer(self.chat.tokenizer, [], ids, ends)
            lines.append(line | {"ended": line["stopped"], "prompt_ids": prompt.tolist()})
        if self.judge is not None:
            cases = [Case([turn("user", line["prompt"])], [line["answer"]]) for line in lines]
            for line, (reward,) in zip(lines, self.judge.rewards(cases), strict=True):
                line["reward"] = reward
        return lines

    def _text(self, ids: Any) -> str:
        return self.chat.tokenizer.decode(list(map(int, ids)), skip_special_tokens=True)

    def _question(self, ids: np.ndarray) -> str:
        chat = self.chat
        if not self.facts.used_template:
            return self._text(ids)
        text = chat.tokenizer.decode(ids.tolist())
        return chat.last_question(text.removesuffix(chat.tokenizer.eos_token))
