"""Count what one cassette did, for the summary at the end of a run."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from agentic_test.cassette.call_record import CallRecord, Lost
from agentic_test.cassette.interactions import HttpExchange, Interaction
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.project.run_stats import CassetteStats, first_difference
from agentic_test.wire.bodies import StreamBody

# Providers report tokens in the first or the last events of a stream, so only these are read.
_EVENTS_AT_EACH_END = 4


def stats_of(
    path: Path,
    calls: Sequence[tuple[CallRecord, Interaction | Lost]],
    recorded: int,
    error: CassetteError | None,
) -> CassetteStats:
    """The figures of a closed cassette, given each call with its outcome."""
    answered = [(call, outcome) for call, outcome in calls if not isinstance(outcome, Lost)]
    replayed = [outcome for call, outcome in answered if call.replayed]
    live = [outcome for call, outcome in answered if not call.replayed]
    return CassetteStats(
        path=str(path),
        replayed=len(replayed),
        recorded=recorded,
        live=len(live),
        tokens_saved=_tokens(replayed),
        tokens_spent=_tokens(live),
        cause=error.cause if isinstance(error, CassetteMismatchError) else "",
        difference=first_difference(str(error)),
    )


def _tokens(interactions: Iterable[Interaction]) -> int:
    exchanges = (item for item in interactions if isinstance(item, HttpExchange))
    replies = (_without_middle_events(exchange).observed().reply for exchange in exchanges)
    return sum(reply.usage.total_tokens for reply in replies if reply and reply.usage)


def _without_middle_events(exchange: HttpExchange) -> HttpExchange:
    body, keep = exchange.response.body, _EVENTS_AT_EACH_END
    if not isinstance(body, StreamBody) or len(body.events) <= 2 * keep:
        return exchange
    ends = replace(body, events=[*body.events[:keep], *body.events[-keep:]])
    return replace(exchange, response=replace(exchange.response, body=ends))
