"""Tools' definitions and calls, from their many spellings to the one that templates expect."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orpo_exp.data.rows import as_structure, with_numbers
from orpo_exp.errors import SkipRow


def read_tools(value: Any) -> list[Any] | None:
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return None
    tools = [as_structure(tool) for tool in _listed(value)]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise SkipRow("tools is not a list of definitions")
    return with_numbers(tools) or None


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    calls = []
    for call in with_numbers(_listed(value)):
        function = _function(call) if isinstance(call, Mapping) else {}
        if not function.get("name"):
            raise SkipRow(f"{what} holds a tool call with no name")
        arguments = as_structure(function.get("arguments", function.get("parameters")) or {})
        named = {"id": call["id"]} if call.get("id") else {}
        own = {"name": function["name"], "arguments": arguments}
        calls.append({"type": "function", **named, "function": own})
    return calls


def with_text_arguments(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As OpenAI spells them. Some templates take only that."""

    def spelled(arguments: Any) -> str:
        return (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )

    return [
        call
        | {"function": call["function"] | {"arguments": spelled(call["function"]["arguments"])}}
        for call in calls
    ]


def tool_names(tools: list[Any] | None) -> list[str]:
    return [str(_function(tool).get("name") or "") for tool in tools or ()]


def call_texts(calls: list[dict[str, Any]]) -> Iterator[str]:
    """What must be found again in their rendering: names, and the text among the arguments."""
    for call in calls:
        yield call["function"]["name"]
        yield from _texts(call["function"]["arguments"])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def _listed(value: Any) -> list[Any]:
    value = as_structure(value)
    return value if isinstance(value, list) else [value]


def _function(item: Mapping[str, Any]) -> Mapping[str, Any]:
    return item["function"] if isinstance(item.get("function"), Mapping) else item
