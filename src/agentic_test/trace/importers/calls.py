"""`LoggedCall`: what a log says about one model call, and the trace of several."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
from agentic_test.dialects.evidence import Reading
from agentic_test.dialects.json_access import Json, obj, text
from agentic_test.dialects.openai.chat import OpenAIChat, read_tool_requests
from agentic_test.errors import InputError
from agentic_test.trace.importers.messages import (
    UNKNOWN_ARGUMENTS,
    AbsentContent,
    UnreadableMessage,
    chat_tools,
    read_message,
)
from agentic_test.trace.importers.replies import reply_of
from agentic_test.trace.model import Trace
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import Response

# Each reply is read with all the messages before it, so the time grows with the square of this.
MAX_MESSAGES = 2_000
_ROUTE = Route(OpenAIChat(), "chat/completions")


class Conversation(NamedTuple):
    """A trace, with a name by which its conversation can be found in the file."""

    name: str
    trace: Trace


@dataclass(slots=True)
class LoggedCall:
    """`sent` is in the form of Chat Completions. None means that the log does not hold it whole."""

    sent: list[Json] | None = None
    received: Reply | None = None
    model: str = ""
    tools: list[Json] = field(default_factory=list)
    usage: Usage | None = None
    finish_reason: str | None = None
    reply_id: str = ""
    url: str = ""
    service_tier: str = ""
    # Set if the call failed.
    error: str | None = None
    # What this report of the call has left out. Another report may have it.
    missing_content: str | None = None
    # What no other report can make up for.
    unreadable: str | None = None
    # True if `received` may be only a part of the reply.
    is_partial: bool = False

    @property
    def asks(self) -> tuple[ToolRequest, ...]:
        """The tool calls in its reply."""
        return self.received.asks if self.received else ()

    def reading(self, place: str) -> "_NotingProblems":
        """A block that reads its messages. If it cannot, the call notes why."""
        return _NotingProblems(self, place)

    def _needs_no_arguments(self, name: str) -> bool:
        """Instrumentations leave out arguments that are empty, as well as those that they hide."""
        tools = (obj(tool, "function") for tool in self.tools)
        schemas = [_ROUTE.dialect.tool_schema(tool) for tool in tools if tool.get("name") == name]
        return any(schema and not schema.get("required") for schema in schemas)

    def _why_incomplete(self) -> str | None:
        if self.unreadable or self.missing_content:
            return self.unreadable or self.missing_content
        lacking = [
            f"the arguments of {ask.name}"
            for ask in self.asks
            if ask.arguments == UNKNOWN_ARGUMENTS and not self._needs_no_arguments(ask.name)
        ]
        if self.sent is None:
            lacking = ["its messages"]
        elif self.received is None:
            lacking = ["its reply"]
        if lacking:
            return f"the export lacks {lacking[0]}. Have the instrumentation capture content"
        return None

    def observed(self) -> ObservedCall:
        """The call as a trace reads it."""
        request = JsonBody({"model": self.model, "messages": self.sent or [], "tools": self.tools})
        if self.error == "" or (self.error and not self.received):
            return ObservedCall(_ROUTE, request, None, outage=self.error or None, url=self.url)
        answer = JsonBody({"id": self.reply_id, "service_tier": self.service_tier})
        gap = self._why_incomplete()
        if self.error:
            gap = f"it ended in {self.error}"
        observed = ObservedCall(_ROUTE, request, Response(200, {}, answer), gap=gap, url=self.url)
        asks = (
            replace(a, arguments={}) if a.arguments == UNKNOWN_ARGUMENTS else a for a in self.asks
        )
        received = self.received or Reply()
        reply = Reply(
            received.text,
            tuple(asks),
            self.usage,
            self.finish_reason,
            self.model,
            refused=received.refused,
            content_missing=self.received is None or self.is_partial or bool(self.error),
            commentary=received.commentary,
        )
        observed.reading = Reading(reply)
        return observed


class _NotingProblems(Struct):
    """A class, because a span enters it a dozen times and a generator would be slow."""

    call: LoggedCall
    place: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, UnreadableMessage):
            return False
        reason = f"{self.place} cannot be read: {error}"
        if isinstance(error, AbsentContent):
            self.call.missing_content = reason
        else:
            self.call.unreadable, self.call.is_partial = reason, True
        return True


def conversation_of(name: str, calls: Sequence[LoggedCall]) -> Conversation:
    """The conversation of these calls, which are in order."""
    trace = Trace(partial(tuple, [call.observed() for call in calls]))
    trace.is_imported = True
    return Conversation(name, trace)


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
    system = [{"role": "system", "content": outer["system"]}] if outer.get("system") else []
    history: list[Json] = []
    calls: list[LoggedCall] = []
    asked: set[str] = set()
    unreadable = None
    for position, message in enumerate(system + outer["messages"], 1 - len(system)):
        try:
            read = read_message(message)
        except AbsentContent as error:
            unreadable = f"message {position} is not whole: {error}"
            calls.append(LoggedCall(list(history), None, model, tools, unreadable=unreadable))
            continue
        except UnreadableMessage as error:
            raise InputError(
                f"{place}, message {position}: {error}. Log it as OpenAI's Chat Completions or "
                "Anthropic's Messages API takes it."
            ) from None
        *results, last = read.as_history()
        history += results
        unreadable = unreadable or _unasked([*results, last], asked)
        if last["role"] == "assistant":
            calls.append(
                call := LoggedCall(list(history), None, model, tools, unreadable=unreadable)
            )
            with call.reading(f"message {position}"):
                call.received = reply_of([read])
        history.append(last)
    if history and history[-1]["role"] == "tool":  # The model never answered these results.
        calls.append(LoggedCall(history, None, model, tools, error=""))
    given = (outer.get(key) for key in ("id", "conversation_id", "session_id", "thread_id"))
    name = next((str(id) for id in given if isinstance(id, str | int)), f"conversation {number}")
    return conversation_of(name, calls)
