"""Keep the real and the replayed effects of one run apart.

A replayed tool has not done its work. A real one after it would meet a state that no live run has,
and its result would be recorded. So one run either replays its effects or really has them.
"""

from collections.abc import Callable
from pathlib import Path

from agentic_test.cassette.call_log import CallLog, CallRecord, Lost
from agentic_test.cassette.interactions import (
    AnyRequest,
    Interaction,
    Invocation,
    ToolRun,
    result_of,
    touches_state,
)
from agentic_test.cassette.lookup import Lookup, Wanted
from agentic_test.errors import CassetteError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.wire.tool_dispatch import ToolScope, tool_scopes

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_READING_MCP_METHODS = ("resources/read", "prompts/get", "completion/complete")


def has_effect(request: AnyRequest) -> bool:
    """Whether it may change the state of a tool, an MCP server or a service."""
    if isinstance(request, Invocation) and request.method == "MCP":
        is_read = request.name.partition(" ")[0] in _READING_MCP_METHODS
    else:
        is_read = request.method in _READING_METHODS
    return touches_state(request) and not is_read


def name_of(request: AnyRequest) -> str:
    """The tool or the call, for a message."""
    if isinstance(request, Invocation):
        return request.name.removeprefix("tools/call ")
    return f"{request.method} {request.url.partition('?')[0]}"


class Effects:
    """Follows the calls of one cassette. `warn` is given what the user should know."""

    def __init__(self, lookup: Lookup, warn: Callable[[str], None]) -> None:
        self._lookup, self._warn = lookup, warn
        # vcrpy's own modes mix what is real and replayed. In a branch, a tool that is allowed to
        # run must not make the recorded ones real.
        self._may_mix = lookup.source.is_vcr or lookup.options.is_branch
        self.is_rerun = lookup.options.resolved_mode.rerun_tools and not self._may_mix
        # Once it is set, all that touches state goes live, even if it has a recording.
        self.are_real = self.is_rerun
        # Set if the run was stopped before it could mix real and replayed effects.
        self.is_stopped = False
        # The tools of `run_tools` whose real result was not the recorded one, once for each call.
        self.differing: list[str] = []
        self._has_diverged = False
        self._replayed: list[CallRecord] = []
        # The tools that run again although they are recorded whole, with their names.
        self._whole_tools: dict[ToolScope, str] = {}

    def may_answer(self, recording: Interaction, *, runs_anyway: bool) -> bool:
        """Whether a recording that matches may be used. `runs_anyway` is for `run_tools`."""
        if runs_anyway:  # Its result is good for as long as the run is the recorded one.
            return not (self._has_diverged or self.are_real)
        if self.is_rerun and recording.request.method == "MCP":
            return False  # What the server says of itself may have changed too.
        return not (self.are_real and touches_state(recording.request))

    def check_miss(self, wanted: Wanted) -> CassetteError | None:
        """The error for a request that has no recording, or None if the mode lets it go live."""
        lookup, scopes = self._lookup, tool_scopes()
        if self.are_real and scopes and touches_state(wanted.request):
            return None  # A tool that runs again also makes the calls that its recording hides.
        names = [self._whole_tools[scope] for scope in scopes if scope in self._whole_tools]
        if names and wanted.sent and not lookup.is_shared(wanted.request):
            problem = lookup.wording.rerun_is_not_free(names[0])
            if lookup.replay_only:
                return CassetteError(problem)
            self._warn(problem)
        return lookup.error_for_miss(wanted)

    def is_asked_for(self, request: AnyRequest) -> bool:
        """Whether it may go live in CI. A user who asks for the tools asks for their services."""
        return self.is_rerun and touches_state(request)

    def check_live_call(self, request: AnyRequest) -> CassetteError | None:
        """Stop the run if a real call would miss a replayed effect, here or in the set-up."""
        lookup = self._lookup
        if self._may_mix or lookup.mode is CassetteMode.LIVE or not touches_state(request):
            return None
        if not (replayed := self._replayed_with_setup()):
            return None
        self.is_stopped = True
        return lookup.wording.mixed_effects(name_of(request), list(dict.fromkeys(replayed)))

    def note(self, call: CallRecord, *, runs_anyway: bool = False) -> None:
        """Learn of a call that has begun."""
        has_no_result = isinstance(call.recording, ToolRun) and call.recording.ending == "runs"
        call.really_runs = runs_anyway or has_no_result or call.earlier is not None
        if self._may_mix:
            return
        if not call.replayed:
            self._has_diverged = self._has_diverged or not (call.earlier or call.is_shared)
            self.are_real = self.are_real or has_effect(call.request)
        elif has_effect(call.request) and not call.really_runs:
            self._replayed.append(call)
        lookup = self._lookup
        if lookup.dependencies and lookup.dependencies.dependents and not lookup.supervisor.test:
            lookup.run.part(_EffectsOfSetup)[lookup.file.target] = self._replayed

    def note_running(self, call: CallRecord, scope: ToolScope) -> None:
        """Learn of the scope in which a tool's call really runs."""
        if self.is_rerun and isinstance(call.earlier, ToolRun) and call.earlier.ending != "runs":
            self._whole_tools[scope] = call.earlier.request.name

    def _replayed_with_setup(self) -> list[str]:
        """What was replayed here, and in the set-up on which the cassette rests."""
        lookup = self._lookup
        replayed, of_setup = self.replayed(), lookup.run.part(_EffectsOfSetup)
        for base in lookup.dependencies.rests_on if lookup.dependencies else ():
            replayed += _names(of_setup.get(base, []))
        return replayed

    def replayed(self) -> list[str]:
        """The names of what was replayed, and so has had no effect."""
        return _names(self._replayed)


class _EffectsOfSetup(dict[Path, list[CallRecord]]):
    """For each cassette of set-up: the effects that were replayed when this process last ran it."""


def _names(calls: list[CallRecord]) -> list[str]:
    return list({name_of(call.request): None for call in calls if call.replayed})


def keep_equal_recordings(log: CallLog) -> None:
    """A call that was made again, and gave the same result, is no change."""
    for call in log.calls:
        if call.earlier and not isinstance(outcome := log.outcome(call), Lost):
            is_same = result_of(outcome) == result_of(call.earlier)
            call.recording = call.earlier if is_same else None
