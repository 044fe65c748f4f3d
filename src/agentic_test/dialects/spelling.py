"""Helpers for `Dialect.respell`, which gives requests that mean the same one spelling.

None of them changes its arguments, which are shared with recordings and with other requests.
"""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from agentic_test.dialects.json_access import objs, text
from agentic_test.wire.jsontext import NOT_JSON, compact, parse


def without(holder: Any, defaults: Mapping[str, Any] | None = None) -> Any:
    """An object without the fields that are null or have their default. Other values stay."""
    if not isinstance(holder, dict):
        return holder

    def is_default(key: str, value: Any) -> bool:
        if value is None or not defaults or key not in defaults:
            return value is None
        return bool(value == defaults[key]) and isinstance(value, bool) == isinstance(
            defaults[key], bool
        )

    return {key: value for key, value in holder.items() if not is_default(key, value)}


def changed(holder: Any, key: str, change: Callable[[Any], Any]) -> Any:
    """An object with one field changed, if it has that field."""
    if isinstance(holder, dict) and key in holder:
        return holder | {key: change(holder[key])}
    return holder


def each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function that changes each item of a list, and leaves any other value alone."""
    return lambda items: list(map(change, items)) if isinstance(items, list) else items


def plain_text(content: Any, kinds: tuple[str, ...] = ("text",)) -> Any:
    """Content as a string, if it is one text part with nothing else in it."""
    content = each(without)(content)
    parts = objs(content) if isinstance(content, list) and len(content) == 1 else []
    if parts and parts[0].keys() == {"type", "text"} and parts[0]["type"] in kinds:
        return parts[0]["text"]
    return content


def sorted_tools(tools: Any) -> Any:
    """A list of tools in the order of their names."""

    def name(tool: Any) -> tuple[str, str]:
        inner = (text(tool, key, "name") for key in ("function", "custom", "toolSpec"))
        return text(tool, "name") or next(filter(None, inner), ""), text(tool, "type")

    if not isinstance(tools, list):
        return tools
    # What comes before a mark for the prompt cache is what gets cached, so then the order counts.
    if any(tool.keys() & {"cachePoint"} for tool in objs(tools)):
        return tools
    return sorted(tools, key=lambda tool: (*name(tool), compact(tool) if not name(tool)[0] else ""))


def results_in_order(items: Any, call_of: Callable[[Any], str], calls: list[str]) -> Any:
    """A list in which neighbouring tool results are in the order of their calls.

    `call_of` gives the call that an item answers, or "" if it is not a result.
    """
    if not isinstance(items, list):
        return items
    position = {call: number for number, call in enumerate(calls)}
    ordered: list[Any] = []
    for are_results, run in groupby(items, lambda item: bool(call_of(item))):
        neighbours = list(run)
        if are_results:
            neighbours.sort(
                key=lambda item: (position.get(call_of(item), len(calls)), call_of(item))
            )
        ordered += neighbours
    return ordered


def with_unix_line_ends(value: Any) -> Any:
    """A JSON value with LF in place of CRLF, also in texts that are themselves JSON."""
    if isinstance(value, str):
        if "\\r\\n" in value and parse(value) is not NOT_JSON:
            value = value.replace("\\r\\n", "\\n")
        return value.replace("\r\n", "\n")
    if isinstance(value, dict):
        return {key: with_unix_line_ends(inner) for key, inner in value.items()}
    return each(with_unix_line_ends)(value)
