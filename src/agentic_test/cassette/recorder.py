"""Decide, for each call, whether it is replayed, goes live or is refused."""

import threading
from typing import Any

from msgspec import Struct

from agentic_test.cassette import guard
from agentic_test.cassette.interactions import FUNCTION_CALL, HttpExchange, RecordedRequest
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import MAX_DEPTH, Matcher
from agentic_test.cassette.modes import CassetteMode
from agentic_test.cassette.options import Options
from agentic_test.cassette.redaction import credentials
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.storage.ordering import ConcurrencyTracker, Timing
from agentic_test.dialects.failures import outage, response_of
from agentic_test.dialects.routing import is_telemetry, may_be_model_call, route_of
from agentic_test.errors import CassetteError, CassetteMismatchError, CassetteMissingError
from agentic_test.files import shown
from agentic_test.wire.bodies import Body
from agentic_test.wire.calls import Call
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import GivenHeaders, Request, Response, StubResponse
from agentic_test.wire.scope import Handler, Layer, tick

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

# What a cassette that only replays needs to know of timing.
_UNTIMED = Timing(0, True)
_DROPPED = StubResponse(Response(204, {}, Body()))


class CallRecord(Struct, eq=False):
    """One call of this run. `number` is that of the recording that answered it."""

    question: RecordedRequest
    purpose: str
    timing: Timing
    collector: ResponseCollector
    number: int | None
    exchange: HttpExchange | None = None


