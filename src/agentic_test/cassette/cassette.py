"""One cassette, from opening to closing."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from agentic_test import run_stats
from agentic_test.cassette.interactions import HttpExchange
from agentic_test.cassette.modes import CassetteMode
from agentic_test.cassette.options import Options
from agentic_test.cassette.placeholders import FOR_BLOCKS
from agentic_test.cassette.recorder import CallRecord, Recorder
from agentic_test.cassette.saving import Saved, save
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.errors import CassetteError, CassetteNotExhaustedError, CassetteWarning
from agentic_test.trace.model import ObservedCall, Trace
from agentic_test.wire import interception
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Response

StrPath = str | os.PathLike[str]


class Cassette:
    """What `use_cassette`, `cassette_of` and the pytest fixture give you.

    `trace` holds the model calls of this run, redacted as the file is.
    """

    def __init__(self, path: StrPath, options: Options, *, ambient: bool) -> None:
        """An ambient cassette takes every call made from here on; any other waits to be bound."""
        self.path = (path if isinstance(path, Path) else Path(path)).absolute()
        self.mode = options.resolved_mode.mode
        self.trace = Trace(self._observed_calls)
        self.closed = False
        self._recorder = recorder = Recorder(CassetteFile(self.path), options)
        self._seen: dict[CallRecord, ObservedCall] = {}
        self._ambient = ambient
        (interception.attach if ambient else interception.stand_by)(recorder)
        if recorder.replay_only:
            FOR_BLOCKS.hold(options.placeholder_env)

    def verify_exhausted(self) -> None:
        """Raise if a recording went unused: the code makes fewer calls than it did."""
        if self._recorder.error:
            raise self._recorder.error
        self._verify_used()

    def close(self) -> None:
        """Save what was recorded, and raise the first miss if there was one."""
        self._finish(clean=True)

    def _verify_used(self, *, but: str | None = None) -> None:
        recorder = self._recorder
        recordings = recorder.recordings
        unused = [n for n in recordings.unused() if recordings.exchanges[n].purpose != but]
        if not (unused and recorder.replay_only):
            return
        lines = [
            f"{len(unused)} of the {len(recordings.exchanges)} recordings in {recorder.name} went "
            "unused: this run made fewer calls than were recorded.",
            *(f"  #{n}: {_gist(recordings.exchanges[n])}" for n in unused[:5]),
            f"If the change is intended, record the cassette again: {recorder.how_to_record()}",
        ]
        raise CassetteNotExhaustedError(recorder.redactor.secrets.scrub("\n".join(lines)))

    def _save(self, *, clean: bool) -> Saved:
        return save(self._recorder, clean=clean)

    def _finish(self, *, clean: bool, quiet: bool = False) -> None:
        """`quiet` leaves the first miss unraised, for a caller who has dealt with it."""
        if self.closed:
            return
        self.closed = True
        recorder, saved = self._recorder, Saved()
        (interception.detach if self._ambient else interception.stand_down)(recorder)
        if recorder.replay_only:
            FOR_BLOCKS.release()
        if self in run_stats.unclosed:
            run_stats.unclosed.remove(self)
        if not recorder.replay_only and self.mode is not CassetteMode.LIVE:
            try:
                saved = self._save(clean=clean and not recorder.error)
            except RecursionError:
                raise CassetteError(
                    f"An answer is nested too deeply for {recorder.name}."
                ) from None
        for listener in run_stats.listeners:
            listener(lambda: self._stats(saved.recorded))
        if recorder.error and not quiet:
            raise recorder.error
        for message in saved.warnings:
            warnings.warn(message, CassetteWarning, stacklevel=3)

    def _observed(self, play: CallRecord) -> ObservedCall:
        if play in self._seen:
            return self._seen[play]
        over = play.collector.ending is not None
        exchange = self._recorder.exchange_of(play)
        response = exchange.response if isinstance(exchange, HttpExchange) else None
        observed = ObservedCall(
            play.question.route, play.question.body, response, play.collector.replayed
        )
        return self._seen.setdefault(play, observed) if over else observed

    def _observed_calls(self) -> list[ObservedCall]:
        return [self._observed(play) for play in list(self._recorder.plays) if not play.purpose]

    def _stats(self, recorded: int) -> run_stats.CassetteStats:
        observed_calls = [self._observed(play) for play in list(self._recorder.plays)]
        replayed = [observed for observed in observed_calls if observed.replayed]
        miss = self._recorder.error
        live = [
            observed for observed in observed_calls if observed.response and not observed.replayed
        ]
        return run_stats.CassetteStats(
            str(self.path),
            len(replayed),
            recorded,
            len(live),
            _tokens(replayed),
            _tokens(live),
            getattr(miss, "cause", ""),
            run_stats.first_difference(str(miss)),
        )

    def __repr__(self) -> str:
        return f"<Cassette {self._recorder.name} in mode {self.mode}>"


def _tokens(observed_calls: Iterable[ObservedCall]) -> int:
    replies = (_ends_only(observed).reply for observed in observed_calls)
    return sum(reply.usage.total_tokens for reply in replies if reply and reply.usage)


def _ends_only(observed: ObservedCall) -> ObservedCall:
    """Every dialect counts tokens in the first or the last events of a stream."""
    response = observed.response
    if response is None or not response.body.streamed or len(events := response.body.value) < 9:
        return observed
    ends = Body(response.body.kind, events[:4] + events[-4:])
    return replace(observed, response=Response(response.status, response.headers, ends))


def _gist(exchange: HttpExchange) -> str:
    question = exchange.request
    messages = question.route.dialect.messages(question.body.fields)
    last = messages[-1] if messages else None
    said = last and (last.text or (last.results and str(last.results[-1].value)))
    return f"{question.method} {question.url}" + (f", after {said[:80]!r}" if said else "")
