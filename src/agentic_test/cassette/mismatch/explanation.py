"""Say why a request missed, and what to do about it."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from agentic_test.cassette.attached import Attached, FileFinder
from agentic_test.cassette.interactions import AnyRequest, Invocation
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Key, Matcher, canonical
from agentic_test.cassette.mismatch.closest import closest
from agentic_test.cassette.mismatch.differences import Change, changes, json_path, value_at
from agentic_test.cassette.mismatch.remedies import mask_advice, run_tools_advice
from agentic_test.dialects.base import Dialect
from agentic_test.dialects.conversation import Message
from agentic_test.errors import CassetteMismatchError, Difference
from agentic_test.redaction.redactor import Redactor
from agentic_test.text import shared_length, window
from agentic_test.wire.encoded_files import encoded_file
from agentic_test.wire.jsontext import NOT_JSON, parse

_WIDTH = 160
_CONTEXT = 40
_SUBJECTS = {
    "system": "the system prompt",
    "user": "the user's message",
    "assistant": "an earlier reply",
}


class Side(NamedTuple):
    """One of the two requests that are compared, with its key."""

    request: AnyRequest
    key: Key


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    # JSON escapes the ASCII control codes. These are the others that a terminal would obey.
    return re.sub("[\x7f-\x9f\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _shown(value: Any) -> Any:
    """A value in which a few words stand for each image or other file."""
    if isinstance(value, dict):
        return {key: _shown(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shown, value))
    if not (isinstance(value, str) and (file := encoded_file(value))):
        return value
    is_word = value.isalpha() or value.islower() or value.isdigit()  # It is valid Base64 too.
    if file.prefix or (len(value) > _WIDTH and not is_word):
        return file.summary
    return value


def _changed_file(recorded: Side, actual: Side, found: Sequence[Change]) -> Attached | None:
    """The first file of the actual request that has another content in the recorded one."""
    old, new = (list(FileFinder().files_in(side.request)) for side in (recorded, actual))
    for change in found:
        before = [file.summary for file in old if file.steps == change.old]
        for file in new:
            if change.kind == "changed" and file.steps == change.new and file.summary not in before:
                return file
    return None


def _value_lines(difference: Difference) -> list[str]:
    """Both values, shortened to the part around their first difference."""
    old, new = _quoted(_shown(difference.recorded)), _quoted(_shown(difference.actual))
    if old == new:  # One file is spelled in two ways.
        old, new = _quoted(difference.recorded), _quoted(difference.actual)
    start = 0
    if max(len(old), len(new)) > _WIDTH:
        start = max(shared_length(old, new) - _CONTEXT, 0)
    old = "(absent)" if difference.kind == "added" else window(old, _WIDTH, start)
    new = "(absent)" if difference.kind == "removed" else window(new, _WIDTH, start)
    return [f"  recorded: {old}", f"  actual:   {new}"]


def _texts(difference: Difference) -> tuple[str, str, str]:
    """The path and both values as whole texts. A side that is absent is empty."""
    values = [_shown(difference.recorded), _shown(difference.actual)]
    if values[0] == values[1]:  # One file is spelled in two ways.
        values = [difference.recorded, difference.actual]
    if not all(isinstance(value, str) for value in values):
        values = [_with_line_breaks(value) for value in values]
    old = "" if difference.kind == "added" else values[0]
    new = "" if difference.kind == "removed" else values[1]
    return difference.path, old, new


def _with_line_breaks(value: Any) -> str:
    """A value as JSON, apart from the line breaks in its texts, which are not escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return re.sub(r"\\.", lambda escape: escape[0].replace("\\n", "\n"), text)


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


def _unseen_difference(recorded: Key, actual: Key, name: str) -> tuple[str, str]:
    """The cause and the first line of a miss in which all the compared parts are equal."""
    opening = "No recorded exchange matches this request."
    if recorded == actual:
        return (
            "a request was made more often than it was recorded",
            f"This request equals {name}, but each recording answers once and it is used up.",
        )
    if mended := [rule for rule in recorded.broken_rules if rule not in actual.broken_rules]:
        return (
            "the request keeps a rule that its recording broke",
            f"{opening} It keeps a rule that {name} broke: {mended[0]}.",
        )
    return (
        "the thinking that is sent back changed",
        f"{opening} It differs from {name} only where matching usually does not look, in a part "
        "that the provider checks.",
    )


