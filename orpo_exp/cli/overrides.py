"""Values as Hydra's override grammar spells them."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from orpo_exp.errors import OrpoError

# Their values are text as typed. Hydra would refuse "my data (1).csv", and read 007 as 7.
_TEXT_KEY = re.compile(
    r"\+{0,2}(run_dir|model\.(path|base_path|revision)|export\.hub_repo|tracker\.(project|entity|name|group)"
    r"|data\.(path|eval_path|chat_template|config|revision|split|eval_split|columns\.\w+))"
)
_ROOTS = (
    "task|run_dir|model|data|loss|optim|train|generate|mesh|tracker|export|plan|distributed|hydra"
)
_TARGET = rf"\s*(?:(?:{_ROOTS})\b|\.|[\w.]+:)"  # A key, a relative key, or a resolver.
_INTERPOLATION = re.compile(rf"\$\{{{_TARGET}|\\\$\{{")
_NOT_A_KEY = re.compile(rf"(?<!\\)\$\{{(?!{_TARGET})")
_BARE_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][a-z0-9_.]*", re.IGNORECASE)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def escape_unknown(text: str) -> str:
    """`${loss.name}` is an interpolation, and `${x}` only part of a name."""
    return _NOT_A_KEY.sub(lambda _: "\\${", text)


def quote(text: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quote."""
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), text)
    return f"'{escaped}'"


def literal(text: str) -> str:
    """A value that Hydra takes exactly as it is, with no interpolation."""
    return quote(re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text))


def spell(value: Any) -> str:
    """A value as an override would have it."""
    if hasattr(value, "tolist"):  # NumPy's.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{spell(item)}' for key, item in value.items())}}}"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        return text if _BARE_WORD.fullmatch(text) else quote(escape_unknown(text))
    if callable(value):
        return _dotted_name(value)
    return "null" if value is None else str(value)


def _dotted_name(code: Any) -> str:
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not code:
        raise OrpoError(
            f"{code!r} has no name that a config could record. Pass a function or a class that is "
            "defined at the top level of a module or a notebook."
        )
    return f"{module}.{name}"


def protect(override: str, sweeping: bool = False) -> str:
    """Quote a path or a name. In a sweep, commas still separate its values."""
    key, is_set, value = override.partition("=")
    is_meant = value in ("", "null") or value.startswith(("'", '"')) or _INTERPOLATION.search(value)
    if not is_set or not _TEXT_KEY.fullmatch(key) or is_meant:
        return override
    is_one = not sweeping or key_of(key) == "run_dir" or os.path.exists(value)
    values = [value] if is_one else re.split(r",(?![^\[]*\](?:,|$))", value)
    return f"{key}={','.join('null' if item == 'null' else literal(item) for item in values)}"


def as_typed(override: str) -> str:
    """Without the quotes that `protect` would put back."""
    key, _, value = override.partition("=")
    bare = f"{key}={value[1:-1]}".replace("\\${", "${")
    return bare if protect(bare) == override else override


def typed_run_dir(path: object) -> str:
    """For pasting into a shell."""
    return shlex.quote(as_typed(f"run_dir={literal(str(path))}"))
