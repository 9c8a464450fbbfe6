"""Writes a folder that transformers loads, and with LoRA an adapter that PEFT loads."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from orpo_exp.hf.adapter import Adapter, write_adapter
from orpo_exp.hf.folder import CONFIG_FILE, ModelFolder
from orpo_exp.hf.tensors import merged_tensors, their_shapes, trained_adapter, trained_tensors
from orpo_exp.hf.writer import write_model
from orpo_exp.models.lora import Lora
from orpo_exp.parallel import hosts
from orpo_exp.parallel.programs import Programs
from orpo_exp.storage.paths import copy_files, make_folder, replacing_folder, write_json, write_text
from orpo_exp.types import Params

_GENERATION = "generation_config.json"


def save_base(
    model: ModelFolder, copy_tokenizer: Callable[[Path], None], end_ids: Sequence[int], target: Path
) -> None:
    """All of an export but the weights. A run keeps this, so it can export without the hub."""
    config = dict(model.config)
    if "--" not in str(config.get("auto_map", "--")):  # It names code files, which we don't copy.
        del config["auto_map"]
    if encoder := model.spec.encoder:
        config["decoder_start_token_id"] = encoder.start_id
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
    generation = {key: config[key] for key in token_ids if config.get(key) is not None}
    if ((holder := model.with_file(_GENERATION)).path / _GENERATION).is_file():
        generation |= holder.read(_GENERATION)
    generation.pop("_from_model_config", None)  # It would make transformers ignore our edit.
    own = generation.get("eos_token_id")
    stops = dict.fromkeys([*(own if isinstance(own, list) else [own]), *end_ids])
    stops.pop(None, None)
    generation["eos_token_id"] = list(stops) if len(stops) > 1 else next(iter(stops))

    with replacing_folder(target) as draft, tempfile.TemporaryDirectory() as local:
        write_json(draft / CONFIG_FILE, config | {"architectures": [model.family.architecture]})
        write_json(draft / _GENERATION, generation)
        copy_tokenizer(Path(local))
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
    adapter = trained_adapter(params, lora, start, programs)
    if hosts.is_main():
        with _model_folder(base, target, dtype, texts) as draft:
            write_model(their_shapes(start), merged_tensors(adapter, start), dtype, draft)
            make_folder(draft / "adapter")
            _write_adapter(adapter, lora, start, draft / "adapter")
            copy_files(base.path, draft / "adapter", but=[CONFIG_FILE])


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


def _write_adapter(adapter: Adapter, lora: Lora, start: ModelFolder, target: Path) -> None:
    """It applies to whole weights, so it includes what was merged of an adapter before it."""
    if start.adapter is not None:
        merged = {m: x for m, x in start.adapter.factors.items() if m not in start.continued}
        adapter = replace(start.adapter, factors=merged).then(adapter)
    origin = start.base or start
    config = {
        "task_type": "SEQ_2_SEQ_LM" if start.spec.encoder else "CAUSAL_LM",
        "base_model_name_or_path": origin.location,
        "revision": origin.commit,
        "fan_in_fan_out": lora.targets[0].transposed,
    }
    write_adapter(adapter, config, target)