def explain(
    matcher: Matcher,
    recorded: Side,
    actual: Side,
    *,
    name: str,
    notes: Sequence[str],
    redactor: Redactor | None = None,
) -> CassetteMismatchError:
    """The error that compares two requests. `name` is the recording's, and `notes` come last."""
    found, sent_keys = _changes(matcher, recorded, actual), (recorded.key, actual.key)
    # The paths are those of the requests as they were sent, unless spelling adds differences.
    old_form, new_form = (matcher.respelled(side.request) for side in (recorded, actual))
    if len(found) > 1 and (old_form, new_form) != (recorded.request, actual.request):
        respelled = [Side(form, matcher.key(form)) for form in (old_form, new_form)]
        if 0 < len(fewer := _changes(matcher, *respelled)) < len(found):
            found, (recorded, actual) = fewer, respelled
    differences = _url_differences(recorded.key, actual.key)
    differences += [_difference(change, recorded.request, actual.request) for change in found]
    if not differences and recorded.key.kind != actual.key.kind:
        differences = [Difference("$", recorded.key.kind, actual.key.kind)]
    broken = _broken_rules(*sent_keys)
    rejection = [f"The provider would reject this request: {rule}." for rule in broken]
    if not differences:
        cause, line = _unseen_difference(*sent_keys, name)
        if broken:
            cause = f"the provider would reject the request: {broken[0]}"
        return CassetteMismatchError("\n".join([line, *rejection, *notes]), cause=cause)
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
    masked = first._replace(
        recorded=matcher.masked(first.recorded), actual=matcher.masked(first.actual)
    )
    cause = _cause(masked, old, new, actual.request.route.dialect)
    if file := _changed_file(recorded, actual, found):
        named = file.name and f"the file {window(_quoted(file.name), _WIDTH, 0)}"
        cause = f"{named or 'an image or file'} changed at {json_path(file.steps)}"
    if broken:
        cause = f"the provider would reject the request: {broken[0]}"
        lines += rejection
    elif isinstance(call := actual.request, Invocation) and call.method != "CALL":
        cause = f"the call of `{call.name}` changed at {first.path}"
        lines.append(f"In short: {cause}.")
    elif file and not new:
        lines.append(f"In short: {cause}.")
    elif new:
        turns = sum(m.role == "assistant" != b.role for b, m in pairwise(new))
        lines.append(f"In short, step {turns + 1}: {cause}.")
    if not broken:
        lines += _hints(matcher, recorded, actual, found, redactor or Redactor(), bool(file))
    texts = list(map(_texts, differences))
    return CassetteMismatchError("\n".join([*lines, *notes]), differences, cause=cause, texts=texts)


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
    recorded_operations = {key.operation for key in index.keys}
    is_new = request.route.operation not in recorded_operations
    if is_new and isinstance(request, Invocation) and request.method != "CALL":
        what = "the tool" if request.method == "TOOL" else "the MCP request"
        opening = f"No recording matches this call: {name} holds no call of {what} {request.name}."
        return CassetteMismatchError(
            f"{opening}\n{remedy}", cause=f"a new call of `{request.name}`"
        )
    if (operation := request.route.inferred) and operation not in recorded_operations:
        return CassetteMismatchError(
            f"No recorded exchange matches this request: {name} holds no {operation}. It counts as "
            f"a model call because of its body. If it is not one, add its URL to exclude=.\n"
            f"{remedy}",
            cause="a new model call",
        )
    notes = []
    if not index.unused():
        notes.append("Every recording is used: this run makes more calls than were recorded.")
    if incomplete:
        notes.append("The cassette is incomplete: the run that recorded it did not finish.")
    if redactor.unstable:
        notes.append("redact= changes its own output; redacting twice must equal once.")
    key = index.matcher.key(request)
    number = closest(key, index.keys, index.hidden, index.used)
    # A file that was written by hand, or by an older release, may hold what is now redacted.
    again = Redactor(secrets=redactor.secrets) if redactor.unstable else redactor
    recorded = index.recordings[number].request.redacted(again)
    sides = Side(recorded, index.matcher.key(recorded)), Side(request, key)
    title = f"recording #{number} of {name}"
    return explain(index.matcher, *sides, name=title, notes=[*notes, remedy], redactor=again)


