"""Show a cassette or a trace as a conversation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from agentic_test.api.reading import trace_of
from agentic_test.cassette.interactions import (
    Contents,
    FunctionCall,
    HttpExchange,
    McpCall,
    Note,
    ToolRun,
)
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, Usage
from agentic_test.redaction.redactor import Redactor
from agentic_test.text import counted, sorted_json, window
from agentic_test.tools.fingerprint_facts import renewals
from agentic_test.tools.typed_values import without_types
from agentic_test.trace.model import Trace
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import SOCKET_METHOD


def _short(value: Any) -> str:
    return window(sorted_json(value), 300)


def _with_purpose(title: str, purpose: str | None) -> str:
    return f"{title} ({purpose})" if purpose else title


class _Conversation:
    """Writes the lines of model calls, without the messages that the last call has shown."""

    def __init__(self) -> None:
        self._shown: list[str] = []
        self._tool_names: dict[str, str] = {}

    def _lines(self, message: Message) -> Iterator[str]:
        self._tool_names |= {ask.id: ask.full_name for ask in message.asks}
        if message.text:
            first, *more = message.text.splitlines()
            yield from (f"  {message.role}: {first}", *(f"    {line}" for line in more))
        for result in message.results:
            name = result.name or self._tool_names.get(result.id, "a tool")
            label = "error" if result.is_error else "result"
            yield f"  {label} of {name}: {sorted_json(result.value)}"
        for ask in message.asks:
            label = "provider ran" if ask.by_provider else "call"
            yield f"  {label}: {ask.full_name}({sorted_json(ask.arguments)})"

    def step(self, sent: Iterable[Message], reply: Iterable[Message]) -> list[str]:
        before = self._shown
        self._shown = [line for message in sent for line in self._lines(message)]
        start = len(before) if self._shown[: len(before)] == before else 0
        self._shown += (line for message in reply for line in self._lines(message))
        return self._shown[start:]


def _as_messages(reply: Reply) -> list[Message]:
    return [Message("assistant", reply.commentary), Message("assistant", reply.text, reply.asks)]


def _usage_line(usage: Usage) -> str:
    return f"  tokens: {usage.input_tokens} in, {usage.output_tokens} out"


def _exchange_lines(exchange: HttpExchange, conversation: _Conversation) -> Iterator[str]:
    request, response, reply = exchange.request, exchange.response, exchange.observed().reply
    model = request.route.model or request.body.fields.get("model", "")
    yield _with_purpose(f"{request.route.operation} {model}".strip(), exchange.purpose)
    messages = request.route.dialect.messages(request.body.fields)
    yield from conversation.step(messages, _as_messages(reply or Reply()))
    if reply is None and request.method != SOCKET_METHOD:
        body = response.body
        summary = _short(body.value) if isinstance(body, JsonBody) else body.kind
        yield f"  status {response.status}: {summary}"
    if response.cut:
        yield "  (the reader stopped here)"
    if reply and reply.usage:
        yield _usage_line(reply.usage)


def _inner_lines(run: ToolRun) -> Iterator[str]:
    for call in run.calls:
        if indent := "  " * min(call.get("depth", 1), 10):
            yield f"{indent}tool {call['name']}({_short(call.get('arguments', {}))})"
            if "result" in call:
                yield f"{indent}  {call.get('ending', 'returned')}: {_short(call['result'])}"


def _invocation_lines(interaction: FunctionCall | ToolRun | McpCall) -> list[str]:
    request = interaction.request
    given = _short(request.body.value)
    if isinstance(interaction, McpCall):
        messages = (f"  {_short(message)}" for message in interaction.messages)
        return [f"MCP {request.name}", f"  given: {given}", *messages]
    if isinstance(interaction, ToolRun):
        lines = [f"tool {request.name}({given})", *_inner_lines(interaction)]
        if interaction.ending == "runs":
            return [*lines, "  (it runs in replay too)"]
        if interaction.ending == "cancelled":
            return [*lines, "  (it was cancelled)"]
        return [*lines, f"  {interaction.ending}: {_short(without_types(interaction.result))}"]
    if isinstance(interaction, Note):
        lines = [f"note: {request.name}"]
    else:
        lines = [_with_purpose("function call", interaction.purpose)]
    if request.body.value:
        lines.append(f"  given: {given}")
    return [*lines, f"  result: {_short(interaction.result)}"]


def _totals(trace: Trace, tokens: str) -> str:
    steps, calls = counted(trace.steps, "step"), counted(len(trace.tool_calls), "tool call")
    return f"{steps}, {calls}, {tokens}"


def show(contents: Contents) -> str:
    """The cassette as text. It has no ids or numbering, so a diff shows only what matters."""
    lines, conversation = [], _Conversation()
    if contents.incomplete:
        lines.append("(incomplete: the run that recorded it did not finish)")
    lines += (
        f"(fingerprint renewed without running the tool: {one})" for one in renewals(contents)
    )
    for interaction in contents.interactions:
        if isinstance(interaction, HttpExchange):
            lines += _exchange_lines(interaction, conversation)
        else:
            lines += _invocation_lines(interaction)
        lines.append("")
    trace = trace_of(contents)
    return "\n".join([*lines, _totals(trace, f"{trace.usage.total_tokens} tokens")])


def show_conversation(name: str, trace: Trace, redactor: Redactor) -> str:
    """A conversation from production as text, redacted."""

    def redacted(message: Message) -> Message:
        asks = tuple(replace(ask, arguments=redactor.data(ask.arguments)) for ask in message.asks)
        results = tuple(replace(r, value=redactor.data(r.value)) for r in message.results)
        return Message(message.role, redactor.text(message.text), asks, results)

    lines, conversation = [redactor.text(name)], _Conversation()
    tokens = f"{trace.usage.total_tokens} tokens"
    for call in trace.calls:
        asks = tuple(
            ToolRequest(tool.id, tool.name, tool.arguments, namespace=tool.namespace)
            for tool in call.tool_calls
        )
        reply = _as_messages(Reply(call.text, asks, commentary=call.commentary))
        lines += conversation.step(map(redacted, call.messages), map(redacted, reply))
        if call.usage:
            lines.append(_usage_line(call.usage))
        else:
            tokens = "tokens unknown"
    if reason := trace.missing_evidence:
        lines.append(f"  (incomplete: {redactor.text(reason)})")
    return "\n".join([*lines, _totals(trace, tokens)])
