"""Trains with TRL, in file order, as the outside reference for numbers and speed.

It needs torch, peft and trl, so it runs in an environment of its own: see docs/benchmarks.md.

    python run_trl.py MODEL PAIRS.jsonl METRICS.jsonl '{"max_steps": 4}'
"""

import copy
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import peft
import torch
import transformers
from trl import (
    DPOConfig,
    DPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

SETTINGS = {
    "beta": 0.1,
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 8,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": not torch.cuda.is_available(),
    "train_sampling_strategy": "sequential",
    "remove_unused_columns": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


TRAINERS = {
    "orpo": (ORPOTrainer, ORPOConfig, {}),
    "dpo": (DPOTrainer, DPOConfig, {"loss_type": "sigmoid"}),
    "ipo": (DPOTrainer, DPOConfig, {"loss_type": "ipo"}),
    "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": 0.5}),
    "cpo": (CPOTrainer, CPOConfig, {}),
    "kto": (KTOTrainer, KTOConfig, {}),
    "reward": (RewardTrainer, RewardConfig, {}),
    "sft": (SFTTrainer, SFTConfig, {"assistant_only_loss": True}),
}


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.time())

    on_step_end = on_step_begin


def loader(model: str | Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(model)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def token_logprobs(model: Any, prompt: Any, answer: Any) -> torch.Tensor:
    prompt, answer = torch.tensor(prompt)[None], torch.tensor(answer)[None]
    if model.config.is_encoder_decoder:
        logits = model(prompt, labels=answer).logits
    else:
        logits = model(torch.cat([prompt, answer], 1)).logits[:, prompt.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(-1, answer[..., None]).flatten()


def train(
    model: str, pairs: list[dict[str, Any]], loss: str = "orpo", lora: Any = None, **settings: Any
) -> list[dict[str, float]]:
    """Each step's metrics. `settings` are those of the trainer's config, and `lora` of PEFT's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config = transformers.AutoConfig.from_pretrained(model)
    if config.is_encoder_decoder:
        config.dropout_rate = 0.0  # TRL turns off dropout modules, and T5's attention has none.
        settings = {"max_completion_length": 1024} | settings
    classifier = transformers.AutoModelForSequenceClassification
    network = (classifier if loss == "reward" else loader(model)).from_pretrained(
        model, config=config, dtype=torch.float32
    )
    watch, (kind, configure, own) = Stopwatch(), TRAINERS[loss]
    settings = SETTINGS | own | settings
    if kind in (SFTTrainer, RewardTrainer):
        del settings["beta"]
    # KTO's trainer shuffles its rows once, whatever the sampler.
    in_order = patch.object(datasets.Dataset, "shuffle", lambda rows, **_: rows)
    with tempfile.TemporaryDirectory() as folder, in_order:
        trainer = kind(
            network,
            args=configure(folder, **settings),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=tokenizer,
            callbacks=[watch],
            peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
            **{"ref_model": copy.deepcopy(network)} if kind in (DPOTrainer, KTOTrainer) else {},
        )
        trainer.train()
    return logged_steps(trainer, watch)


def logged_steps(trainer: Any, watch: Stopwatch) -> list[dict[str, float]]:
    steps = [line for line in trainer.state.log_history if "loss" in line]
    spans = zip(steps, watch.marks[::2], watch.marks[1::2], strict=True)
    return [line | {"seconds": end - start, "ended": end} for line, start, end in spans]


if __name__ == "__main__":
    model, source, target, settings = sys.argv[1:]
    with open(source, encoding="utf-8") as lines:
        pairs = [json.loads(line) for line in lines]
    metrics = train(model, pairs, **json.loads(settings))
    Path(target).write_text("".join(json.dumps(line) + "\n" for line in metrics))