def _unordered(value: Any) -> Any:
    """A form of the value that ignores the order of its items."""
    if isinstance(value, str):
        if (parsed := parse(value)) is not NOT_JSON and isinstance(parsed, dict | list):
            return _unordered(parsed)
        return sorted(part.strip() for part in re.split(r"[,\n\[\]{}()]", value))
    if isinstance(value, dict):
        return {key: _unordered(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return sorted(map(_unordered, value), key=canonical)
    return value


def _broken_rules(recorded: Key, actual: Key) -> list[str]:
    """The provider's rules that the request breaks and the recording keeps."""
    broken = [rule for rule in actual.broken_rules if rule not in recorded.broken_rules]
    old, new = recorded.signed, actual.signed
    # Other thinking with another signature may well be valid. It is an ordinary difference.
    is_altered = any(
        signature == other_signature or (said and said == other_said)
        for said, signature in set(old) - set(new)
        for other_said, other_signature in set(new) - set(old)
    )
    if is_altered or (old != new and sorted(old) == sorted(new)):
        broken.append("thinking must be sent back unchanged and in order, with its signature")
    return broken


def _hints(
    matcher: Matcher,
    recorded: Side,
    actual: Side,
    found: Sequence[Change],
    redactor: Redactor,
    has_other_file: bool,
) -> Iterator[str]:
    """The remedies for values that are new on each run, where recording again cannot help."""
    old, new = _messages(matcher, recorded.request), _messages(matcher, actual.request)
    results = [[r.value for m in side for r in m.results] for side in (old, new)]
    if results[0] != results[1]:
        reordered = [list(map(_unordered, side)) for side in results]
        if reordered[0] == reordered[1]:
            yield "Only the order inside a tool result changed. Have the tool sort what it returns."
            return
    advice = None
    if not has_other_file:  # With a mask for it, any other file would get this one's answer.
        advice = mask_advice(matcher, recorded.request, actual.request, found, redactor)
    if advice:
        yield advice
    if tools := _tools_with_other_results(old, new):
        yield run_tools_advice(tools, matcher.options, has_mask=bool(advice))


def _tools_with_other_results(old: list[Message], new: list[Message]) -> list[str]:
    """The tools that were asked the same as in the recording, and gave another result."""
    old_asks, new_asks = ([ask for m in side for ask in m.asks] for side in (old, new))
    if [(a.name, a.arguments) for a in old_asks] != [(a.name, a.arguments) for a in new_asks]:
        return []
    names = {ask.id: ask.name for ask in new_asks}
    before, after = ([result for m in side for result in m.results] for side in (old, new))
    changed = (now for was, now in zip(before, after, strict=False) if was.value != now.value)
    return list(dict.fromkeys(now.name or names.get(now.id) or "*" for now in changed))


def _cause(first: Difference, old: list[Message], new: list[Message], dialect: Dialect) -> str:
    """What changed, in a few words. Tests that miss for the same reason get the same words."""
    where = f"at {first.path}"
    if first.path.startswith(tuple(f"$.{field}" for field in dialect.tool_fields)):
        return f"the tools changed {where}"
    names = {call.id: call.name for message in new for call in message.asks}
    if len(old) != len(new):
        return f"a message was {'added' if len(new) > len(old) else 'removed'} {where}"
    for before, after in zip(old, new, strict=True):
        for was, now in zip(before.results, after.results, strict=False):
            if change := next(iter(changes(was.value, now.value)), None):
                if change.steps:
                    where = f"at {json_path(change.steps)}"
                if name := now.name or names.get(now.id):
                    return f"the result of `{name}` changed {where}"
                return f"the result of a tool changed {where}"
        if before.text != after.text and _lies_within(first, before.text, after.text):
            return f"{_SUBJECTS.get(after.role, 'a message')} changed {where}"
    return f"the request changed {where}"


def _lies_within(difference: Difference, before: str, after: str) -> bool:
    """Whether the difference could be in these two texts."""
    texts = difference.recorded, difference.actual
    return not all(isinstance(t, str) for t in texts) or (texts[0] in before and texts[1] in after)
