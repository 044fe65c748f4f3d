"""A cassette as a person reads it, and what changed in behaviour between two."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from agentic_test.cassette.api.reading import trace_of
from agentic_test.cassette.interactions import Contents, HttpExchange
from agentic_test.dialects.conversation import Message, ToolRequest, Usage
from agentic_test.text import for_markdown, printable


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _said(who: str, text: str) -> list[str]:
    first, *more = text.splitlines() or [""]
    return [f"  {who}: {first}", *(f"    {line}" for line in more)]


def _asked(ask: ToolRequest) -> str:
    return f"  {'provider ran' if ask.by_provider else 'call'}: {ask.name}({_json(ask.arguments)})"


def _message_lines(message: Message, names: dict[str, str]) -> list[str]:
    names |= {ask.id: ask.name for ask in message.asks}
    lines = _said(message.role, message.text) if message.text else []
    lines += [
        f"  result of {r.name or names.get(r.id, 'a tool')}: {_json(r.value)}"
        for r in message.results
    ]
    return lines + [_asked(ask) for ask in message.asks]


def _exchange_lines(
    exchange: HttpExchange, before: list[str], names: dict[str, str]
) -> Iterator[str]:
    """`before` is the conversation so far, which is not repeated. It is brought up to date."""
    question, response, reply = exchange.request, exchange.response, exchange.observed().reply
    messages = question.route.dialect.messages(question.body.fields)
    sent = [line for message in messages for line in _message_lines(message, names)]
    pairs = enumerate(zip(before, sent, strict=False))
    shared = next((n for n, (old, new) in pairs if old != new), min(len(before), len(sent)))
    yield from sent[shared if shared == len(before) else 0 :]
    said = _message_lines(Message("assistant", reply.text, reply.asks), names) if reply else []
    if reply is None:
        body = response.body
        gist = _json(body.value)[:300] if body.kind == "json" else body.kind
        yield f"  status {response.status}: {gist}"
    yield from said
    if response.cut:
        yield "  (the reader stopped here)"
    if reply and reply.usage:
        yield f"  tokens: {reply.usage.input_tokens} in, {reply.usage.output_tokens} out"
    before[:] = sent + said


def show(contents: Contents) -> str:
    """Without ids or numbering, so that a diff of two of these shows only what matters."""
    lines = ["(incomplete: the run that recorded it did not finish)"] if contents.incomplete else []
    before: list[str] = []
    names: dict[str, str] = {}
    for exchange in contents.exchanges:
        question = exchange.request
        model = question.route.model or question.body.fields.get("model", "")
        purpose = f" ({exchange.purpose})" if exchange.purpose else ""
        lines.append(f"{question.route.operation} {model}".strip() + purpose)
        lines += [*_exchange_lines(exchange, before, names), ""]
    trace = trace_of(contents)
    tools, tokens = len(trace.tool_calls), trace.usage.total_tokens
    return "\n".join([*lines, f"{trace.steps} steps, {tools} tool calls, {tokens} tokens"])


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
