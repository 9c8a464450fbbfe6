"""Trains with TRL's `GRPOTrainer`, as the outside reference for numbers and speed. It needs torch.

python -m benchmarks.run_grpo MODEL PROMPTS.jsonl METRICS.jsonl '{"max_steps": 4}'
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from benchmarks.instructions import judge
from benchmarks.run_trl import SETTINGS, Stopwatch, logged_steps


def train(model: str, rows: list[dict], reward: Any, rollout: Any = None, **settings: Any) -> list:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    own, watch = {"beta": 0.0, "shuffle_dataset": False}, Stopwatch()

    def load(*_: Any, **__: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    # TRL's own loader, which it uses for the reference too, needs `architectures` in the config.
    loading = patch("trl.trainer.grpo_trainer.create_model_from_path", load)
    with tempfile.TemporaryDirectory() as folder, loading:
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            args=GRPOConfig(folder, **SETTINGS | own | settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[watch],
            rollout_func=rollout,
        )
        trainer.train()
    return logged_steps(trainer, watch)


def train_on_fixed_answers(model: str, rows: list[dict], **settings: Any) -> list:
    """Each row has a `prompt`, four `answers` and their `scores`. A step takes eight rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    by_prompt = {row["prompt"]: row for row in rows}

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        answers = [by_prompt[prompt]["answers"][n % 4] for n, prompt in enumerate(prompts)]
        ids = tokenizer(answers, add_special_tokens=False)["input_ids"]
        ended = [[*own, tokenizer.eos_token_id] for own in ids]
        asked = tokenizer(prompts)["input_ids"]
        return {"prompt_ids": asked, "completion_ids": ended, "logprobs": None}

    def reward(prompts: list[str], **_: Any) -> list[float]:
        return [by_prompt[prompt]["scores"][n % 4] for n, prompt in enumerate(prompts)]

    sizes = {"num_generations": 4, "per_device_train_batch_size": 32}
    return train(model, [{"prompt": p} for p in by_prompt], reward, rollout, **sizes | settings)


def obeys(prompts: list, completions: list, gold: list, **_: Any) -> list[float]:
    turns = zip(prompts, completions, gold, strict=True)
    return [judge(asked[-1]["content"], said[0]["content"], own) for asked, said, own in turns]


if __name__ == "__main__":
    name, source, target, given = sys.argv[1:]
    with open(source, encoding="utf-8") as lines:
        read = [json.loads(line) for line in lines]
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read]
    steps = train(name, chats, obeys, **json.loads(given))
    Path(target).write_text("".join(json.dumps(line) + "\n" for line in steps))
