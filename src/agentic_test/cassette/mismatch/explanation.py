"""Say why a request missed, and what to do about it."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from agentic_test.cassette.interactions import AnyRequest, Invocation
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.mismatch.causes import describe_cause, hint_for
from agentic_test.cassette.mismatch.closest import closest
from agentic_test.cassette.mismatch.differences import Change, changes, json_path, value_at
from agentic_test.dialects.conversation import Message
from agentic_test.errors import CassetteMismatchError, Difference
from agentic_test.redaction.redactor import Redactor
from agentic_test.text import shared_length

_WIDTH = 160
_CONTEXT = 40


class Side(NamedTuple):
    """One of the two requests that are compared, with its key."""

    request: AnyRequest
    key: Key


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # JSON escapes the ASCII control codes. These are the others that a terminal would obey.
    return re.sub("[\x7f-\x9f\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _windows(old: Any, new: Any) -> tuple[str, str]:
    """Both values, shortened to the part around their first difference."""
    one, other = _quoted(old), _quoted(new)
    start = 0
    if max(len(one), len(other)) > _WIDTH:
        start = max(shared_length(one, other) - _CONTEXT, 0)

    def window(text: str) -> str:
        end = start + _WIDTH
        return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")

    return window(one), window(other)


def _value_lines(difference: Difference) -> list[str]:
    old, new = _windows(difference.recorded, difference.actual)
    return [
        f"  recorded: {'(absent)' if difference.kind == 'added' else old}",
        f"  actual:   {'(absent)' if difference.kind == 'removed' else new}",
    ]


def _difference(change: Change, recorded: AnyRequest, actual: AnyRequest) -> Difference:
    return Difference(
        json_path(change.steps),
        None if change.kind == "added" else value_at(recorded.body.value, change.old),
        None if change.kind == "removed" else value_at(actual.body.value, change.new),
        change.kind,
    )


def _changes(matcher: Matcher, recorded: Side, actual: Side) -> list[Change]:
    # Ids are numbered by position, so they are compared only when nothing else has moved.
    found = changes(*(matcher.normal_form(side.request) for side in (recorded, actual)))
    if found or recorded.key.ids == actual.key.ids:
        return found
    old, new = (matcher.normal_form(side.request, side.key.ids) for side in (recorded, actual))
    return changes(old, new, same_shape=True)


def _url_differences(recorded: Key, actual: Key) -> list[Difference]:
    pairs = {
        f"url.{part}": (getattr(recorded, part), getattr(actual, part))
        for part in ("dialect", "operation", "model", "query")
    }
    old, new = dict(recorded.headers), dict(actual.headers)
    pairs |= {f"headers.{name}": (old.get(name), new.get(name)) for name in sorted(old | new)}
    return [Difference(path, *pair) for path, pair in pairs.items() if pair[0] != pair[1]]


def _messages(matcher: Matcher, request: AnyRequest) -> list[Message]:
    """The conversation without what is masked or ignored, which is never the cause of a miss."""
    return request.route.dialect.messages(matcher.without_masked(request))


def explain(
    matcher: Matcher, recorded: Side, actual: Side, *, name: str, notes: Sequence[str]
) -> CassetteMismatchError:
    """The error that compares two requests. `name` names the recording, and `notes` end the
    message.
    """
    found = _changes(matcher, recorded, actual)
    # The paths are those of the requests as they were sent, unless spelling adds differences.
    old_form, new_form = (matcher.respelled(side.request) for side in (recorded, actual))
    if len(found) > 1 and (old_form, new_form) != (recorded.request, actual.request):
        respelled = [Side(form, matcher.key(form)) for form in (old_form, new_form)]
        if 0 < len(fewer := _changes(matcher, *respelled)) < len(found):
            found, (recorded, actual) = fewer, respelled
    differences = _url_differences(recorded.key, actual.key)
    differences += [_difference(change, recorded.request, actual.request) for change in found]
    if not differences and recorded.key != actual.key:
        kinds = recorded.request.body.kind, actual.request.body.kind
        differences = [Difference("$", *kinds)]
    if not differences:
        cause = "a request was made more often than it was recorded"
        lines = [f"This request equals {name}, but each recording answers once and it is used up."]
        return CassetteMismatchError("\n".join([*lines, *notes]), cause=cause)
    first, others = differences[0], differences[1:]
    old, new = _messages(matcher, recorded.request), _messages(matcher, actual.request)
    lines = [
        f"No recorded exchange matches this request. Compared with {name}:",
        f"First difference at {first.path}:",
        *_value_lines(first),
    ]
    if others:
        more = f" and {len(others) - 3} more places" if len(others) > 3 else ""
        lines.append(f"Also at {', '.join(other.path for other in others[:3])}{more}.")
    masked = [
        d._replace(recorded=matcher.masked(d.recorded), actual=matcher.masked(d.actual))
        for d in differences
    ]
    cause = describe_cause(masked[0], old, new, actual.request.route.dialect)
    if isinstance(call := actual.request, Invocation) and call.method != "CALL":
        cause = f"the call of `{call.name}` changed at {first.path}"
        lines.append(f"In short: {cause}.")
    elif new:
        turns = sum(m.role == "assistant" != b.role for b, m in pairwise(new))
        lines.append(f"In short, step {turns + 1}: {cause}.")
    if hint := hint_for(masked, old, new):
        lines.append(hint)
    return CassetteMismatchError("\n".join([*lines, *notes]), differences, cause=cause)


def explain_miss(
    request: AnyRequest,
    index: RecordingIndex,
    redactor: Redactor,
    *,
    name: str,
    incomplete: bool,
    command: str,
) -> CassetteMismatchError:
    """The error for a redacted request that matches no recording of the cassette `name`."""
    remedy = f"If the change is intended, record the cassette again: {command}"
    if not index.recordings:
        opening = f"No recorded exchange matches this request: {name} holds no call."
        return CassetteMismatchError(f"{opening}\n{remedy}", cause="a new model call")
    notes = []
    if (
        isinstance(request, Invocation)
        and request.method != "CALL"
        and all(key.operation != request.route.operation for key in index.keys)
    ):
        what = "the tool" if request.method == "TOOL" else "the MCP request"
        opening = f"No recording matches this call: {name} holds no call of {what} {request.name}."
        return CassetteMismatchError(
            f"{opening}\n{remedy}", cause=f"a new call of `{request.name}`"
        )
    if (operation := request.route.inferred) and all(
        key.operation != operation for key in index.keys
    ):
        return CassetteMismatchError(
            f"No recorded exchange matches this request: {name} holds no {operation}. It counts as "
            f"a model call because of its body. If it is not one, add its URL to exclude=.\n"
            f"{remedy}",
            cause="a new model call",
        )
    if not index.unused():
        notes.append("Every recording is used: this run makes more calls than were recorded.")
    if incomplete:
        notes.append("The cassette is incomplete: the run that recorded it did not finish.")
    if redactor.unstable:
        notes.append("redact= changes its own output; redacting twice must equal once.")
    key = index.matcher.key(request)
    number = closest(key, index.keys, index.used)
    # A file that was written by hand, or by an older release, may hold what is now redacted.
    again = Redactor(secrets=redactor.secrets) if redactor.unstable else redactor
    recorded = index.recordings[number].request.redacted(again)
    sides = Side(recorded, index.matcher.key(recorded)), Side(request, key)
    title = f"recording #{number} of {name}"
    return explain(index.matcher, *sides, name=title, notes=[*notes, remedy])
