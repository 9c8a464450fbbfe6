"""Measures a model on pairs that it didn't train on: metrics, scores and a few answers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from orpo_exp.config.settings import Config
from orpo_exp.data.cache import CorpusFacts
from orpo_exp.data.chat import ChatFormat
from orpo_exp.data.stream import Subset
from orpo_exp.data.turns import turn
from orpo_exp.evaluation.judges import Case, Judge
from orpo_exp.evaluation.judges.find import judge_identity
from orpo_exp.evaluation.labels import Labels
from orpo_exp.evaluation.quality import answer_metrics, describe_answer, final_answer
from orpo_exp.evaluation.scores import evaluate, retain_nll, score_lines
from orpo_exp.inference.generate import generate
from orpo_exp.storage.memo import NO_MEMO, Memo
from orpo_exp.training.layout import Layout
from orpo_exp.types import Scores, Weights

_WORST_PAIRS = 8  # Their text is kept, so that a report needs neither the data nor the tokenizer.
_OPENING_TOKENS = 6  # Of a plain text, for the model to continue.


class Measured(NamedTuple):
    metrics: dict[str, float]
    scores: Scores
    answers: list[dict[str, Any]]


@dataclass
class Examiner:
    """Measures any weights on one subset."""

    config: Config
    subset: Subset
    chat: ChatFormat
    facts: CorpusFacts  # Of the training data.
    labels: Labels | None
    reference: np.ndarray | None  # [the corpus's examples, 2]
    layout: Layout
    retained: Subset | None = None
    judge: Judge | None = None

    def measure(self, weights: Weights, step: int, memo: Memo = NO_MEMO) -> Measured:
        """`memo` is for these weights."""
        config, layout, subset = self.config, self.layout, self.subset
        reference = None if self.reference is None else self.reference[subset.places]
        beta = config.loss.beta
        metrics, scores = evaluate(layout, weights, subset, beta, reference, self.labels, memo)
        if self.retained is not None:
            metrics["retain_nll"] = retain_nll(layout, weights, self.retained, memo)
        if config.train.samples:
            seed = config.train.seed if config.generate.temperature else None
            how = (
                config.train.samples,
                config.generate,
                seed,
                judge_identity(config),
                self.facts.end_ids,
            )
            memo = memo.of("answers", subset.digest, subset.corpus.fingerprint, *how)
            answers = memo.get(lambda: self._answers(weights, step))
            return Measured(metrics | answer_metrics(answers), scores, answers)
        return Measured(metrics, scores, [])

    def lines(self, scores: Scores) -> list[dict[str, Any]]:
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

    def _answers(self, weights: Weights, step: int) -> list[dict[str, Any]]:
        config, subset, places = self.config, self.subset, self._prompts()
        prompts, ends, seed = list(places.values()), self.facts.end_ids, config.train.seed
        model = (self.layout.architecture, self.layout.mesh, weights)
        answers = generate(self.layout.programs, *model, prompts, ends, config.generate, seed)
        lines = []
        for place, prompt, ids in zip(places, prompts, answers, strict=True):
            line = {"step": step, **subset.corpus.origin(place), "prompt": self._question(prompt)}
            line |= describe_answer(self.chat.tokenizer, prompt.tolist(), ids, ends)
            lines.append(line | {"ended": line["stopped"], "prompt_ids": prompt.tolist()})
        return self.judged(lines)

    def judged(self, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self.judge is None:
            return lines
        cases = [Case([turn("user", line["prompt"])], [final_answer(line)]) for line in lines]
        rewards = self.judge.rewards(cases)
        return [line | {"reward": own} for line, (own,) in zip(lines, rewards, strict=True)]

    def _text(self, ids: Any) -> str:
        return self.chat.tokenizer.decode(list(map(int, ids)), skip_special_tokens=True)

    def _question(self, ids: np.ndarray) -> str:
        chat = self.chat
        if not self.facts.used_template:
            return self._text(ids)
        text = chat.tokenizer.decode(ids.tolist())
        return chat.last_question(text.removesuffix(chat.tokenizer.eos_token))
