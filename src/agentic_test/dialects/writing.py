"""What the dialects share when they write a reply: how it ends, and the kinds of its calls."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.json_access import Json, obj, objs, text

# The `finish_reason` of a damaged reply. Each dialect writes it in its provider's own way.
CUT_OFF, EMPTY, MALFORMED = "length", "empty", "malformed"
_TOKEN_LIMITS = (CUT_OFF, "max_tokens", "MAX_TOKENS", "max_output_tokens")
# The built-in tools that an application runs, by their type in a request.
_BUILT_IN = {kind: kind for kind in ("shell", "local_shell", "apply_patch", "tool_search")}
_BUILT_IN |= {"computer": "computer", "computer_use_preview": "computer"}


def is_cut(reply: Reply) -> bool:
    """Whether the token limit has ended the reply."""
    return reply.finish_reason in _TOKEN_LIMITS


def finish_reason(reply: Reply, done: str, calls: str, cut: str) -> str:
    """The provider's word for how the reply ends: by itself, with tool calls, or at the limit."""
    if is_cut(reply):
        return cut
    if reply.asks:
        return calls
    return done


def whole_asks(reply: Reply) -> tuple[ToolRequest, ...]:
    """The tool calls without one that was cut off, for a provider that sends only whole calls."""
    return tuple(ask for ask in reply.asks if not is_cut(reply) or isinstance(ask.arguments, dict))


def parsed_arguments(ask: ToolRequest, reply: Reply) -> Any:
    """The arguments for a provider that parses them. If they were cut off, what came before."""
    if isinstance(ask.arguments, dict) or not is_cut(reply):
        return ask.arguments
    from pydantic_core import from_json

    try:
        return obj(from_json(ask.arguments.encode(errors="replace"), allow_partial=True))
    except ValueError:
        return {}


@dataclass(frozen=True, slots=True)
class _TypedRequest(ToolRequest):
    kind: str = "function"


def kind_of(ask: ToolRequest) -> str:
    """The kind "function", or what `with_kinds` has found: "custom" or a built-in tool's name."""
    return getattr(ask, "kind", "function")


def _offered(holder: Json, namespace: str = "") -> Iterator[tuple[tuple[str, str], Json]]:
    for tool in objs(holder, "tools"):
        name = text(tool, "name") or text(tool, "custom", "name") or text(tool, "function", "name")
        if tool.get("type") == "namespace":
            yield from _offered(tool, name)
        else:
            yield (namespace, name or _BUILT_IN.get(text(tool, "type"), "")), tool


def with_kinds(reply: Reply, request: Json) -> Reply:
    """The reply, with each call marked as of the kind of tool that a request to OpenAI offers."""
    # An item of the history may add tools.
    tools = dict(pair for holder in (*objs(request, "input"), request) for pair in _offered(holder))
    asks = []
    for ask in reply.asks:
        tool = tools.get((ask.namespace, ask.name), {})
        kind, namespace = text(tool, "type"), ask.namespace
        if tool.get("defer_loading") and not namespace:
            namespace = ask.name
        if kind != "custom":
            kind = _BUILT_IN.get(kind, "function")
        asks.append(_TypedRequest(ask.id, ask.name, ask.arguments, namespace=namespace, kind=kind))
    return replace(reply, asks=tuple(asks))
