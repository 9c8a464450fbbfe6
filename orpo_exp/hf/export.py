"""Writes a folder that transformers loads."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orpo_exp.batch import Params
from orpo_exp.hf.folder import ModelFolder
from orpo_exp.hf.weights import save_params
from orpo_exp.paths import write_json

_GENERATION = "generation_config.json"
_STALE_KEYS = ("_name_or_path", "auto_map", "transformers.js_config", "dtype", "torch_dtype")


def save_base(
    model: ModelFolder, tokenizer: Any, template: str | None, end_ids: Sequence[int], target: Path
) -> None:
    """All of an export but the weights. A run keeps this, so it can export without the hub."""
    with _replacing_folder(target) as draft:
        config = {key: value for key, value in model.config.items() if key not in _STALE_KEYS}
        write_json(draft / "config.json", config | {"architectures": [model.family.ARCHITECTURE]})

        token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = {key: config[key] for key in token_ids if config.get(key) is not None}
        if (model.path / _GENERATION).is_file():
            generation |= model.read(_GENERATION)
        generation.pop("_from_model_config", None)  # It would make transformers ignore our edit.
        own = generation.get("eos_token_id")
        stops = dict.fromkeys([*(own if isinstance(own, list) else [own]), *end_ids])
        stops.pop(None, None)
        generation["eos_token_id"] = list(stops) if len(stops) > 1 else next(iter(stops))
        write_json(draft / _GENERATION, generation)

        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(draft)


def export_model(params: Params, base: Path, target: Path, dtype: str, card: str) -> None:
    model = ModelFolder(str(base), base, None)
    with _replacing_folder(target) as draft:
        shutil.copytree(base, draft, dirs_exist_ok=True)
        # transformers 5 reads `dtype`, and earlier versions `torch_dtype`.
        write_json(draft / "config.json", model.config | {"dtype": dtype, "torch_dtype": dtype})
        save_params(params, model, draft, dtype)
        (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")


@contextmanager
def _replacing_folder(target: Path) -> Iterator[Path]:
    """The old folder stays until the new one is whole."""
    draft, old = (target.with_name(f".{target.name}.{state}") for state in ("draft", "old"))
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    yield draft
    if target.exists():
        target.rename(old)
    draft.rename(target)
    shutil.rmtree(old, ignore_errors=True)
