"""Writes a folder that transformers loads, and with LoRA an adapter that PEFT loads."""

import copy
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orpo_exp.hf.folder import CONFIG_FILE, ModelFolder
from orpo_exp.hf.tensors import (
    Factors,
    lora_factors,
    merged_tensors,
    their_shapes,
    trained_tensors,
)
from orpo_exp.hf.writer import write_file, write_model
from orpo_exp.models.lora import Lora, module_name
from orpo_exp.parallel import hosts
from orpo_exp.parallel.programs import Programs
from orpo_exp.storage.paths import copy_files, make_folder, replacing_folder, write_json, write_text
from orpo_exp.types import Params

_GENERATION = "generation_config.json"
_STALE_KEYS = ("_name_or_path", "auto_map", "transformers.js_config", "dtype", "torch_dtype")


def save_base(
    model: ModelFolder, tokenizer: Any, template: str | None, end_ids: Sequence[int], target: Path
) -> None:
    """All of an export but the weights. A run keeps this, so it can export without the hub."""
    config = {key: value for key, value in model.config.items() if key not in _STALE_KEYS}
    if encoder := model.spec.encoder:
        config["decoder_start_token_id"] = encoder.start_id
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
    generation = {key: config[key] for key in token_ids if config.get(key) is not None}
    if (model.path / _GENERATION).is_file():
        generation |= model.read(_GENERATION)
    generation.pop("_from_model_config", None)  # It would make transformers ignore our edit.
    own = generation.get("eos_token_id")
    stops = dict.fromkeys([*(own if isinstance(own, list) else [own]), *end_ids])
    stops.pop(None, None)
    generation["eos_token_id"] = list(stops) if len(stops) > 1 else next(iter(stops))

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    with replacing_folder(target) as draft, tempfile.TemporaryDirectory() as local:
        write_json(draft / CONFIG_FILE, config | {"architectures": [model.family.architecture]})
        write_json(draft / _GENERATION, generation)
        tokenizer.save_pretrained(local)
        copy_files(Path(local), draft)


def export_model(
    params: Params,
    base: ModelFolder,
    target: Path,
    dtype: str,
    texts: dict[str, str],
    programs: Programs,
) -> None:
    """Every host takes part, and process 0 writes. `texts` are more files, by name."""
    tensors = trained_tensors(params, base, programs)
    if not hosts.is_main():
        deque(tensors, maxlen=0)
        return
    with _model_folder(base, target, dtype, texts) as draft:
        write_model(their_shapes(base), tensors, dtype, draft)


def export_lora(
    params: Params,
    lora: Lora,
    start: ModelFolder,
    base: ModelFolder,
    target: Path,
    dtype: str,
    texts: dict[str, str],
    programs: Programs,
) -> None:
    """`start` holds the weights that stayed frozen."""
    factors = lora_factors(params, lora, start, programs)
    if hosts.is_main():
        with _model_folder(base, target, dtype, texts) as draft:
            merged = merged_tensors(factors, lora.scale, start)
            write_model(their_shapes(start), merged, dtype, draft)
            _write_adapter(factors, lora, start, draft / "adapter")


@contextmanager
def _model_folder(
    base: ModelFolder, target: Path, dtype: str, texts: dict[str, str]
) -> Iterator[Path]:
    with replacing_folder(target) as draft:
        yield draft
        copy_files(base.path, draft, but=[CONFIG_FILE])
        for name, text in texts.items():
            write_text(draft / name, text)
        # It comes last, so that a part of an export in a bucket doesn't load. transformers 5 reads
        # `dtype`, and earlier versions `torch_dtype`.
        write_json(draft / CONFIG_FILE, base.config | {"dtype": dtype, "torch_dtype": dtype})


def _write_adapter(factors: Factors, lora: Lora, start: ModelFolder, target: Path) -> None:
    make_folder(target)
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": values
        for module, pair in factors.items()
        for letter, values in zip("AB", pair, strict=True)
    }
    shapes = {name: values.shape for name, values in tensors.items()}
    write_file(shapes, iter(tensors.values()), "float32", target / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if start.spec.encoder else "CAUSAL_LM",
        "base_model_name_or_path": start.location,
        "revision": start.commit,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": lora.targets[0].transposed,
        "target_modules": sorted({module_name(t).partition("{}.")[2] for t in lora.targets}),
    }
    write_json(target / "adapter_config.json", config)