class Recorder(Handler):
    layer = Layer.CASSETTE

    def __init__(self, storage: CassetteFile, options: Options) -> None:
        self.storage, self.options = storage, options
        self.matcher = Matcher(options)
        self._redactor: Redactor | None = None
        self._unlearned: list[tuple[str, str, GivenHeaders]] = []
        self.plays: list[CallRecord] = []
        self.passed_by: dict[str, None] = {}
        # The first refusal. It is raised again on closing, in case the agent swallowed it.
        self.error: CassetteError | None = None
        self.phase = ""
        self._lock = threading.RLock()
        mode = options.resolved_mode.mode
        reads = mode not in (CassetteMode.RECORD, CassetteMode.LIVE)
        self.stored = storage.load(options, lambda: self.redactor) if reads else None
        self.recordings = RecordingIndex(self.stored.exchanges if self.stored else (), self.matcher)
        if self.stored is None and mode is CassetteMode.REPLAY:
            raise CassetteMissingError(
                f"There is no cassette at {self.name}, and the mode is replay (set by "
                f"{options.resolved_mode.source}). Record it and commit the file: "
                f"{self.how_to_record()}"
            )
        whole = self.stored is not None and not self.stored.incomplete
        self.replay_only = mode is CassetteMode.REPLAY or (mode is CassetteMode.AUTO and whole)
        self._strands = None if self.replay_only else ConcurrencyTracker()
        # Whether a request may be taken for a recording as it is, without being cleaned.
        self._trusting = self.replay_only and not options.redact
        if not self._trusting:
            self._redactor = self.redactor  # It learns the keys that are set now.

    @property
    def redactor(self) -> Redactor:
        """It has seen every request so far. A replay that goes to plan never needs one."""
        with self._lock:
            redactor = self._redactor = self._redactor or Redactor(self.options.redact)
            while self._unlearned:
                redactor.secrets.learn(credentials.in_request(Request(*self._unlearned.pop())))
            return redactor

    @property
    def name(self) -> str:
        return shown(self.storage.source)

    def how_to_record(self) -> str:
        from agentic_test.cassette.mismatch.explanation import rerun

        command = self.options.remedy or rerun(self.options.resolved_mode)
        if self.storage.source != self.storage.target:
            return f"{command} (this writes {shown(self.storage.target)}; the vcrpy file stays)"
        return command

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request) or self.options.includes(request)

    def handle(self, call: Call) -> StubResponse | None:
        request = call.request
        with self._lock:
            self.learn_from(request)
            try:
                likely = self.recordings.recognise(request) if self._trusting else None
                route = route_of(request)
                if not (route or self.options.includes(request)):
                    return self._pass_by(request)
                question = RecordedRequest.of(request, route)
                return self._play(question, call.watch(), call.purpose, request, likely)
            except CassetteError as error:
                raise self.note(error) from error.__cause__
            except RecursionError:
                problem = f"A request with over {MAX_DEPTH} levels of JSON cannot be recorded."
                raise self.note(CassetteError(problem)) from None

    def handle_unowned(self, call: Call) -> StubResponse | None:
        if is_telemetry(call.request):  # Exporters send it from a thread of their own.
            return _DROPPED if self.replay_only else None
        if self.replay_only and self.options.blocks(call.request) and not self.wants(call.request):
            raise self._blocked(call.request)
        return super().handle_unowned(call)

    def learn_from(self, request: Request) -> None:
        self._unlearned.append(request.head())

    def play_function(self, name: str, given: Any, purpose: str) -> ResponseCollector:
        """A call that is no HTTP. Unless it was replayed, the caller makes it and settles it."""
        question = RecordedRequest("provider", FUNCTION_CALL, name, Body("json", given))
        collector = ResponseCollector(tick)
        with self._lock:
            if answer := self._play(question, collector, purpose):
                collector.settle(answer.response)
        return collector

    def note(self, error: CassetteError) -> CassetteError:
        self.error = self.error or error
        return error

    def _play(
        self,
        question: RecordedRequest,
        collector: ResponseCollector,
        purpose: str,
        request: Request | None = None,
        likely: int | None = None,
    ) -> StubResponse | None:
        """The recorded answer, or None if the caller is to ask the model."""
        recordings, purpose = self.recordings, purpose or self.phase
        number = recordings.take_same(question, likely) if self._trusting else None
        if number is None:
            question = self.redactor.request(question)
            number = recordings.take(self.matcher.key(question))
        elif likely is None:
            question = recordings.exchanges[number].request  # It shares its history with others.
        if number is None and self.replay_only:
            raise self.note(self._miss(question))
        if number is None and request:
            guard.refuse_spending(request, self.options.resolved_mode)
            guard.refuse_placeholder(request)
        timing = self._strands.timing() if self._strands else _UNTIMED
        self.plays.append(CallRecord(question, purpose, timing, collector, number))
        if number is None:
            return None
        collector.replayed = True
        response = self.recordings.exchanges[number].response
        return StubResponse(
            response, (lambda: self._past_the_cut(number)) if response.cut else None
        )

    def exchange_of(self, play: CallRecord) -> HttpExchange | str:
        """The call as it would be stored, or why it cannot be."""
        if play.exchange:
            return play.exchange
        if play.number is not None:
            response = self.recordings.exchanges[play.number].response
            play.exchange = HttpExchange(play.question, response, play.purpose)
            return play.exchange
        over = play.collector.ending is not None
        live = response_of(play.collector, play.question.route.dialect)
        if live is None:
            return play.collector.error or "no answer before the caller left"
        if failure := outage(live, foreign=play.question.foreign):
            return failure
        with self._lock:
            exchange = HttpExchange(
                play.question, self.redactor.response(live, play.question), play.purpose
            )
        play.exchange = exchange if over else None
        return exchange

    def _pass_by(self, request: Request) -> StubResponse | None:
        if self.replay_only and is_telemetry(request):
            return _DROPPED
        if self.replay_only and self.options.blocks(request):
            raise self._blocked(request)
        if not is_telemetry(request):
            guard.refuse_placeholder(request)
        if len(self.passed_by) < 20:
            self.passed_by[f"{request.method} {request.plain_url}"] = None
        return None

    def _blocked(self, request: Request) -> CassetteError:
        return CassetteError(
            f"block_network refused a call to {request.host} during replay. Add the host to "
            "allow_hosts, record the call with include=, or mock the tool."
        )

    def _past_the_cut(self, number: int) -> CassetteError:
        return self.note(
            CassetteMismatchError(
                f"Recording #{number} of {self.name} is of an answer that its reader abandoned, "
                f"and this run read further. Record the cassette again: {self.how_to_record()}",
                cause="a stream was read further than when it was recorded",
            )
        )

    def _miss(self, question: RecordedRequest) -> CassetteMismatchError:
        from agentic_test.cassette.mismatch.closest import closest
        from agentic_test.cassette.mismatch.explanation import Side, explain

        recordings, key, notes = self.recordings, self.matcher.key(question), []
        if not recordings.unused():
            notes.append("Every recording is used: this run makes more calls than were recorded.")
        if self.stored and self.stored.incomplete:
            notes.append("The cassette is incomplete: the run that recorded it did not finish.")
        if self.redactor.unstable:
            notes.append("redact= changes its own output; redacting twice must equal once.")
        notes.append(
            f"If the change is intended, record the cassette again: {self.how_to_record()}"
        )
        if not recordings.exchanges:
            opening = f"No recorded exchange matches this request: {self.name} holds no call."
            return CassetteMismatchError("\n".join([opening, notes[-1]]), cause="a new model call")
        number = closest(key, recordings.keys, recordings.used)
        # A file made by hand or before a key was known may hold what must not be printed.
        recorded = Redactor(secrets=self.redactor.secrets).request(
            recordings.exchanges[number].request
        )
        sides = Side(recorded, recordings.keys[number]), Side(question, key)
        return explain(
            self.matcher, *sides, name=f"recording #{number} of {self.name}", notes=notes
        )
