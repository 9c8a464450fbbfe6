"""A few held-out prompts, answered before and after training."""

from textwrap import shorten
from typing import Any

from orpo_exp.batch import Params
from orpo_exp.console import say
from orpo_exp.generate import generate
from orpo_exp.models.decoder import Architecture
from orpo_exp.run.inputs import Inputs

_ANSWER_TOKENS = 24


def sample_answers(
    inputs: Inputs, architecture: Architecture, params: Params
) -> list[dict[str, str]]:
    subset = inputs.held_out if len(inputs.held_out) else inputs.train
    prompts = [example.prompt_ids for example in subset.examples(0, inputs.config.train.samples)]
    if not prompts:
        return []
    end_ids, tokenizer = inputs.corpus.facts["end_ids"], inputs.chat.tokenizer
    answers = generate(architecture, params, prompts, end_ids, _ANSWER_TOKENS)
    return [
        {
            "prompt": inputs.chat.last_question(tokenizer.decode(prompt.tolist())),
            "answer": tokenizer.decode(answer, skip_special_tokens=True)
            + ("" if set(answer[-1:]) & set(end_ids) else " [...]"),
        }
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def print_samples(samples: dict[str, list[dict[str, Any]]]) -> None:
    for before, after in zip(samples.get("before", []), samples.get("after", []), strict=False):
        say(f"\n  {' '.join(before['prompt'].split())[-200:]}")
        say(f"    before: {shorten(before['answer'], 300)}")
        say(f"    after:  {shorten(after['answer'], 300)}")
