"""Show a cassette as a conversation, and show how the behaviour in two cassettes differs."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from agentic_test.cassette.api.reading import trace_of
from agentic_test.cassette.interactions import (
    Contents,
    FunctionCall,
    HttpExchange,
    McpCall,
    Note,
    ToolRun,
)
from agentic_test.cassette.tools.typed_values import without_types
from agentic_test.dialects.conversation import Message, ToolRequest, Usage
from agentic_test.text import counted, for_markdown, printable
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import SOCKET_METHOD

_LONGEST = 300


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _short(value: Any) -> str:
    text = _json(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."


def _speech_lines(who: str, text: str) -> list[str]:
    first, *more = text.splitlines() or [""]
    return [f"  {who}: {first}", *(f"    {line}" for line in more)]


def _tool_call_line(ask: ToolRequest) -> str:
    return f"  {'provider ran' if ask.by_provider else 'call'}: {ask.name}({_json(ask.arguments)})"


def _message_lines(message: Message, names: dict[str, str]) -> list[str]:
    names |= {ask.id: ask.name for ask in message.asks}
    lines = _speech_lines(message.role, message.text) if message.text else []
    lines += [
        f"  result of {r.name or names.get(r.id, 'a tool')}: {_json(r.value)}"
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
    trace = trace_of(contents)
    totals = (
        counted(trace.steps, "step"),
        counted(len(trace.tool_calls), "tool call"),
        f"{trace.usage.total_tokens} tokens",
    )
    return "\n".join([*lines, ", ".join(totals)])


def _behaviour(contents: Contents | None) -> dict[str, list[str]]:
    trace = trace_of(contents or Contents([]))
    calls, usage = trace.calls, trace.usage
    prompts = {m.text: None for call in calls for m in call.messages if m.role == "system"}
    return {
        "model": list({call.model: None for call in calls}),
        "system prompt": "\n".join(prompts).splitlines(),
        "tools": [f"{call.name}({_json(call.arguments)})" for call in trace.tool_calls],
        "steps": [str(trace.steps)],
        "answer": (trace.answer or "").splitlines(),
        "tokens": []
        if usage == Usage()
        else [f"{usage.input_tokens} in, {usage.output_tokens} out"],
    }


def behaviour_changes(old: Contents | None, new: Contents | None) -> dict[str, list[str]]:
    """For each aspect that changed, its removed and added lines. None is a file that is absent."""
    before, after = _behaviour(old), _behaviour(new)
    changes = {}
    for aspect, was in before.items():
        lines, now = [], after[aspect]
        for tag, i1, i2, j1, j2 in difflib.SequenceMatcher(None, was, now).get_opcodes():
            if tag != "equal":
                lines += [
                    *(f"- {line}" for line in was[i1:i2]),
                    *(f"+ {line}" for line in now[j1:j2]),
                ]
        if lines:
            changes[aspect] = lines
    return changes


def changes_text(name: str, changes: dict[str, list[str]], *, markdown: bool) -> str:
    """The result of `behaviour_changes` as text or Markdown."""
    lines = [f"### {for_markdown(name)}", ""] if markdown else [name]
    if not changes:
        return "\n".join([*lines, "No change in behaviour."])
    body = [
        printable(line).replace("\n", "\\n")
        for aspect, some in changes.items()
        for line in (f"  {aspect}:", *some)
    ]
    # No line of the body can close the fence: each starts with a sign or a known word.
    return "\n".join([*lines, *(["```diff", *body, "```"] if markdown else body)])
