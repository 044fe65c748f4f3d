"""`LoggedCall`: what a log says about one model call, and the trace of several.

Logged messages come in many forms. All are read as those of Chat Completions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
from agentic_test.dialects.evidence import Reading
from agentic_test.dialects.json_access import Json, first, obj, objs, text
from agentic_test.dialects.openai.chat import OpenAIChat, read_tool_requests, write_tool_request
from agentic_test.errors import InputError
from agentic_test.trace.model import Trace
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import compact
from agentic_test.wire.messages import Response

_ROUTE = Route(OpenAIChat(), "chat/completions")
_ANSWERED = Response(200, {}, JsonBody({}))
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "function": "tool",
    "model": "assistant",
}
_RESULTS = ("tool_result", "tool_call_response")
# Blocks of these types are neither a reply nor a call.
_HARMLESS_BLOCKS = ("reason", "think", "redacted_thinking", "refusal", "compaction", "citation")
_MEDIA_BLOCKS = ("image", "audio", "file", "document", "blob", "uri")
# Each reply is read with all the messages before it, so the time grows with the square of this.
MAX_MESSAGES = 2_000


class Conversation(NamedTuple):
    """A trace, with a name by which its conversation can be found in the file."""

    name: str
    trace: Trace


@dataclass(slots=True)
class LoggedCall:
    """Messages are in the form of Chat Completions. None means that the log does not hold them."""

    sent: list[Json] | None = None
    received: list[Json] | None = None
    model: str = ""
    tools: list[Json] = field(default_factory=list)
    usage: Usage | None = None
    finish_reason: str | None = None
    reply_id: str = ""
    # Set if the call failed.
    error: str | None = None
    # Why its messages may not be all that there were.
    doubt: str | None = None

    @property
    def asks(self) -> tuple[ToolRequest, ...]:
        """The tool calls in its reply."""
        return tuple(ask for message in self.received or () for ask in read_tool_requests(message))

    def observed(self) -> ObservedCall:
        """The call as a trace reads it."""
        request = JsonBody({"model": self.model, "messages": self.sent or [], "tools": self.tools})
        if self.error is not None:
            return ObservedCall(_ROUTE, request, None, outage=self.error or None)
        observed = ObservedCall(_ROUTE, request, _ANSWERED, gap=self.doubt)
        reply = Reply(
            text(first(self.received), "content"),
            self.asks,
            self.usage,
            self.finish_reason,
            self.model,
            content_missing=self.received is None,
        )
        observed.reading = Reading(reply)
        if not self.doubt and None in (self.sent, self.received):
            what = "its reply" if self.sent else "its messages"
            observed.gap = f"the export lacks {what}. Have the instrumentation capture content"
        return observed


def conversation_of(name: str, calls: Sequence[LoggedCall]) -> Conversation:
    """The conversation of these calls, which are in order."""
    trace = Trace(partial(tuple, [call.observed() for call in calls]))
    trace.is_imported = True
    return Conversation(name, trace)


class UnreadableMessage(Exception):
    """A message holds something that may be a tool call, in a form that we do not know."""


def _result(id: Any, name: Any, value: Any) -> Json:
    return {"role": "tool", "tool_call_id": id, "name": name, "content": value}


def _blocks(message: Json) -> list[Json]:
    content = message.get("parts", message.get("content"))
    items = content if isinstance(content, list) else [content]
    blocks = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    return objs(blocks)


def _tool_calls(message: Json) -> list[Json]:
    """Older conventions put a call's name and arguments beside its id."""
    calls = [
        call if call.keys() & {"function", "custom"} else {"id": call.get("id"), "function": call}
        for call in objs(message, "tool_calls")
    ]
    asks = read_tool_requests({"tool_calls": calls, "function_call": obj(message, "function_call")})
    has_other_form = message.get("tool_calls") and not calls
    if has_other_form or message.get("toolCalls") or not all(ask.name for ask in asks):
        raise UnreadableMessage("its tool calls are in an unknown form")
    if any("args" in call for call in objs(message, "tool_calls")):
        raise UnreadableMessage('its tool calls have "args" in place of "arguments"')
    return [write_tool_request(ask) for ask in asks]


