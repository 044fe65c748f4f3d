"""`VcrTraffic`: record and replay every URL of a test that is marked `vcr`, as vcrpy would."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from agentic_test.cassette import guard
from agentic_test.cassette.call_log import AnsweredCalls, CallRecord
from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    HttpExchange,
    Interaction,
    RecordedRequest,
)
from agentic_test.cassette.lookup import Lookup, Match, Source, Wanted, first_match
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.saving import SavePolicy
from agentic_test.cassette.storage import vcr_reader
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.storage.vcr_reader import StoredPair
from agentic_test.cassette.traffic import Answer, Traffic
from agentic_test.cassette.ways import IN_OWN_FILE, already_paid_for, despite_new_prompt
from agentic_test.dialects.routing import is_telemetry, route_of
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.files import shown
from agentic_test.vcr.config import InnerCassettes, VcrConfig, from_recorded, from_response
from agentic_test.wire.bodies import BytesBody
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import (
    SOCKET_METHOD,
    Request,
    Response,
    StubResponse,
    without_transit_headers,
)

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.

_SOURCES_IN_VCRPY = ("record_mode", "--record-mode", "--vcr-record", "--vcr-record-mode")


class VcrTraffic(Traffic):
    """Opens a `recorder` whose source, matching and saving go through a `VcrConfig`.

    As in vcrpy, a file may be missing until a request is made. Unlike in vcrpy, the body of a model
    call counts in matching, unless the project has its own `match_on`.
    """

    def __init__(self, config: VcrConfig, options: Options, *, is_derived: bool) -> None:
        self.config = config
        # For each recording that came from a vcrpy file: vcrpy's form of it, and its whole answer.
        self.originals: dict[Interaction, tuple[StoredPair, Response]] = {}
        # The filtered request that is being answered, in vcrpy's form and in ours.
        self._current: tuple[Any, Request] | None = None
        self.sent: dict[CallRecord, Any] = {}
        self._inner = InnerCassettes()
        # The project's other settings add recordings that a vcrpy file does not have.
        options = options._replace(
            tools=(), run_tools=(), mcp=False, shared=None, subprocesses=False
        )
        self.recorder = Recorder(
            Source(config.path, is_derived, is_required=False, is_vcr=True, read=self._read_files),
            options._replace(include=("*",), redact=config.redaction(options.redact)),
            (self._in_own_file, despite_new_prompt, self._by_match_on, already_paid_for),
            SavePolicy(select=self._calls_to_store),
            self._attach,
        )
        self.recorder.open().keep_while_open(self._inner.patcher.held())

    def _attach(self, lookup: Lookup) -> Traffic:
        super().__init__(lookup)
        return self

    # Load.

    def _read_files(self, lookup: Lookup) -> Contents | None:
        files = [
            lookup.file,
            *(CassetteFile(path, is_vcr=True) for path in self.config.extra_files),
        ]
        found = [contents for file in files if (contents := self._read(file, lookup)) is not None]
        interactions = [one for contents in found for one in contents.interactions]
        return replace(found[0], interactions=interactions) if found else None

    def _read(self, file: CassetteFile, lookup: Lookup) -> Contents | None:
        if file.has_draft or not file.is_vcr:
            return file.load(lookup.options, lookup.redactor)
        if (pairs := self.config.load(file.source)) is None:
            return None
        ours, redactor = vcr_reader.converted(pairs, shown(file.source)), lookup.redactor()
        redactor.secrets.learn_from(*(request for request, _ in ours))
        exchanges: list[Interaction] = []
        for pair, (request, response) in zip(pairs, ours, strict=True):
            request.excluded = any(map(request.matches, lookup.options.exclude))
            recorded = RecordedRequest.of(request, route_of(request)).redacted(redactor)
            exchanges.append(HttpExchange(recorded, response).with_redacted_result(redactor))
            self.originals[exchanges[-1]] = pair, response
        return Contents(exchanges)

    # Answer.

    def claims(self, request: Request) -> bool:
        """Whether vcrpy would deal with the request, or it is a model call."""
        if is_telemetry(request) or request.transport == "mock":
            return False
        if request.transport == "custom" or request.protocol != "HTTP":
            return route_of(request) is not None
        return self.config.filter_request(request) is not None

    def handle(self, call: Call, answer: Answer) -> StubResponse | None:
        """Hand a request to `answer` as the configuration's filters leave it."""
        request = call.request
        if is_telemetry(request):
            return self.let_pass(request)
        if request.method == SOCKET_METHOD:
            return super().handle(call, answer)
        if self._inner.any_open:
            call.await_network()
            return None
        if request.transport == "mock" or (request.transport == "custom" and not route_of(request)):
            return None  # If a custom transport leads to the network, we see the request there.
        if (filtered := self.config.filter_request(request)) is None:
            self._check_ignored(request)
            return None
        call.request = ours = vcr_reader.request_of(filtered)
        ours.excluded, self._current = request.excluded, (filtered, ours)
        calls_before = len(self.recorder.calls)
        try:
            stub = super().handle(call, answer)
        finally:
            call.request, self._current = request, None
        if stub is None:
            self._check_live(request)
        for record in self.recorder.calls[calls_before:]:
            self.sent[record] = filtered
            if record.recording in self.originals:
                return _exactly(self.originals[record.recording][1], record.request)
        return stub and replace(stub, response=self.config.restored(stub.response))

    def handle_on_network(self, request: Request) -> None:
        """vcrpy has let a request go live from a cassette that the test opened itself."""
        self._check_ignored(request)

    def _check_ignored(self, request: Request) -> None:
        """A request that the configuration ignores goes live, but not to a paid model in CI."""
        # `ignore_hosts` and the like are vcrpy's way to say what `allow_hosts` says.
        if self._options.project and "block_network" in self._options.project.table:
            self.refuse_blocked(request)
        if not request.loopback:
            guard.refuse_placeholder(request)
        if route_of(request):
            guard.refuse_spending(request, self._options.resolved_mode)

    def _check_live(self, request: Request) -> None:
        """A filter may have changed the host or the key that the recorder has checked."""
        guard.refuse_spending(request, self._options.resolved_mode)
        guard.refuse_placeholder(request)
        if self.recorder.saver.can_save and (option := self.config.obstacle_to_recording):
            raise CassetteError(
                f"{self._lookup.name} was not recorded: its vcrpy configuration has {option}, "
                "which we cannot apply to a new recording. Use before_record_request, "
                "before_record_response or the setting redact instead."
            )

    def handle_unrecordable(self, request: Request) -> None:
        """In replay, refuse any HTTP request that vcrpy would have answered or refused."""
        if request.protocol != "HTTP":
            return super().handle_unrecordable(request)
        if self._inner.any_open or not self.claims(request):
            return self._check_ignored(request)
        if self._lookup.replay_only:
            raise CassetteError(
                f"Replay refused a call to {request.host} through {request.unrecordable}, "
                "which we cannot answer. To let it go live, add its host to ignore_hosts."
            )
        return super().handle_unrecordable(request)

    # Match.

    def _in_own_file(self, lookup: Lookup, wanted: Wanted) -> Match | None:
        """A project's `match_on` may be stricter than ours, as one that compares headers is."""
        if not (self._current and self.config.has_own_matching):
            return first_match(IN_OWN_FILE, lookup, wanted)
        unused = lookup.index.unused().items()
        with lookup.index.without({number for number, one in unused if self._objections(one)}):
            return first_match(IN_OWN_FILE, lookup, wanted)

    def _objections(self, recording: Interaction) -> list[str]:
        """The matchers that reject a recording from a vcrpy file for the current request."""
        if not (self._current and recording in self.originals):
            return []
        (stored, _), _ = self.originals[recording]
        return self.config.failed_matchers(self._current[0], stored)

    def _follows_match_on(self) -> bool:
        """Whether a model call may be answered although it has changed."""
        is_strict = self._options.project is not None and self._options.project.flag("strict")
        if is_strict or not self.config.has_own_matching:
            return False
        # Our own mode update is there to record what has changed. vcrpy's new_episodes is not.
        return self._lookup.replay_only or self._options.resolved_mode.source in _SOURCES_IN_VCRPY

    def _by_match_on(self, lookup: Lookup, wanted: Wanted) -> Match | None:
        """A recording that may answer again, or that matches by vcrpy's rules."""
        request = wanted.redacted
        if not (self._current and isinstance(request, RecordedRequest)):
            return None
        index, key = lookup.index, lookup.key_of(wanted)
        used = sorted(index.used) if self.config.allow_playback_repeats else []
        candidates = [*filter(index.is_free, index.unused()), *used]
        equal = [number for number in candidates if index.keys[number] == key]
        objections: list[str] = []
        for number in equal:
            if self.config.has_own_matching:
                objections = self._objections(index.recordings[number])
            if not objections:
                return lookup.match(request, index.use(number))
        for number in candidates if request.is_service_call or self._follows_match_on() else ():
            if self._matches(request, index.recordings[number], *self._current):
                if not request.is_service_call:
                    cause = self._lookup.wording.miss(request, index, self._lookup.name).cause
                    self.recorder.warn(f"match_on let {self._lookup.name} answer although {cause}.")
                return lookup.match(request, index.use(number))
        if objections and self._lookup.replay_only:
            cause = f"match_on rejects the request by {', '.join(objections)}"
            raise CassetteMismatchError(
                f"No recorded exchange matches this request. {lookup.name} has one with its URL "
                f"and body, but {cause}.\nIf the change is intended, record the cassette again: "
                f"{lookup.wording.record_command()}",
                cause=cause,
            )
        return None

    def _matches(
        self, request: RecordedRequest, recording: Interaction, filtered: Any, live: Request
    ) -> bool:
        if original := self.originals.get(recording):
            return self.config.matches(filtered, original[0][0])
        if not isinstance(recording, HttpExchange):
            return False
        both = (from_recorded(one, live) for one in (request, recording.request))
        return self.config.matches(*both)

    # Save.

    def _calls_to_store(self, calls: AnsweredCalls, succeeded: bool) -> AnsweredCalls | None:
        if self.config.obstacle_to_recording or not (succeeded or self.config.record_on_exception):
            return None
        stored = self._lookup.stored
        if (
            stored
            and not stored.incomplete
            and not any(call.is_new for call in self.recorder.calls)
        ):
            return None  # As in vcrpy, a run that adds nothing drops nothing.
        kept = []
        for call, interaction in calls:
            live = call.outcome()
            if call in self.sent and not call.replayed and isinstance(live, HttpExchange):
                response = self.config.filter_response(self.sent[call], live.response)
                if response is None:
                    continue
                filtered = replace(live, response=response)
                interaction = filtered.with_redacted_result(self._lookup.redactor())
            # If `match_on` let a changed request through, its answer is still that of the old one.
            kept.append((call, call.recording or interaction))
        return kept


