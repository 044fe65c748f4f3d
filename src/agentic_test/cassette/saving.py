"""What a run leaves on disk, and what its author should be told about it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentic_test.cassette.interactions import Contents, Exchange
from agentic_test.cassette.matching.keys import Key
from agentic_test.cassette.recorder import Deck, Play
from agentic_test.cassette.redaction.redactor import Cleaner
from agentic_test.cassette.storage.ordering import Timed, in_stable_order
from agentic_test.dialects.failures import response_of
from agentic_test.files import shown
from agentic_test.trace.model import Sighting
from agentic_test.wire.scope import tick


@dataclass(slots=True)
class Saved:
    recorded: int = 0
    warnings: list[str] = field(default_factory=list)


def lost_calls(deck: Deck) -> list[str]:
    """Why each call failed that no retry made good."""
    lost: dict[Key, str] = {}
    for play in list(deck.plays):
        if play.number is None and isinstance(failure := deck.exchange_of(play), str):
            lost[deck.matcher.key(play.question)] = failure
        else:
            lost.pop(deck.matcher.key(play.question), None)
    return list(lost.values())


def _redacted_arguments(deck: Deck, play: Play, exchange: Exchange) -> Iterator[str]:
    route = play.question.route
    live = response_of(play.outcome, route.dialect)
    if live and live.body != exchange.response.body:
        before, after = Sighting(route, play.question.body, live).reply, exchange.sighting().reply
        if before and after:
            yield from (a.name for a, b in zip(before.asks, after.asks, strict=False) if a != b)


def _redaction_warnings(deck: Deck, new: list[tuple[Play, Exchange]]) -> Iterator[str]:
    if deck.cleaner.unstable:
        yield (
            f"redact= is not idempotent in {deck.name}: redacting twice must equal redacting "
            "once, because replayed answers come back as history and would no longer match."
        )
    if tools := sorted({n for pair in new for n in _redacted_arguments(deck, *pair)}):
        yield (
            f"Redaction changed the arguments of a call to {', '.join(tools)} in {deck.name}. "
            "On replay the tool gets the redacted arguments."
        )


def _scrubbed_again(deck: Deck, exchanges: list[Exchange]) -> list[Exchange]:
    """A credential may first be seen after a call that mentions it."""
    cleaner = Cleaner(secrets=deck.cleaner.secrets)
    responses = [cleaner.response(e.response, e.request) for e in exchanges]
    return [
        Exchange(cleaner.request(exchange.request), response, exchange.purpose)
        for exchange, response in zip(exchanges, responses, strict=True)
    ]


def _merged(deck: Deck, ours: Contents, theirs: Contents) -> Contents:
    have = Counter(deck.matcher.key(exchange.request) for exchange in ours.exchanges)
    have |= Counter(deck.recordings.keys)  # What this run dropped stays dropped.
    extra = []
    for exchange in theirs.exchanges:
        have[key := deck.matcher.key(exchange.request)] -= 1
        if have[key] < 0:
            extra.append(exchange)
    return Contents(extra + ours.exchanges, ours.incomplete or theirs.incomplete)


def save(deck: Deck, *, clean: bool, even_empty: bool = False) -> Saved:
    """`clean` says that the run got to its end."""
    storage, stored, saved = deck.storage, deck.stored, Saved()
    target = shown(storage.target)
    if not deck.plays and not even_empty:
        if clean:
            seen = [deck.cleaner.text(url) for url in deck.passed_by]
            others = f"These passed by: {', '.join(seen)}. Add any with include=." if seen else ""
            problem = f"No model call was seen, so {target} was not written. {others}"
            saved.warnings.append(problem.strip())
        return saved
    lost = lost_calls(deck)
    whole = clean and not lost
    pairs = [(p, e) for p in list(deck.plays) if isinstance(e := deck.exchange_of(p), Exchange)]
    new = [(play, exchange) for play, exchange in pairs if play.number is None]
    unused = [deck.recordings.exchanges[number] for number in deck.recordings.unused()]
    resumes = stored is not None and stored.incomplete
    keeps_earlier = not whole and not resumes and storage.source.exists()
    if lost and clean:
        outcome = (
            "was left as it was"
            if keeps_earlier
            else "is incomplete"
            if pairs
            else "was not written"
        )
        saved.warnings.append(
            f"A call ended in {lost[0]}, which is never recorded: {target} {outcome}."
        )
    changed = bool(new) or (whole and (stored is None or resumes or bool(unused)))
    if keeps_earlier or not changed:
        return saved
    now = tick()
    timed = [
        Timed(
            exchange,
            deck.matcher.key(play.question),
            play.timing,
            play.outcome.started,
            play.outcome.ended or now,
        )
        for play, exchange in pairs
    ]
    exchanges = _scrubbed_again(deck, in_stable_order(timed) + ([] if whole else unused))
    contents = Contents(exchanges, incomplete=not whole)
    storage.save(contents, lambda theirs: _merged(deck, contents, theirs))
    saved.recorded = len(new)
    saved.warnings += _redaction_warnings(deck, new)
    if storage.source != storage.target:
        saved.warnings.append(
            f"Recorded to {target}, which is used from now on. {shown(storage.given)} is vcrpy's "
            "and was left as it was."
        )
    return saved
