"""Give a replayed tool call the values that redaction took out, if the test itself holds them.

A model often copies a value from its prompt into a tool call. The recording cannot store the value,
so it stores where the run had it: in a request or in a variable. Replay reads it from there.

A place is written as the path of a text, a checksum of the redacted text, and then either "#2" for
the text's third placeholder or "@5:12" for characters that were not redacted. The place of a
credential ends with its number of words, as in " words=1".
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentic_test.cassette.call_log import AnsweredCalls, CallLog, CallRecord
from agentic_test.cassette.interactions import AnyRequest, HttpExchange, Interaction
from agentic_test.patching import copy_of_environment
from agentic_test.redaction.credentials import REDACTED
from agentic_test.redaction.redactor import Redactor
from agentic_test.redaction.responses import deep_copy
from agentic_test.redaction.streamed_text import Slot, find_texts
from agentic_test.redaction.values import Secrets
from agentic_test.wire.bodies import JsonBody, StreamBody
from agentic_test.wire.messages import Response

# Ours, and the usual forms of those that a `redact=` function writes.
_PLACEHOLDER = re.compile(r"\[[A-Za-z_]+\d*\]|<[A-Za-z_]+\d*>")
_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|\w+|\W")
# Some agents read their tool calls from the answer's text.
_ACTION = re.compile(r"```|Action Input|<(?:code|tool|function|invoke)|^\s*[{\[]\s*[\"{]")
_VARIABLE = "variable "
_WORDS = " words="
# A placeholder in a request matches none of these.
_BETWEEN_WORDS = re.compile(r"""[\s"'`\\,;&<>(){}/?#]|[^\x00-\x7f]""")
_MAX_PLACES = 4


class Sent(NamedTuple):
    """A request of this run, as it is stored and as it was made."""

    stored: AnyRequest
    actual: AnyRequest


def _slots(value: Any, path: str) -> Iterator[tuple[str, Slot]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if isinstance(value[key], str):
                yield f"{path}.{key}", (value, key)
            else:
                yield from _slots(value[key], f"{path}.{key}")


def _texts_of_request(request: AnyRequest) -> dict[str, str]:
    slots = _slots({"$": request.body.value}, "")
    return {path[1:]: holder[key] for path, (holder, key) in slots}


def _texts_of_answer(exchange: HttpExchange) -> dict[str, list[Slot]]:
    """The pieces of each text in a response, by the path of its first piece."""
    body = exchange.response.body
    if not isinstance(body, JsonBody | StreamBody):
        return {}
    slots = _slots(list(body.value) if isinstance(body, StreamBody) else body.value, "$")
    paths = {(id(holder), key): (path, (holder, key)) for path, (holder, key) in slots}
    texts = {}
    if isinstance(body, StreamBody):
        for pieces in find_texts(body.payloads, exchange.request.route.dialect.delta_fields):
            first, *_ = [paths.pop((id(holder), key)) for holder, key in pieces]
            texts[first[0]] = pieces
    return texts | {path: [slot] for path, slot in paths.values()}


def _joined(slots: list[Slot]) -> str:
    return "".join(holder[key] for holder, key in slots)


def _name(path: str, stored: str) -> str:
    return f"{path} {zlib.crc32(stored.encode(errors='replace')):08x}"


def _is_json(text: str) -> bool:
    return bool(re.match(r'\s*[{\[]\s*["{\[]', text))


def _aligned(stored: str, actual: str) -> Iterator[tuple[int, str]]:
    """The start of each placeholder in `stored`, and what `actual` has in its place."""
    # First the exact reading, in which only placeholders differ.
    changed = [found for found in _PLACEHOLDER.finditer(stored) if found[0] not in actual]
    starts = [found.start() for found in changed]
    between = [
        stored[start:end]
        for start, end in zip([0, *(f.end() for f in changed)], [*starts, None], strict=True)
    ]
    if (values := _split(actual, between)) is not None:
        yield from zip(starts, values, strict=True)
        return
    ours, theirs = _TOKEN.findall(stored), _TOKEN.findall(actual)  # A mask allows other changes.
    for kind, start, end, first, last in SequenceMatcher(None, ours, theirs).get_opcodes():
        if kind == "replace" and end == start + 1:
            yield sum(map(len, ours[:start])), "".join(theirs[first:last])


def filled_in(stored: str, redacted: str, real: str) -> str | None:
    """`stored` with the values that redaction has taken from `real`, or None if they do not fit."""
    values = [
        value for start, value in _aligned(redacted, real) if redacted.startswith(REDACTED, start)
    ]
    first, *rest = stored.split(REDACTED)
    if len(values) != len(rest):
        return None
    return first + "".join(value + text for value, text in zip(values, rest, strict=True))


def _split(text: str, between: list[str]) -> list[str] | None:
    """What a text has between these parts, or None if it is not made of them."""
    if len(between) < 2 or not (text.startswith(between[0]) and text.endswith(between[-1])):
        return None
    values, start, end = [], len(between[0]), len(text) - len(between[-1])
    for part in between[1:-1]:
        if not part or (found := text.find(part, start, end)) < 0:
            return None
        values.append(text[start:found])
        start = found + len(part)
    return [*values, text[start:end]]


def _hidden(path: str, stored: str, actual: str) -> dict[str, str]:
    """The value behind each placeholder of a text, by the placeholder's place."""
    if stored == actual or not (found := list(_PLACEHOLDER.finditer(stored))):
        return {}
    if all(stored.count(one) <= actual.count(one) for one in {one[0] for one in found}):
        return {}
    numbers, hidden = {one.start(): number for number, one in enumerate(found)}, {}
    for start, value in _aligned(stored, actual):
        if start in numbers and not _PLACEHOLDER.fullmatch(value):
            if _is_json(stored):
                with suppress(ValueError):
                    value = json.loads(f'"{value}"')
            hidden[f"{_name(path, stored)}#{numbers[start]}"] = value
    return hidden


def _texts_sent(requests: Sequence[Sent]) -> Iterator[tuple[str, str, str]]:
    """Each distinct text with its path, as stored and as sent. The last request comes first."""
    seen = set()
    for request in reversed(requests):
        actual = _texts_of_request(request.actual)
        for path, stored in _texts_of_request(request.stored).items():
            if (text := (path, stored, actual.get(path, stored))) not in seen:
                seen.add(text)
                yield text


def _places_of(value: str, requests: Sequence[Sent]) -> Iterator[str]:
    """Where this run holds a value."""
    as_word = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)")
    for path, stored, actual in _texts_sent(requests):
        yield from (place for place, one in _hidden(path, stored, actual).items() if one == value)
        if found := as_word.search(stored):
            yield f"{_name(path, stored)}@{found.start()}:{found.end()}"


