"""`VcrRecorder`: the cassette of a test that is marked `vcr`."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec.structs import replace

from agentic_test.cassette import guard
from agentic_test.cassette.call_record import CallRecord
from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    HttpExchange,
    Interaction,
    RecordedRequest,
)
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.storage import vcr_reader
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.storage.vcr_reader import StoredPair
from agentic_test.dialects.routing import is_telemetry, route_of
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.vcr import conversion
from agentic_test.vcr.config import VcrConfig
from agentic_test.vcr.inner_cassettes import InnerCassettes
from agentic_test.wire.adapters.http_client import HTTP_CLIENT_PATCHER
from agentic_test.wire.bodies import BytesBody
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import (
    SOCKET_METHOD,
    Request,
    Response,
    StubResponse,
    without_transit_headers,
)

if TYPE_CHECKING:
    from agentic_test.cassette.saving import Saved

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

_SOURCES_IN_VCRPY = ("record_mode", "--record-mode", "--vcr-record", "--vcr-record-mode")


class VcrRecorder(Recorder):
    """Records and replays every URL, through the filters of a `VcrConfig`.

    As in vcrpy, a file may be missing until a request is made. Unlike in vcrpy, the body of a model
    call counts in matching, unless the project has its own `match_on`.
    """

    has_vcr_file = True

    def __init__(self, config: VcrConfig, options: Options) -> None:
        self.config = config
        # For each recording that came from a vcrpy file: vcrpy's form of it, and its whole answer.
        self._originals: dict[Interaction, tuple[StoredPair, Response]] = {}
        # The filtered request that is being answered, in vcrpy's form and in ours.
        self._current: tuple[Any, Request] | None = None
        self._sent: dict[CallRecord, Any] = {}
        self._rewound_at = 0
        self._inner = InnerCassettes()
        # The project's other settings add recordings that a vcrpy file does not have.
        options = options._replace(tools=(), mcp=False, shared=None, subprocesses=False)
        redact = config.redaction(options.redact)
        super().__init__(config.path, options._replace(include=("*",), redact=redact))

    def open(self, *, ambient: bool = True) -> Self:
        """Start intercepting, in `http.client` too."""
        super().open(ambient=ambient).keep_while_open(HTTP_CLIENT_PATCHER.held())
        self.keep_while_open(self._inner.patcher.held())
        return self

    # Load.

    def _load(self) -> Contents | None:
        if self.mode in (CassetteMode.RECORD, CassetteMode.LIVE):
            return None
        return self._contents_of_file()

    def _contents_of_file(self) -> Contents | None:
        files = [self._file, *(CassetteFile(path, is_vcr=True) for path in self.config.extra_files)]
        found = [contents for contents in map(self._read, files) if contents is not None]
        interactions = [one for contents in found for one in contents.interactions]
        return replace(found[0], interactions=interactions) if found else None

    def _read(self, file: CassetteFile) -> Contents | None:
        if file.is_vcr:
            return self._contents_of(self.config.load(file.source))
        return file.load(self.options, self.redactor)

    def _contents_of(self, pairs: list[StoredPair] | None) -> Contents | None:
        if pairs is None:
            return None
        ours, redactor = vcr_reader.converted(pairs, self.name), self.redactor()
        redactor.secrets.learn_from(*(request for request, _ in ours))
        exchanges: list[Interaction] = []
        for pair, (request, response) in zip(pairs, ours, strict=True):
            request.excluded = self.excludes(request)
            recorded = RecordedRequest.of(request, route_of(request)).redacted(redactor)
            exchanges.append(HttpExchange(recorded, response).with_redacted_result(redactor))
            self._originals[exchanges[-1]] = pair, response
        return Contents(exchanges)

    # Answer.

    def claims(self, request: Request) -> bool:
        """Whether vcrpy would deal with the request, or it is a model call."""
        if is_telemetry(request) or request.transport == "mock":
            return False
        if request.transport == "custom" or request.protocol != "HTTP":
            return route_of(request) is not None
        return self.config.filter_request(request) is not None

    def _answer(self, call: Call) -> StubResponse | None:
        request = call.request
        if is_telemetry(request):
            return self._other.handle(request)
        if request.method == SOCKET_METHOD:
            return super()._answer(call)
        if self._inner.any_open:
            call.await_network(self)
            return None
        if request.transport == "mock" or (request.transport == "custom" and not route_of(request)):
            return None  # If a custom transport leads to the network, we see the request there.
        if (filtered := self.config.filter_request(request)) is None:
            self._check_ignored(request)
            return None
        call.request = ours = vcr_reader.request_of(filtered)
        ours.excluded, self._current = request.excluded, (filtered, ours)
        calls_before = len(self.calls)
        try:
            stub = super()._answer(call)
        finally:
            call.request, self._current = request, None
        if stub is None:
            self._check_live(request)
        for record in self.calls[calls_before:]:
            self._sent[record] = filtered
            if record.recording in self._originals:
                return _exactly(self._originals[record.recording][1], record.request)
        return stub and replace(stub, response=self.config.restored(stub.response))

    def handle_on_network(self, call: Call) -> None:
        """vcrpy has let a request go live from a cassette that the test opened itself."""
        with self.failing_on_error():
            self._check_ignored(call.request)

    def _check_ignored(self, request: Request) -> None:
        """A request that the configuration ignores goes live, but not to a paid model in CI."""
        self._other.refuse_blocked(request)
        if not request.loopback:
            guard.refuse_placeholder(request)
        if route_of(request):
            guard.refuse_spending(request, self.options.resolved_mode)

    def _check_live(self, request: Request) -> None:
        """A filter may have changed the host or the key that the recorder has checked."""
        guard.refuse_spending(request, self.options.resolved_mode)
        guard.refuse_placeholder(request)
        if self.can_save and (option := self.config.obstacle_to_recording):
            raise CassetteError(
                f"{self.name} was not recorded: its vcrpy configuration has {option}, which we "
                "cannot apply to a new recording. Use before_record_request, "
                "before_record_response or the setting redact instead."
            )

    def handle_unrecordable(self, call: Call) -> None:
        """In replay, refuse any HTTP request that vcrpy would have answered or refused."""
        request = call.request
        with self.failing_on_error():
            is_http = request.protocol == "HTTP"
            if is_http and (self._inner.any_open or not self.claims(request)):
                return self._check_ignored(request)
            if is_http and self.replay_only:
                raise CassetteError(
                    f"Replay refused a call to {request.host} through {request.unrecordable}, "
                    "which we cannot answer. To let it go live, add its host to ignore_hosts."
                )
        return super().handle_unrecordable(call)

    def _adds(self, request: AnyRequest) -> bool:
        return False  # vcrpy's mode once never adds to a file.

    def _without_unsuitable_recordings(self) -> AbstractContextManager[None]:
        """A project's `match_on` may be stricter than ours, as one that compares headers is."""
        if not (self._current and self.config.has_own_matching):
            return nullcontext()
        unused = self._index.unused().items()
        return self._index.without({number for number, one in unused if self._objections(one)})

    def _objections(self, recording: Interaction) -> list[str]:
        """The matchers that reject a recording from a vcrpy file for the current request."""
        if not (self._current and recording in self._originals):
            return []
        (stored, _), _ = self._originals[recording]
        return self.config.failed_matchers(self._current[0], stored)

    def _follows_match_on(self) -> bool:
        """Whether a model call may be answered although it has changed."""
        is_strict = self.options.project is not None and self.options.project.strict
        if is_strict or not self.config.has_own_matching:
            return False
        # Our own mode update is there to record what has changed. vcrpy's new_episodes is not.
        return self.replay_only or self.options.resolved_mode.source in _SOURCES_IN_VCRPY

    def _take_by_other_rules(self, request: AnyRequest) -> int | None:
        if not (self._current and isinstance(request, RecordedRequest)):
            return None
        index, key = self._index, self._index.matcher.key(request)
        used = sorted(index.used) if self.config.allow_playback_repeats else []
        candidates = [*index.unused(), *used]
        equal = [number for number in candidates if index.keys[number] == key]
        objections: list[str] = []
        for number in equal:
            if self.config.has_own_matching:
                objections = self._objections(index.recordings[number])
            if not objections:
                return index.use(number)
        for number in candidates if request.is_service_call or self._follows_match_on() else ():
            if self._matches(request, index.recordings[number], *self._current):
                if not request.is_service_call:
                    cause = self.wording.miss(request, index, self.name).cause
                    self.warn(f"match_on let {self.name} answer although {cause}.")
                return index.use(number)
        if objections and self.replay_only:
            cause = f"match_on rejects the request by {', '.join(objections)}"
            raise CassetteMismatchError(
                f"No recorded exchange matches this request. {self.name} has one with its URL and "
                f"body, but {cause}.\nIf the change is intended, record the cassette again: "
                f"{self.wording.record_command()}",
                cause=cause,
            )
        return None

    def _matches(
        self, request: RecordedRequest, recording: Interaction, filtered: Any, live: Request
    ) -> bool:
        if original := self._originals.get(recording):
            return self.config.matches(filtered, original[0][0])
        if not isinstance(recording, HttpExchange):
            return False
        both = (conversion.from_recorded(one, live) for one in (request, recording.request))
        return self.config.matches(*both)

    # Look at the run so far.

    def pairs(self) -> list[StoredPair]:
        """What vcrpy's cassette would hold by now."""
        pairs = [
            self._originals[one][0]
            if one in self._originals
            else (conversion.from_recorded(one.request), conversion.from_response(one.response))
            for one in self.recordings
            if isinstance(one, HttpExchange)
        ]
        for call, sent in list(self._sent.items()):
            if not call.replayed and isinstance(outcome := call.outcome(), HttpExchange):
                pairs.append((sent, conversion.from_response(outcome.response)))
        return pairs

    def play_counts(self) -> Counter[int]:
        """How often each recording has answered, by its number."""
        calls = self.calls[self._rewound_at :]
        return Counter(self.recordings.index(call.recording) for call in calls if call.recording)

    def rewind(self) -> None:
        """Let every recording answer again."""
        with self._lock:
            self._rewound_at = len(self.calls)
            self._answer_from(self._stored)

    # Save.

    def _when_empty(self) -> Literal["warn", "write", "ignore"]:
        return "ignore"

    def _calls_to_store(self) -> list[tuple[CallRecord, Interaction]]:
        kept = []
        for call, interaction in super()._calls_to_store():
            live = call.outcome()
            if call in self._sent and not call.replayed and isinstance(live, HttpExchange):
                response = self.config.filter_response(self._sent[call], live.response)
                if response is None:
                    continue
                interaction = replace(live, response=response).with_redacted_result(self.redactor())
            # If `match_on` let a changed request through, its answer is still that of the old one.
            kept.append((call, call.recording or interaction))
        return kept

    def _save(self, *, succeeded: bool, passed: bool) -> "Saved":
        from agentic_test.cassette.saving import Saved

        if self.config.obstacle_to_recording or not (succeeded or self.config.record_on_exception):
            return Saved()
        is_whole = self._stored is not None and not self._stored.incomplete
        if is_whole and all(call.replayed for call in self.calls):
            return Saved()  # As in vcrpy, a run that adds nothing drops nothing.
        return super()._save(succeeded=succeeded, passed=passed)


def _exactly(response: Response, request: AnyRequest) -> StubResponse:
    """An answer from a vcrpy file, with all the headers and the text that the file has."""
    headers = dict(without_transit_headers(response.headers.items()))
    if request.method == "HEAD":
        headers = dict(response.headers)
    is_service_call = isinstance(request, RecordedRequest) and request.is_service_call
    body = BytesBody(response.data) if is_service_call else response.body
    return StubResponse(replace(response, headers=headers, body=body))
