"""Builds dataclasses from plain dicts, by their type hints and the bounds in their metadata."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from orpo_exp.errors import OrpoError, did_you_mean

T = TypeVar("T")

_BOUNDS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_REFUSED = object()


def unknown_key(key: str, known: Iterable[str]) -> OrpoError:
    return OrpoError(f"There is no key {key}.{did_you_mean(key, known)} --help lists the keys.")


def build(kind: type[T], tree: Any, prefix: str = "") -> T:
    known = {item.name: item for item in fields(kind)}  # type: ignore[arg-type]
    if not isinstance(tree, Mapping):
        example = f"{prefix}{next(iter(known))}"
        raise OrpoError(f"{prefix[:-1]} is a group of keys. Set one of them, such as {example}.")
    for name in tree.keys() - known.keys():
        raise unknown_key(f"{prefix}{name}", [prefix + name for name in known])
    values: dict[str, Any] = {}
    for name, hint in get_type_hints(kind).items():
        key = prefix + name
        if name not in tree:
            raise OrpoError(f"{key} is missing. Set it; --help says what it means.")
        if isinstance(hint, type) and is_dataclass(hint):
            values[name] = build(hint, tree[name], f"{key}.")
        elif get_origin(hint) is dict:  # Its keys stand beside the others.
            item_hint = get_args(hint)[1]
            values[name] = {k: _value(prefix + k, item_hint, v, {}) for k, v in tree[name].items()}
        else:
            values[name] = _value(key, hint, tree[name], known[name].metadata)
    return kind(**values)


def _value(key: str, hint: Any, given: Any, bounds: Mapping[str, Any]) -> Any:
    value = _convert(hint, given)
    is_number = isinstance(value, int | float)
    if value is _REFUSED or (
        is_number and not all(_BOUNDS[name][0](value, bound) for name, bound in bounds.items())
    ):
        limits = " and ".join(f"{_BOUNDS[name][1]} {bound}" for name, bound in bounds.items())
        shown = "null" if given is None else given
        raise OrpoError(f"{key}={shown} is not valid. Use {_describe(hint, limits)}.")
    return value


def _convert(hint: Any, value: Any) -> Any:
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        tried = (_convert(option, value) for option in get_args(hint))
        return next((found for found in tried if found is not _REFUSED), _REFUSED)
    if origin is Literal:
        return value if value in get_args(hint) else _REFUSED
    if origin is tuple:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return tuple(map(str, items))
    is_number = type(value) in (int, float) and math.isfinite(value)
    if hint is float:
        return float(value) if is_number else _REFUSED
    if hint is int:
        return int(value) if is_number and value == int(value) else _REFUSED
    if hint is str:
        return str(value) if is_number or (isinstance(value, str) and value) else _REFUSED
    return value if isinstance(value, origin or hint) else _REFUSED


def _describe(hint: Any, limits: str) -> str:
    if get_origin(hint) in (Union, UnionType):
        return ", or ".join(_describe(option, limits) for option in get_args(hint))
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    if hint is NoneType:
        return "null"
    return f"{_WORDS[hint]} that is {limits}" if limits else _WORDS.get(hint, "a group of keys")
