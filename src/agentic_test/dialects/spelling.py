"""Helpers for `Dialect.respell`, which gives requests that mean the same one spelling.

None of them changes its arguments, which are shared with recordings and with other requests.
"""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from agentic_test.dialects.json_access import objs, text
from agentic_test.wire.jsontext import NOT_JSON, compact, parse

Change = Callable[[Any], Any]


def tidied(holder: Any, defaults: Mapping[str, Any] | None = None, **changes: Change) -> Any:
    """An object without the fields that are null or have their default. Other values stay.

    Each of `changes` is applied to the field of its name, if that is left.
    """
    if not isinstance(holder, dict):
        return holder
    kept = {}
    for key, value in holder.items():
        default = (defaults or {}).get(key)
        is_default = value == default and isinstance(value, bool) == isinstance(default, bool)
        if value is not None and not is_default:
            kept[key] = changes[key](value) if key in changes else value
    return kept


def each(change: Change) -> Change:
    """A function that changes each item of a list, and leaves any other value alone."""
    return lambda items: list(map(change, items)) if isinstance(items, list) else items


def plain_text(content: Any, kinds: tuple[str, ...] = ("text",)) -> Any:
    """Content as a string, if it is one text part with nothing else in it."""
    match content := each(tidied)(content):
        case [{"type": kind, "text": said} as part] if kind in kinds and len(part) == 2:
            return said
    return content


def _place_of_tool(tool: Any) -> tuple[str, str, str]:
    inner = (text(tool, key, "name") for key in ("function", "custom", "toolSpec"))
    name = text(tool, "name") or next(filter(None, inner), "")
    return name, text(tool, "type"), "" if name else compact(tool)


def sorted_tools(change: Change = lambda tool: tool) -> Change:
    """Like `each`, and the tools are then put in the order of their names."""

    def in_order(tools: Any) -> Any:
        tools = each(change)(tools)
        # What comes before a mark for the prompt cache is cached, so then the order counts.
        if not isinstance(tools, list) or any("cachePoint" in tool for tool in objs(tools)):
            return tools
        return sorted(tools, key=_place_of_tool)

    return in_order


def results_in_order(
    call_of: Callable[[Any], str], calls: list[str], change: Change = lambda item: item
) -> Change:
    """Like `each`, and neighbouring tool results are then put in the order of their calls.

    `call_of` gives the call that an item answers, or "" if it is not a result.
    """
    position = {call: number for number, call in enumerate(calls)}

    def place(item: Any) -> tuple[int, str]:
        return position.get(call_of(item), len(calls)), call_of(item)

    def in_order(items: Any) -> Any:
        if not isinstance(items, list):
            return items
        # Items that are not results all have the same place, so they stay as they are.
        runs = groupby(map(change, items), lambda item: bool(call_of(item)))
        return [item for _, neighbours in runs for item in sorted(neighbours, key=place)]

    return in_order


def with_unix_line_ends(value: Any) -> Any:
    """A JSON value with LF in place of CRLF, also in texts that are themselves JSON."""
    if isinstance(value, str):
        if "\\r\\n" in value and parse(value) is not NOT_JSON:
            value = value.replace("\\r\\n", "\\n")
        return value.replace("\r\n", "\n")
    if isinstance(value, dict):
        return {key: with_unix_line_ends(inner) for key, inner in value.items()}
    return each(with_unix_line_ends)(value)
