"""Tiny random models, built alike by the tests and by the script that makes the goldens."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

GOLDENS = Path(__file__).with_name("goldens")
VOCAB = 420  # More than the tokenizer has, as in many real models.
PAD, START, END = 0, 1, 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_IDS = {"vocab_size": VOCAB, "bos_token_id": START, "eos_token_id": END}
_LLAMA = _IDS | {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_GPT2 = _IDS | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "llama_biased": _LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama3": _LLAMA | {"rope_theta": 500.0, "rope_scaling": _LLAMA3},
    "linear": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": _LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "yarn": _LLAMA | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 900.0, **_STRETCHED}},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "gpt2": _GPT2,
    "gpt2_scaled": _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40},
}

_WORDS = "the a river boat wind sea calm rough red sail light log saw mail north south well".split()  # noqa: SIM905


def make_pairs(count, seed=0, longest=12):
    """Seeded pairs of uneven length. No token spans a seam, so every trainer splits them alike."""
    random = np.random.RandomState(seed)

    def words():
        return "".join(f" {word}" for word in random.choice(_WORDS, random.randint(1, longest)))

    return [
        {"prompt": f"Log {n}{words()}:", "chosen": f" well{words()}", "rejected": f"{words()} sea."}
        for n in range(count)
    ]


def golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def random_weights(shapes):
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = (noise + is_gain).astype(np.float32)
    return weights


def write_model(folder, name, shapes=None, template=CHATML, adds_start=False):
    """`shapes` are by transformers' own weight names, as the goldens list them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    weights = random_weights(shapes or golden("models")[name]["shapes"])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    tokenizer = golden("tokenizer")
    if adds_start:
        start = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
        text = {"Sequence": {"id": "A", "type_id": 0}}
        token = {"id": "<|im_start|>", "ids": [START], "tokens": ["<|im_start|>"]}
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<|im_start|>": token},
        }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
