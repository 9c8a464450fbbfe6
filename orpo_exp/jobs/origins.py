"""What an export's run tells of it: the model that it started from, and the prompts that it met."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from orpo_exp.config.inheritance import inherit
from orpo_exp.config.settings import Config
from orpo_exp.data.prompts import read_prompts
from orpo_exp.data.sources import find_sources
from orpo_exp.errors import OrpoError
from orpo_exp.hf.folder import LINEAGE_FILE, ModelFolder, find_model_as
from orpo_exp.storage.paths import read_json
from orpo_exp.storage.run_folder import PROMPTS_FILE, RunFolder, open_trial


def starting_model(model: ModelFolder, key: str) -> ModelFolder | None:
    """None if it is no export and no adapter. `key` is the one that names another model."""
    if model.export_path is None:
        return model.base
    lineage = read_json(model.export_path / LINEAGE_FILE)
    start: dict[str, Any] = lineage.get("start") or lineage["stages"][-1]["start"]
    found = find_model_as(key, start["path"], start.get("commit"))
    for candidate in filter(None, (found, found.base)):
        if candidate.fingerprint == start["fingerprint"]:
            return candidate
    raise OrpoError(
        f"{found.name} has changed since the run of {model.name} started from it. Set {key} to a "
        "copy of the weights that it had, or to that name to take it as it is now."
    )


def trained_prompts(model: ModelFolder, config: Config) -> set[int] | None:
    """The hashes of the prompts of all its runs. None if it has runs, but no record of them."""
    if (export := model.export_path) is None:
        return set()
    if (export / PROMPTS_FILE).is_file():
        return {int(text, 16) for text in read_json(export / PROMPTS_FILE)}
    run = export.parent
    folders = [open_trial(path) for path in (run, *sorted(run.glob("round_*")))]
    with suppress(OrpoError):
        if trained := [folder for folder in folders if folder.summary.is_training_run]:
            return {own for folder in trained for own in _read_again(folder, model, config)}
    return None


def _read_again(folder: RunFolder, model: ModelFolder, config: Config) -> list[int]:
    data = inherit(replace(config, typed=frozenset()), folder.stored_settings()).data
    sources = find_sources(folder.stored_settings()["data.path"], data)
    hashes = [p.hash for p in read_prompts(sources, data, model.load_tokenizer().decode).kept]
    held_out = 0 if data.eval_path or data.eval_split else data.eval_fraction
    return [own for own in hashes if held_out <= own / 2.0**64 <= 1 - data.test_fraction]