def _matched(calls: Iterable[CallRecord]) -> list[Sent]:
    """The requests of some calls, each beside that of the recording which answered it."""
    return [Sent((call.recording or call).request, call.sent or call.request) for call in calls]


def _sent_until(last: CallRecord, log: CallLog, redactor: Redactor) -> list[Sent]:
    """The requests that replay will have seen by a call, as they are saved."""
    calls = log.calls[: log.calls.index(last) + 1]
    made = (call for call in calls if not call.is_inside_recorded_tool)
    return [Sent(call.request.redacted(redactor), call.sent or call.request) for call in made]


def with_held_values(
    call: CallRecord, stored: Interaction, log: CallLog, secrets: Secrets
) -> Interaction:
    """A call's redacted answer, with the places of the values that its tool calls lost."""
    live = call.outcome()
    if not (isinstance(stored, HttpExchange) and isinstance(live, HttpExchange)):
        return stored
    if stored.request.is_service_call or (call.replayed and not stored.held):
        return stored
    if call.replayed:  # Its request is saved anew, and may differ where a mask allows that.
        live = _restored(live, _matched(log.calls))
    # The answer may hold a secret that only a later call gave away.
    stored = stored.with_redacted_result(redactor := Redactor(secrets=secrets))
    if stored.response.body == live.response.body:
        return stored
    if not (reply := live.observed().reply):
        return stored
    calls = [holder[key] for _, (holder, key) in _slots([a.arguments for a in reply.asks], "")]
    if _ACTION.search(reply.text):
        calls.append(reply.text)
    live_texts, hidden = _texts_of_answer(live), dict[str, str]()
    for path, slots in _texts_of_answer(stored).items():
        hidden |= _hidden(path, _joined(slots), _joined(live_texts.get(path, slots)))
    needed = {value for value in hidden.values() if value and any(value in one for one in calls)}
    if not needed:
        return stored
    places, requests = {}, _sent_until(call, log, redactor)
    for value in needed:
        variables = sorted(
            _VARIABLE + name for name, one in copy_of_environment().items() if one == value
        )
        found = list(dict.fromkeys(_places_of(value, requests)))[:_MAX_PLACES]
        ending = ""
        if secrets.scrub_known(value) == REDACTED:
            ending = f"{_WORDS}{_count_words(value)}"
        places[value] = tuple(place + ending for place in (*found, *variables[:_MAX_PLACES]))
    held = {place: places[value] for place, value in hidden.items() if places.get(value)}
    return replace(stored, held=stored.held | held)


def _count_words(value: str) -> int:
    return len(_BETWEEN_WORDS.split(value))


