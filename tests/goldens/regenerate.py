"""Writes the goldens from transformers and TRL. It needs both, and torch, which tests never do.

python -m tests.goldens.regenerate      # from the repository's root
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
import trl

from benchmarks import run_trl
from tests import tiny

TRL_RUNS = {
    "llama": {"learning_rate": 1e-3},
    "mistral": {"learning_rate": 1e-3, "beta": 0.5, "lr_scheduler_type": "cosine"},
    "gpt2": {"learning_rate": 2e-3, "weight_decay": 5.0, "warmup_steps": 2, "max_grad_norm": 0.0},
}


def save(name, value):
    (tiny.GOLDENS / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


def make_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>", "<|end_of_turn|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    texts = [text for pair in tiny.make_pairs(50) for text in pair.values()]
    tokenizer.train_from_iterator([*texts, *["user\nassistant\nsystem\n\n"] * 20], trainer)
    return json.loads(tokenizer.to_str())


def describe_model(name, folder):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(tiny.CONFIGS[name])))
    blank = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {key: list(value.shape) for key, value in blank.named_parameters()}
    tiny.write_model(folder, name, shapes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = np.random.RandomState(1).randint(0, tiny.VOCAB, 150).tolist()
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    picked = [round(logprobs[at, token].item(), 6) for at, token in enumerate(ids[1:])]
    return {"shapes": shapes, "ids": ids, "logprobs": picked}


def learning_rates(kind, warmup, steps=10):
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    name = "constant_with_warmup" if kind == "constant" else kind
    schedule = transformers.get_scheduler(name, optimiser, warmup, steps)
    return [schedule.lr_lambdas[0](step) for step in range(steps)]


def main():
    save("tokenizer", make_tokenizer())
    kinds = ("constant", "linear", "cosine", "inverse_sqrt")
    save("schedules", {k: {warmup: learning_rates(k, warmup) for warmup in (0, 3)} for k in kinds})
    with tempfile.TemporaryDirectory() as scratch:
        save("models", {name: describe_model(name, Path(scratch, name)) for name in tiny.CONFIGS})
        runs = {"versions": {"trl": trl.__version__, "transformers": transformers.__version__}}
        for name, settings in TRL_RUNS.items():
            if settings.get("warmup_steps"):
                settings = settings | {"lr_scheduler_type": "constant_with_warmup"}
            # TRL always puts a start token first, so it gets a tokenizer whose rule that is.
            model = tiny.write_model(Path(scratch, name), name, adds_start=True)
            steps = run_trl.train(str(model), tiny.make_pairs(28), max_steps=5, **settings)
            runs[name] = [{k: v for k, v in step.items() if k != "seconds"} for step in steps]
        save("trl", runs)


if __name__ == "__main__":
    main()
