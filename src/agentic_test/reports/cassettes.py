"""Show a cassette or a trace as a conversation."""

from collections.abc import Iterator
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
from agentic_test.dialects.conversation import Message, ToolRequest
from agentic_test.redaction.redactor import Redactor
from agentic_test.text import counted, sorted_json
from agentic_test.tools.typed_values import without_types
from agentic_test.trace.model import Trace
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import SOCKET_METHOD

_LONGEST = 300


def _short(value: Any) -> str:
    text = sorted_json(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."


def _speech_lines(who: str, text: str) -> list[str]:
    first, *more = text.splitlines() or [""]
    return [f"  {who}: {first}", *(f"    {line}" for line in more)]


def _tool_call_line(ask: ToolRequest) -> str:
    label = "provider ran" if ask.by_provider else "call"
    return f"  {label}: {ask.name}({sorted_json(ask.arguments)})"


def _message_lines(message: Message, names: dict[str, str]) -> list[str]:
    names |= {ask.id: ask.name for ask in message.asks}
    lines = _speech_lines(message.role, message.text) if message.text else []
    lines += [
        f"  result of {r.name or names.get(r.id, 'a tool')}: {sorted_json(r.value)}"
        for r in message.results
    ]
    return lines + [_tool_call_line(ask) for ask in message.asks]


def _exchange_lines(
    exchange: HttpExchange, before: list[str], names: dict[str, str]
) -> Iterator[str]:
    """One exchange's lines. `before` is the conversation already shown, and is updated."""
    request, response, reply = exchange.request, exchange.response, exchange.observed().reply
    messages = request.route.dialect.messages(request.body.fields)
    sent = [line for message in messages for line in _message_lines(message, names)]
    pairs = enumerate(zip(before, sent, strict=False))
    shared = next((n for n, (old, new) in pairs if old != new), min(len(before), len(sent)))
    yield from sent[shared if shared == len(before) else 0 :]
    reply_lines = (
        _message_lines(Message("assistant", reply.text, reply.asks), names) if reply else []
    )
    if reply is None and request.method != SOCKET_METHOD:
        body = response.body
        summary = _short(body.value) if isinstance(body, JsonBody) else body.kind
        yield f"  status {response.status}: {summary}"
    yield from reply_lines
    if response.cut:
        yield "  (the reader stopped here)"
    if reply and reply.usage:
        yield f"  tokens: {reply.usage.input_tokens} in, {reply.usage.output_tokens} out"
    before[:] = sent + reply_lines


def _invocation_lines(interaction: FunctionCall | Note | ToolRun | McpCall) -> list[str]:
    request, purpose = interaction.request, interaction.purpose
    if isinstance(interaction, McpCall):
        sent = f"  given: {_short(request.body.value)}"
        return [f"MCP {request.name}", sent, *(f"  {_short(m)}" for m in interaction.messages)]
    if isinstance(interaction, ToolRun):
        title = f"tool {request.name}({_short(request.body.value)})"
        if interaction.ending == "runs":
            return [title, "  (it runs in replay too)"]
        return [title, f"  {interaction.ending}: {_short(without_types(interaction.result))}"]
    if isinstance(interaction, Note):
        title = f"note: {request.name}"
    else:
        title = f"function call ({purpose})" if purpose else "function call"
    given = [f"  given: {_short(request.body.value)}"] if request.body.value else []
    return [title, *given, f"  result: {_short(interaction.result)}"]


def show(contents: Contents) -> str:
    """The cassette as text. It has no ids or numbering, so a diff shows only what matters."""
    lines = ["(incomplete: the run that recorded it did not finish)"] if contents.incomplete else []
    before: list[str] = []
    names: dict[str, str] = {}
    for interaction in contents.interactions:
        if isinstance(interaction, HttpExchange):
            request, purpose = interaction.request, interaction.purpose
            model = request.route.model or request.body.fields.get("model", "")
            title = f"{request.route.operation} {model}".strip()
            lines.append(f"{title} ({purpose})" if purpose else title)
            lines += _exchange_lines(interaction, before, names)
        else:
            lines += _invocation_lines(interaction)
        lines.append("")
    return "\n".join([*lines, _totals(trace_of(contents))])


def _totals(trace: Trace) -> str:
    totals = (
        counted(trace.steps, "step"),
        counted(len(trace.tool_calls), "tool call"),
        f"{trace.usage.total_tokens} tokens",
    )
    return ", ".join(totals)


def show_conversation(name: str, trace: Trace, redactor: Redactor) -> str:
    """A conversation from production as text, redacted."""
    lines, before, names = [redactor.text(name)], list[str](), dict[str, str]()

    def redacted_lines(message: Message) -> list[str]:
        asks = tuple(replace(ask, arguments=redactor.data(ask.arguments)) for ask in message.asks)
        results = tuple(replace(r, value=redactor.data(r.value)) for r in message.results)
        return _message_lines(
            Message(message.role, redactor.text(message.text), asks, results), names
        )

    for call in trace.calls:
        sent = [line for message in call.messages for line in redacted_lines(message)]
        asks = tuple(ToolRequest(tool.id, tool.name, tool.arguments) for tool in call.tool_calls)
        reply = redacted_lines(Message("assistant", call.text, asks))
        lines += [*sent[len(before) if sent[: len(before)] == before else 0 :], *reply]
        if call.usage:
            lines.append(f"  tokens: {call.usage.input_tokens} in, {call.usage.output_tokens} out")
        before = sent + reply
    if reason := trace.missing_evidence:
        lines.append(f"  (incomplete: {redactor.text(reason)})")
    totals = _totals(trace)
    if not all(call.usage for call in trace.calls):
        totals = f"{totals.rpartition(', ')[0]}, tokens unknown"
    return "\n".join([*lines, totals])
