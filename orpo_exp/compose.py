"""Hydra's side of the config: overrides in, a validated `Config` out, and readable refusals."""

import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orpo_exp.config import Config, parse_config
from orpo_exp.data.settings import DEMO
from orpo_exp.errors import OrpoError, did_you_mean, first_line
from orpo_exp.paths import cache_folder, conf_folder
from orpo_exp.validate import unknown_key

# Their values are text as typed. Hydra would refuse "my data (1).csv", and read 007 as 7.
_TEXT_KEY = re.compile(
    r"\+{0,2}(run_dir|model\.(path|revision)|tracker\.(project|entity|name|group)"
    r"|data\.(path|eval_path|chat_template|config|revision|split|eval_split|columns\.\w+))"
)


def _demo_or(for_demo: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    return for_demo if _root_.data.path == DEMO else otherwise


def _required(*, _node_: Any) -> None:
    """A preset's `???` would give way to the default that it is merged into."""
    raise ValueError(f"<{_node_._get_full_key(None)} is required>")


def _new_name() -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


OmegaConf.register_new_resolver("demo_or", _demo_or, replace=True)
OmegaConf.register_new_resolver("required", _required, replace=True)
OmegaConf.register_new_resolver("cache_folder", lambda: str(cache_folder()), replace=True)
OmegaConf.register_new_resolver("new_name", _new_name, replace=True, use_cache=True)


def quote(text: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quote."""
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), text)
    return f"'{escaped}'"


def spell(value: Any) -> str:
    """A value as an override would have it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, str | os.PathLike):
        return quote(os.fspath(value))
    return "null" if value is None else str(value)


def protect(override: str, sweeping: bool = False) -> str:
    """Quote a path or a name. In a sweep, commas still separate its values."""
    key, is_set, value = override.partition("=")
    is_meant = value in ("", "null") or value.startswith(("'", '"')) or "${" in value
    if not is_set or not _TEXT_KEY.fullmatch(key) or is_meant:
        return override
    values = value.split(",") if sweeping else [value]
    return f"{key}={','.join('null' if item == 'null' else quote(item) for item in values)}"


def as_typed(override: str) -> str:
    """Without the quotes that `protect` would put back."""
    key, _, value = override.partition("=")
    bare = f"{key}={value[1:-1]}"
    return bare if protect(bare) == override else override


def preset_names(group: str) -> list[str]:
    return sorted(file.stem for file in (conf_folder() / group).glob("*.yaml"))


def to_config(composed: DictConfig) -> Config:
    tree: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return parse_config(tree)


def compose_config(overrides: Sequence[str]) -> Config:
    """The config that the command line would build. The caller may be a Hydra program itself."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with readable_errors(), initialize_config_dir(str(conf_folder()), version_base="1.3"):
            return to_config(compose("config", [protect(override) for override in overrides]))
    finally:
        GlobalHydra.instance().hydra = outer


@contextmanager
def readable_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> OrpoError:
    message = str(error)
    if isinstance(error.__cause__, OrpoError):  # From our sweeper, as Hydra builds it.
        return error.__cause__
    if found := re.search(r"<(\S+) is required>", message):
        return OrpoError(f"This recipe needs {found[1]}. Add {found[1]}=...")
    if isinstance(error, OverrideParseException):
        return OrpoError(
            f"Can't read the override {error.override}. Write key=value, and quote a value with "
            "special characters twice: \"key='a value'\"."
        )
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        group, _, name = str(error.missing_cfg_file).partition("/")
        presets = preset_names(group)
        own = f" For a path or a hub name, use {group}.path={name}."
        return OrpoError(
            f"{group}={name} is not a preset.{did_you_mean(name, presets)} "
            f"The presets are: {', '.join(presets)}.{own if group in ('model', 'data') else ''}"
        )
    if found := re.search(r"Could not override '([^']*)'", message):
        return unknown_key(found[1], _known_keys())
    if found := re.search(r"Ambiguous value for argument '(.*)'", message):
        return OrpoError(f"{found[1]} has several values. Add -m to sweep over them.")
    detail = " ".join(message.split())[:400] if isinstance(error, yaml.YAMLError) else None
    return OrpoError(f"The config is not valid: {detail or first_line(error)}")


def _known_keys(tree: Any = None, prefix: str = "") -> Iterator[str]:
    tree = tree or yaml.safe_load((conf_folder() / "config.yaml").read_text(encoding="utf-8"))
    for key, value in tree.items():
        if key not in ("hydra", "defaults"):
            yield prefix + key
            if isinstance(value, dict) and value:
                yield from _known_keys(value, f"{prefix}{key}.")
