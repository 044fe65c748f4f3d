"""Find which request continues which, and where one stops extending the other.

Providers cache a prompt from its start, in the order tools, system prompt, history. Everything
after the first difference is paid for again.
"""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from agentic_test.dialects.conversation import Message
from agentic_test.dialects.json_access import without_reasoning
from agentic_test.dialects.routing import DIALECTS
from agentic_test.text import shared_length
from agentic_test.trace.model import ModelCall

# These say where a cache entry ends, and move forward with each request.
_CACHE_MARKERS = ("cache_control", "cachePoint")
_CHARACTERS_PER_TOKEN = 4


class PrefixBreak(NamedTuple):
    """The first difference, and about how many tokens of the earlier request come after it."""

    path: str
    old: Any
    new: Any
    tokens: int


def _plain(value: Any) -> Any:
    """A value without cache markers, and without the text block that a marker needs."""
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if k not in _CACHE_MARKERS and v is not None}
    if not isinstance(value, list):
        return value
    items = [item for item in map(_plain, value) if item != {}]
    if len(items) == 1 and isinstance(items[0], dict) and items[0].keys() == {"type", "text"}:
        return items[0]["text"]
    return items


def _size(value: Any) -> int:
    return 0 if value is None else len(json.dumps(value, ensure_ascii=False))


def _first_difference(
    old: Any, new: Any, path: str, ordered: bool, *, may_grow: bool = False
) -> tuple[str, Any, Any, int] | None:
    """Its path, its two values, and the characters before it. With `ordered`, key order counts."""
    pairs: list[tuple[str, Any, Any]]
    if isinstance(old, dict) and isinstance(new, dict):
        if ordered and old.keys() == new.keys() and list(old) != list(new):
            return path, list(old), list(new), 0
        pairs = [(f"{path}.{key}", old.get(key), new.get(key)) for key in old | new]
    elif isinstance(old, list) and isinstance(new, list):
        count = len(old) if may_grow else max(len(old), len(new))
        was, now = ([*side, *[None] * count] for side in (old, new))
        pairs = [(f"{path}[{n}]", was[n], now[n]) for n in range(count)]
    elif old == new:
        return None
    elif isinstance(old, str) and isinstance(new, str):
        return path, old, new, shared_length(old, new)
    else:
        return path, old, new, 0
    for number, (inner, before, after) in enumerate(pairs):
        # Like a tool's schema, the arguments of a call go into the prompt as they came.
        in_order = ordered or inner.endswith((".input", ".args"))
        if found := _first_difference(before, after, inner, ordered=in_order):
            return *found[:3], found[3] + sum(_size(pair[1]) for pair in pairs[:number])
    return None


def _parts(call: ModelCall) -> Iterator[tuple[str, Any]]:
    dialect, request = DIALECTS[call.dialect], call.request
    for name in (*dialect.tool_fields, *dialect.system_fields):
        yield name, _plain(request.get(name)) or None
    history = request.get(dialect.history_field)
    if isinstance(history, str):
        history = [{"role": "user", "content": history}]
    yield dialect.history_field, [_plain(item) for item in history or ()]


def prefix_break(earlier: ModelCall, later: ModelCall) -> PrefixBreak | None:
    """Where a request stops extending an earlier one, or None if it extends all of it."""
    dialect = DIALECTS[later.dialect]
    old, new = dict(_parts(earlier)), dict(_parts(later))
    size = sum(map(_size, old.values())) or 1
    tokens = earlier.usage.input_tokens if earlier.usage else size // _CHARACTERS_PER_TOKEN
    if earlier.requested_model != later.requested_model:
        return PrefixBreak("$.model", earlier.requested_model, later.requested_model, tokens)
    before = 0
    for name, value in old.items():
        is_history = name == dialect.history_field
        if is_history and (dialect.continues(later.request) or "conversation" in later.request):
            continue  # The provider keeps the history.
        ordered = name in dialect.tool_fields
        if found := _first_difference(value, new[name], f"$.{name}", ordered, may_grow=is_history):
            return PrefixBreak(*found[:3], max(round(tokens * (1 - (before + found[3]) / size)), 1))
        before += _size(value)
    return None


class _Call:
    """What tells whose conversation a call belongs to."""

    def __init__(self, call: ModelCall) -> None:
        self.call, messages = call, call.messages
        self.prompt = "\n".join(m.text for m in messages if m.role == "system")
        self.tools = {str(tool["name"]) for tool in call.tools}
        self.history = [m for m in messages if m.role == "assistant" or m.results]
        self.replies = sum(m.role == "assistant" for m in messages)

    def wrote(self, message: Message) -> bool:
        """Whether a message in some history is this call's reply."""
        if message.role != "assistant":
            return False
        if own := self.call.tool_calls:
            return any(
                (ask.name, ask.arguments) == (call.name, call.arguments) and call.id in ("", ask.id)
                for ask in message.asks
                for call in own
            )
        said = without_reasoning(self.call.text).strip()
        return bool(said) and said == without_reasoning(message.text).strip()

    def is_same_agent(self, later: "_Call") -> bool:
        """A prompt with a clock or a retrieved passage in it is still the same agent's."""
        if self.call.dialect != later.call.dialect:
            return False
        if self.prompt == later.prompt:
            return True
        if any(call.name.startswith("transfer_to") for call in self.call.tool_calls):
            return False
        return (bool(self.tools) and self.tools == later.tools) or _alike(self.prompt, later.prompt)


def _alike(one: str, other: str) -> bool:
    """Whether two prompts begin or end in the same way, or are mostly the same."""
    old, new = (
        re.split(r"(?<=[.!?:])\s+|\n+", re.sub(r"\d+", "0", p.strip())) for p in (one, other)
    )
    if not (one and other) or old[0] == new[0] or old[-1] == new[-1]:
        return True
    was, now = one.split(), other.split()
    if len(was) > 6 and was[:6] == now[:6]:
        return True
    by_letter = SequenceMatcher(None, one[:100], other[:100]).ratio() if len(was) < 10 else 0
    return by_letter > 0.7 or SequenceMatcher(None, was, now).ratio() > 0.65


def continuations(calls: Sequence[ModelCall]) -> list[tuple[int, int]]:
    """For each call that continues another: the numbers of that call and of itself."""
    known, pairs = [_Call(call) for call in calls], []
    for number, later in enumerate(known):
        earlier = [
            n for n in reversed(range(number)) if later.history and known[n].is_same_agent(later)
        ]
        authors: list[int] = []
        for message in reversed(later.history):
            if authors := [n for n in earlier if known[n].wrote(message)]:
                break
        # If no reply is left as it was, the history has been rewritten. Examples in a prompt are
        # the same in every conversation.
        authors = authors or [n for n in earlier[:1] if known[n].history != later.history]
        if authors:
            # Conversations that run side by side may get the same reply.
            level = [n for n in authors if known[n].replies == later.replies - 1]
            unbroken = (n for n in level if not prefix_break(calls[n], later.call))
            pairs.append((next(unbroken, authors[0]), number))
    return pairs