def chat_messages(message: Any) -> list[Json]:
    """One message of OpenAI, Anthropic or OpenTelemetry. Each tool result becomes its own."""
    if not isinstance(message, dict):
        raise UnreadableMessage("it is not an object")
    if not (role := _ROLES.get(text(message, "role").lower())):
        given = compact(message.get("role"))[:40]
        raise UnreadableMessage(f"its role is {given}, and not one of {', '.join(_ROLES)}")
    blocks = _blocks(message)
    if role == "tool" and not any(text(block, "type") in _RESULTS for block in blocks):
        id, value = message.get("tool_call_id", message.get("id")), message.get("content")
        return [_result(id, message.get("name"), message.get("parts", value))]
    said, calls, results, executed = [], _tool_calls(message), [], []
    for block in blocks:
        kind = text(block, "type")
        if kind in _RESULTS:
            value = next((block[k] for k in ("response", "result", "content") if k in block), None)
            id = block.get("tool_use_id", block.get("id"))
            results.append(_result(id, block.get("name"), value))
        elif kind in ("tool_use", "tool_call"):
            arguments = block.get("input", block.get("arguments"))
            ask = ToolRequest.read(block.get("id"), block.get("name"), arguments)
            calls.append(write_tool_request(ask))
        elif kind.endswith(("_tool_use", "server_tool_call")):
            executed.append({"type": block.get("name"), "arguments": block.get("input")})
        elif kind.endswith("text") or (not kind and "text" in block):
            said.append(text(block, "text") or text(block, "content"))
        elif role == "assistant" and not _is_no_call(kind):
            raise UnreadableMessage(f'it has a block of the unknown type "{kind[:40]}"')
    written: Json = {"role": role, "content": "".join(said)}
    if calls:
        written["tool_calls"] = calls
    if executed:
        written["executed_tools"] = executed
    if results and not (said or calls):
        return results
    return [*results, written]


def _is_no_call(kind: str) -> bool:
    is_result = kind.endswith(("_result", "_response"))
    return is_result or kind.startswith(_HARMLESS_BLOCKS) or any(m in kind for m in _MEDIA_BLOCKS)


def chat_tools(tools: Any) -> list[Json]:
    """Tool definitions, with or without OpenAI's wrapper."""
    return [{"type": "function", "function": obj(tool, "function") or tool} for tool in objs(tools)]


def _unasked(messages: list[Json], asked: set[str]) -> str | None:
    """Note the calls in these messages, and say so if one is the result of no earlier call."""
    for message in messages:
        asked |= {key for ask in read_tool_requests(message) for key in (ask.id, ask.name)}
        given = text(message, "tool_call_id") or text(message, "name")
        was_asked = given in asked if given else bool(asked)
        if message["role"] == "tool" and not was_asked:
            return "the log has the result of a tool, and lacks the call that asked for it"
    return None


def read_conversation(value: Any, number: int, place: str) -> Conversation:
    """Each message of the assistant is one model call. `place` says where it is, for errors."""
    outer: Json = value if isinstance(value, dict) else {"messages": value}
    if len(outer["messages"]) > MAX_MESSAGES:
        raise InputError(f"{place} has over {MAX_MESSAGES:,} messages. Split the conversation.")
    model, tools = text(outer, "model"), chat_tools(outer.get("tools"))
    system = {"role": "system", "content": outer.get("system")}
    history = chat_messages(system) if system["content"] else []
    calls: list[LoggedCall] = []
    asked: set[str] = set()
    doubt = None
    for position, message in enumerate(outer["messages"], 1):
        try:
            *results, last = chat_messages(message)
        except UnreadableMessage as error:
            raise InputError(
                f"{place}, message {position}: {error}. Log it as OpenAI's Chat Completions or "
                "Anthropic's Messages API takes it."
            ) from None
        history += results
        doubt = doubt or _unasked([*results, last], asked)
        if last["role"] == "assistant":
            calls.append(LoggedCall(list(history), [last], model, tools, doubt=doubt))
        history.append(last)
    if history and history[-1]["role"] == "tool":  # The model never answered these results.
        calls.append(LoggedCall(history, None, model, tools, error=""))
    given = (outer.get(key) for key in ("id", "conversation_id", "session_id", "thread_id"))
    name = next((str(id) for id in given if isinstance(id, str | int)), f"conversation {number}")
    return conversation_of(name, calls)
