"""Say why a request missed, and what to do about it."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.mismatch.causes import hint_for, in_own_terms
from agentic_test.cassette.mismatch.differences import Change, changes, json_path, value_at
from agentic_test.cassette.modes import ResolvedMode
from agentic_test.dialects.conversation import Message
from agentic_test.errors import CassetteMismatchError, Difference

_WIDTH = 160
_CONTEXT = 40


@dataclass(frozen=True, slots=True)
class Side:
    question: RecordedRequest
    key: Key


def rerun(resolved_mode: ResolvedMode) -> str:
    """How to record again whatever is running now."""
    if resolved_mode.source == "mode=":
        return (
            f'{_command("AGENTIC_RECORD=1")} (first remove mode="{resolved_mode.mode}", which wins)'
        )
    return _command("AGENTIC_RECORD=1")


def _command(variable: str) -> str:
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        return f"{variable} pytest {shlex.quote(test.rpartition(' (')[0])}"
    return f"{variable} python {shlex.quote(sys.argv[0])}"


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # JSON escapes the ASCII control codes. These are the others that a terminal would obey.
    return re.sub("[\x7f-\x9f\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _windows(old: Any, new: Any) -> tuple[str, str]:
    """Both values, cut down to the stretch around where they part."""
    one, other = _quoted(old), _quoted(new)
    start = 0
    if max(len(one), len(other)) > _WIDTH:
        start = max(len(commonprefix([one, other])) - _CONTEXT, 0)

    def window(text: str) -> str:
        end = start + _WIDTH
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return window(one), window(other)


def describe(difference: Difference) -> list[str]:
    old, new = _windows(difference.recorded, difference.actual)
    return [
        f"  recorded: {'(absent)' if difference.kind == 'added' else old}",
        f"  actual:   {'(absent)' if difference.kind == 'removed' else new}",
    ]


def _difference(change: Change, recorded: RecordedRequest, actual: RecordedRequest) -> Difference:
    return Difference(
        json_path(change.steps),
        None if change.kind == "added" else value_at(recorded.body.value, change.old),
        None if change.kind == "removed" else value_at(actual.body.value, change.new),
        change.kind,
    )


def _changes(matcher: Matcher, recorded: Side, actual: Side) -> list[Change]:
    # Ids are numbered by position, so they are compared only when nothing else has moved.
    found = list(changes(*(matcher.normal_form(side.question) for side in (recorded, actual))))
    if found or recorded.key.ids == actual.key.ids:
        return found
    old, new = (matcher.normal_form(side.question, side.key.ids) for side in (recorded, actual))
    return list(changes(old, new, same_shape=True))


def _url_differences(recorded: Key, actual: Key) -> list[Difference]:
    return [
        Difference(f"url.{part}", getattr(recorded, part), getattr(actual, part))
        for part in ("dialect", "operation", "model", "query")
        if getattr(recorded, part) != getattr(actual, part)
    ]


def _messages(question: RecordedRequest) -> list[Message]:
    return question.route.dialect.messages(question.body.fields)


def explain(
    matcher: Matcher, recorded: Side, actual: Side, *, name: str, notes: Sequence[str]
) -> CassetteMismatchError:
    """`name` says which recording this is, and `notes` are the closing lines."""
    differences = _url_differences(recorded.key, actual.key)
    differences += [
        _difference(change, recorded.question, actual.question)
        for change in _changes(matcher, recorded, actual)
    ]
    if not differences and recorded.key != actual.key:
        kinds = recorded.question.body.kind, actual.question.body.kind
        differences = [Difference("$", *kinds)]
    if not differences:
        cause = "a request was made more often than it was recorded"
        lines = [f"This request equals {name}, but each recording answers once and it is used up."]
        return CassetteMismatchError("\n".join([*lines, *notes]), cause=cause)
    first, others = differences[0], differences[1:]
    old, new = _messages(recorded.question), _messages(actual.question)
    lines = [
        f"No recorded exchange matches this request. Compared with {name}:",
        f"First difference at {first.path}:",
        *describe(first),
    ]
    if others:
        more = f" and {len(others) - 3} more places" if len(others) > 3 else ""
        lines.append(f"Also at {', '.join(other.path for other in others[:3])}{more}.")
    cause = in_own_terms(first, old, new)
    if new:
        turns = sum(m.role == "assistant" != b.role for b, m in pairwise(new))
        lines.append(f"In short, step {turns + 1}: {cause}.")
    if hint := hint_for(differences, old, new):
        lines.append(hint)
    return CassetteMismatchError("\n".join([*lines, *notes]), differences, cause=cause)