def held_credentials(recordings: Iterable[Interaction], request: AnyRequest) -> Iterator[str]:
    """The credentials that only the recordings show to be such, and that matching would miss."""
    for recording in recordings:
        held = recording.held.values() if isinstance(recording, HttpExchange) else ()
        for place in {place for places in held for place in places}:
            words = place.partition(_WORDS)[2]
            if words and (words != "1" or place.startswith(_VARIABLE)):
                value = _read([place], [Sent(recording.request, request)])
                if value and str(_count_words(value)) == words:
                    yield value


def _read(places: Iterable[str], requests: Sequence[Sent]) -> str | None:
    """The value in the first of some places that has one in this run."""
    for place in (one.partition(_WORDS)[0] for one in places):
        if place.startswith(_VARIABLE):
            if value := os.environ.get(place.removeprefix(_VARIABLE)):
                return value
            continue
        for path, stored, actual in _texts_sent(requests):
            if not (place.startswith(path) and place.startswith(name := _name(path, stored))):
                continue
            if span := re.fullmatch(r"@(\d+):(\d+)", place.removeprefix(name)):
                return stored[int(span[1]) : int(span[2])]
            if value := _hidden(path, stored, actual).get(place):
                return value
    return None


def _put(slots: list[Slot], start: int, end: int, value: str) -> None:
    """Replace a part of a text that may be spread over several pieces."""
    for holder, key in slots:
        piece = holder[key]
        if start < len(piece) and end > 0:
            holder[key], value = piece[: max(start, 0)] + value + piece[end:], ""
        start, end = start - len(piece), end - len(piece)


def restored(recording: HttpExchange, calls: Iterable[CallRecord]) -> Response:
    """A recording's response, with the values that this run's calls and variables hold."""
    return _restored(recording, _matched(calls)).response


def with_current_paths(
    recording: HttpExchange, request: AnyRequest, masks: Iterable[re.Pattern[str]]
) -> Response:
    """A recording's response, in which each masked path of its request is that of this run.

    A tool that really runs would otherwise work in the temporary folder of the recording run.
    """
    recorded, moved = _texts_of_request(recording.request), dict[str, str]()
    for place, text in _texts_of_request(request).items():
        for mask in masks if recorded.get(place, text) != text else ():
            pairs = zip(mask.finditer(recorded[place]), mask.finditer(text), strict=False)
            moved |= {a[0]: b[0] for a, b in pairs if a[0] != b[0] and os.path.isabs(b[0])}
    if not moved:
        return recording.response
    old_paths = "|".join(map(re.escape, sorted(moved, key=len, reverse=True)))
    exchange = _copy(recording)
    for slots in _texts_of_answer(exchange).values():
        text = _joined(slots)
        for found in reversed(list(re.finditer(rf"(?:{old_paths})(?!\w)", text))):
            path = moved[found[0]]
            _put(slots, *found.span(), json.dumps(path)[1:-1] if _is_json(text) else path)
    return exchange.response


def _copy(exchange: HttpExchange) -> HttpExchange:
    body = exchange.response.body
    if isinstance(body, StreamBody):
        body = replace(body, events=deep_copy(list(body.events)))
    elif isinstance(body, JsonBody):
        body = JsonBody(deep_copy(body.value))
    return replace(exchange, response=replace(exchange.response, body=body))


def _restored(exchange: HttpExchange, requests: Sequence[Sent]) -> HttpExchange:
    exchange = _copy(exchange)
    values = {places: _read(places, requests) for places in set(exchange.held.values())}
    for path, slots in _texts_of_answer(exchange).items():
        text = _joined(slots)
        for number, found in reversed(list(enumerate(_PLACEHOLDER.finditer(text)))):
            if value := values.get(exchange.held.get(f"{_name(path, text)}#{number}", ())):
                if _is_json(text):
                    value = json.dumps(value, ensure_ascii=False)[1:-1]
                _put(slots, *found.span(), value)
    return exchange


def tools_given_placeholders(calls: AnsweredCalls, log: CallLog, secrets: Secrets) -> set[str]:
    """The tools whose arguments will differ in replay, because the test does not hold a value."""
    names = set[str]()
    for call, answer in calls:
        live = call.outcome()
        if not (isinstance(live, HttpExchange) and isinstance(answer, HttpExchange)):
            continue
        if live.request.is_service_call or live.response.body == answer.response.body:
            continue
        stored = with_held_values(call, answer, log, secrets)
        if isinstance(stored, HttpExchange) and stored.held:
            answer = _restored(stored, _sent_until(call, log, Redactor(secrets=secrets)))
        if (before := live.observed().reply) and (after := answer.observed().reply):
            pairs = zip(before.asks, after.asks, strict=False)
            names.update(old.name for old, new in pairs if old != new)
    return names
