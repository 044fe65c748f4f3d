"""`CallRecord`: one call of the current run, from its start until it is stored."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agentic_test.cassette.interactions import (
    AnyRequest,
    HttpExchange,
    Interaction,
    RecordedRequest,
)
from agentic_test.cassette.timing import Timing
from agentic_test.dialects.failures import outage, response_of
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.progress import CallProgress
from agentic_test.wire.tool_dispatch import ToolScope


class Lost(NamedTuple):
    """The call has no result that can be stored. `reason` completes "a call ended in ..."."""

    reason: str
    # False if the caller left, and the provider did nothing wrong.
    failed: bool = True

    @property
    def outage(self) -> str | None:
        """The reason, if the provider was down or could not be reached."""
        return self.reason if self.failed else None


class CallRecord:
    """One call that a recorder has replayed or has let go live.

    `request` is already redacted. `recording` is the interaction that answered the call, or None
    if it went live. The result of a live HTTP call arrives in `progress`, which is then a
    `ResponseCollector`. The result of any other live call is given to `complete`.
    """

    __slots__ = (
        "_result",
        "is_shared",
        "is_staged",
        "progress",
        "purpose",
        "recording",
        "request",
        "timing",
        "tool_scopes",
    )

    def __init__(
        self,
        request: AnyRequest,
        purpose: str,
        timing: Timing,
        progress: CallProgress,
        recording: Interaction | None,
    ) -> None:
        self.request = request
        self.purpose = purpose
        self.timing = timing
        self.progress = progress
        self.recording = recording
        self._result: Interaction | None = None
        # The tools inside which it was made, and whether it belongs in the shared cassette.
        self.tool_scopes: Sequence[ToolScope] = ()
        self.is_shared = False
        # True if its `recording` was paid for by a run that could not save it.
        self.is_staged = False

    @property
    def is_inside_recorded_tool(self) -> bool:
        """Whether it was made by a tool that is replayed whole, so that replay will not make it."""
        return any(tool_scope.hides_inner_calls for tool_scope in self.tool_scopes)

    @property
    def replayed(self) -> bool:
        """Whether a recording answered the call."""
        return self.recording is not None

    @property
    def is_new(self) -> bool:
        """Whether its answer is one that no cassette holds yet."""
        return self.recording is None or self.is_staged

    def discard_recording(self) -> None:
        """Make the call live after all, because its recording has turned out not to apply."""
        self.recording, self.progress = None, CallProgress()

    def complete(self, result: Interaction) -> None:
        """Give a live call that is not HTTP its result."""
        self._result = result
        self.progress.end("whole")

    def outcome(self) -> Interaction | Lost:
        """The call with its result so far. The result of a live call is not yet redacted."""
        if known := self.recording or self._result:
            return replace(known, request=self.request, purpose=self.purpose)
        request, progress = self.request, self.progress
        if isinstance(request, RecordedRequest) and isinstance(progress, ResponseCollector):
            response = response_of(progress, request.route.dialect)
            if response and (failure := outage(response, is_service_call=request.is_service_call)):
                return Lost(failure)
            if response:
                return HttpExchange(request, response, self.purpose)
        return Lost(
            progress.error or "no answer before the caller left", failed=bool(progress.error)
        )

    @property
    def has_ended(self) -> bool:
        """Whether the call is over, with a result, part of a stream or a failure."""
        if isinstance(self.progress, ResponseCollector) and self.progress.ending == "abandoned":
            return self.progress.response is not None or self.progress.error != ""
        return self.progress.ending in ("whole", "failed")


# Calls, each with the redacted interaction that is stored for it.
AnsweredCalls = Sequence[tuple[CallRecord, Interaction]]


class Saved(NamedTuple):
    """How many calls were recorded, how many unused recordings were kept, and any warnings."""

    recorded: int = 0
    kept: int = 0
    warnings: Sequence[str] = ()
    # True if a take was not replaced because no model call succeeded.
    earlier_take_kept: bool = False
    # Why the run must fail although its code succeeded.
    error: str = ""
