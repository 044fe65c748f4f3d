"""Find the recorded generations that can be sent again."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentic_test.api.reading import read_file
from agentic_test.cassette.interactions import HttpExchange, RecordedRequest
from agentic_test.cassette.storage import upkeep
from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.json_access import Json
from agentic_test.errors import InputError
from agentic_test.evals.results.records import Record
from agentic_test.files import files_under, shown
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import compact

# Our own placeholder, and the usual forms of those that a `redact=` function writes.
_PLACEHOLDER = re.compile(
    r"(?i:redacted)|\[[A-Z][A-Z_]{2,}\d*\]|<[A-Z][A-Z_]{2,}\d*>|[<\[](email|phone)[>\]]"
)


@dataclass(frozen=True, eq=False)
class Step:
    """One recorded generation. `body` is its request without the `removed_tools`."""

    cassette: str
    number: int
    request: RecordedRequest
    observed: ObservedCall
    reply: Reply
    body: Json
    removed_tools: list[str]
    is_redacted: bool

    @property
    def model(self) -> str:
        """The model that it asked for."""
        route = self.request.route
        return route.model or route.dialect.model(self.body)


class Skipped(Record):
    """A step that is not sent, and why."""

    cassette: str
    step: int
    reason: str


def find_cassettes(paths: Sequence[Path]) -> list[Path]:
    """The given files, and our cassettes in the given folders."""
    found = files_under(paths, (".json",))
    files = {f.resolve(): f for f in found if f in paths or upkeep.is_cassette(f)}
    if not files:
        raise InputError(f"No cassette was found in {', '.join(map(shown, paths))}.")
    return list(files.values())


def _obstacle(exchange: HttpExchange) -> str | None:
    request, (reply, problem) = exchange.request, exchange.observed().reading
    if request.method != "POST":
        return "it is part of a WebSocket session"
    if not isinstance(request.body, JsonBody):
        return "its upload is stored only as a hash"
    if state := request.route.dialect.stored_state(request.body.fields):
        return f"it rests on state at the provider ({state})"
    if problem or reply is None or reply.pending or exchange.response.cut:
        return "its recorded reply is an error, is incomplete or cannot be read"
    return None


def steps_in(path: Path) -> Iterator[Step | Skipped]:
    """The agent's generations in a cassette. A judge's are not among them."""
    number = 0
    for exchange in read_file(path).exchanges:
        request, observed = exchange.request, exchange.observed()
        may_generate = request.route.generates or observed.reading.problem
        if exchange.purpose not in ("", "teardown") or request.is_service_call or not may_generate:
            continue
        number += 1
        if (reason := _obstacle(exchange)) or observed.reply is None:
            yield Skipped(cassette=shown(path), step=number, reason=reason or "")
            continue
        body, removed = request.route.dialect.without_provider_tools(request.body.fields)
        reply = observed.reply
        written = compact([body, reply.text, [ask.arguments for ask in reply.asks]])
        written = written.replace("redacted_thinking", "")
        is_redacted = bool(_PLACEHOLDER.search(written))
        yield Step(shown(path), number, request, observed, reply, body, removed, is_redacted)


def sampled(steps: list[Step], size: int, seed: int) -> list[Step]:
    """Some of the steps. Adding a cassette changes little of which are drawn."""

    def lot(step: Step) -> bytes:
        return hashlib.sha256(compact([seed, step.cassette, step.number]).encode()).digest()

    drawn = set(sorted(steps, key=lot)[:size])
    return [step for step in steps if step in drawn]
