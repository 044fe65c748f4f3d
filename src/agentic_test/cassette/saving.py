"""What a run leaves on disk, and what its author should be told about it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentic_test.cassette.interactions import Contents, HttpExchange
from agentic_test.cassette.matching.keys import Key
from agentic_test.cassette.recorder import CallRecord, Recorder
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.cassette.storage.ordering import Timed, in_stable_order
from agentic_test.dialects.failures import response_of
from agentic_test.files import shown
from agentic_test.trace.model import ObservedCall
from agentic_test.wire.scope import tick


@dataclass(slots=True)
class Saved:
    recorded: int = 0
    warnings: list[str] = field(default_factory=list)


def lost_calls(recorder: Recorder) -> list[str]:
    """Why each call failed that no retry made good."""
    lost: dict[Key, str] = {}
    for play in list(recorder.plays):
        if play.number is None and isinstance(failure := recorder.exchange_of(play), str):
            lost[recorder.matcher.key(play.question)] = failure
        else:
            lost.pop(recorder.matcher.key(play.question), None)
    return list(lost.values())


def _redacted_arguments(
    recorder: Recorder, play: CallRecord, exchange: HttpExchange
) -> Iterator[str]:
    route = play.question.route
    live = response_of(play.collector, route.dialect)
    if live and live.body != exchange.response.body:
        before, after = (
            ObservedCall(route, play.question.body, live).reply,
            exchange.observed().reply,
        )
        if before and after:
            yield from (a.name for a, b in zip(before.asks, after.asks, strict=False) if a != b)


def _redaction_warnings(
    recorder: Recorder, new: list[tuple[CallRecord, HttpExchange]]
) -> Iterator[str]:
    if recorder.redactor.unstable:
        yield (
            f"redact= is not idempotent in {recorder.name}: redacting twice must equal redacting "
            "once, because replayed answers come back as history and would no longer match."
        )
    if tools := sorted({n for pair in new for n in _redacted_arguments(recorder, *pair)}):
        yield (
            f"Redaction changed the arguments of a call to {', '.join(tools)} in {recorder.name}. "
            "On replay the tool gets the redacted arguments."
        )


def _scrubbed_again(recorder: Recorder, exchanges: list[HttpExchange]) -> list[HttpExchange]:
    """A credential may first be seen after a call that mentions it."""
    redactor = Redactor(secrets=recorder.redactor.secrets)
    responses = [redactor.response(e.response, e.request) for e in exchanges]
    return [
        HttpExchange(redactor.request(exchange.request), response, exchange.purpose)
        for exchange, response in zip(exchanges, responses, strict=True)
    ]


def _merged(recorder: Recorder, ours: Contents, theirs: Contents) -> Contents:
    have = Counter(recorder.matcher.key(exchange.request) for exchange in ours.exchanges)
    have |= Counter(recorder.recordings.keys)  # What this run dropped stays dropped.
    extra = []
    for exchange in theirs.exchanges:
        have[key := recorder.matcher.key(exchange.request)] -= 1
        if have[key] < 0:
            extra.append(exchange)
    return Contents(extra + ours.exchanges, ours.incomplete or theirs.incomplete)


def save(recorder: Recorder, *, clean: bool, even_empty: bool = False) -> Saved:
    """`clean` says that the run got to its end."""
    storage, stored, saved = recorder.storage, recorder.stored, Saved()
    target = shown(storage.target)
    if not recorder.plays and not even_empty:
        if clean:
            seen = [recorder.redactor.text(url) for url in recorder.passed_by]
            others = f"These passed by: {', '.join(seen)}. Add any with include=." if seen else ""
            problem = f"No model call was seen, so {target} was not written. {others}"
            saved.warnings.append(problem.strip())
        return saved
    lost = lost_calls(recorder)
    whole = clean and not lost
    pairs = [
        (p, e)
        for p in list(recorder.plays)
        if isinstance(e := recorder.exchange_of(p), HttpExchange)
    ]
    new = [(play, exchange) for play, exchange in pairs if play.number is None]
    unused = [recorder.recordings.exchanges[number] for number in recorder.recordings.unused()]
    resumes = stored is not None and stored.incomplete
    keeps_earlier = not whole and not resumes and storage.source.exists()
    if lost and clean:
        collector = (
            "was left as it was"
            if keeps_earlier
            else "is incomplete"
            if pairs
            else "was not written"
        )
        saved.warnings.append(
            f"A call ended in {lost[0]}, which is never recorded: {target} {collector}."
        )
    changed = bool(new) or (whole and (stored is None or resumes or bool(unused)))
    if keeps_earlier or not changed:
        return saved
    now = tick()
    timed = [
        Timed(
            exchange,
            recorder.matcher.key(play.question),
            play.timing,
            play.collector.started,
            play.collector.ended or now,
        )
        for play, exchange in pairs
    ]
    exchanges = _scrubbed_again(recorder, in_stable_order(timed) + ([] if whole else unused))
    contents = Contents(exchanges, incomplete=not whole)
    storage.save(contents, lambda theirs: _merged(recorder, contents, theirs))
    saved.recorded = len(new)
    saved.warnings += _redaction_warnings(recorder, new)
    if storage.source != storage.target:
        saved.warnings.append(
            f"Recorded to {target}, which is used from now on. {shown(storage.given)} is vcrpy's "
            "and was left as it was."
        )
    return saved