def _exactly(response: Response, request: AnyRequest) -> StubResponse:
    """An answer from a vcrpy file, with all the headers and the text that the file has."""
    headers = dict(without_transit_headers(response.headers.items()))
    if request.method == "HEAD":
        headers = dict(response.headers)
    is_service_call = isinstance(request, RecordedRequest) and request.is_service_call
    body = BytesBody(response.data) if is_service_call else response.body
    return StubResponse(replace(response, headers=headers, body=body))


class VcrCassette:
    """What a test gets from the fixture `vcr`: the parts of vcrpy's cassette that tests read."""

    def __init__(self, traffic: VcrTraffic) -> None:
        self._traffic, self._recorder = traffic, traffic.recorder
        self.path = self._path = str(self._recorder.path)
        self.write_protected = self._recorder.replay_only
        self._rewound_at = 0

    @property
    def data(self) -> list[StoredPair]:
        """Each request with its response."""
        originals = self._traffic.originals
        pairs = [
            originals[one][0]
            if one in originals
            else (from_recorded(one.request), from_response(one.response))
            for one in self._recorder.lookup.index.recordings
            if isinstance(one, HttpExchange)
        ]
        for call, sent in list(self._traffic.sent.items()):
            if call.is_new and isinstance(outcome := call.outcome(), HttpExchange):
                pairs.append((sent, from_response(outcome.response)))
        return pairs

    @property
    def requests(self) -> list[Any]:
        """The requests."""
        return [request for request, _ in self.data]

    @property
    def responses(self) -> list[dict[str, Any]]:
        """The responses."""
        return [response for _, response in self.data]

    @property
    def play_counts(self) -> Counter[int]:
        """How often each recording has answered, by its number."""
        calls = self._recorder.calls[self._rewound_at :]
        played = (call.recording for call in calls if call.recording and not call.is_new)
        return Counter(map(self._recorder.lookup.index.recordings.index, played))

    @property
    def play_count(self) -> int:
        """How many requests have been answered from the file."""
        return self.play_counts.total()

    @property
    def all_played(self) -> bool:
        """Whether every recording has answered."""
        return len(self.play_counts) == len(self)

    @property
    def allow_playback_repeats(self) -> bool:
        """Whether a recording may answer more than once."""
        return self._traffic.config.allow_playback_repeats

    @allow_playback_repeats.setter
    def allow_playback_repeats(self, value: bool) -> None:
        self._traffic.config.allow_playback_repeats = value

    def rewind(self) -> None:
        """Let every recording answer again."""
        with self._recorder.failing_on_error():
            self._rewound_at, lookup = len(self._recorder.calls), self._recorder.lookup
            lookup.answer_from(lookup.stored or Contents([]))

    def __len__(self) -> int:
        return len(self.data)
