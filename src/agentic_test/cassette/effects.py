"""Keep the real and the replayed effects of one run apart.

A replayed tool has not done its work. A real one after it would meet a state that no live run has,
and its result would be recorded. So one run either replays its effects or really has them.
"""

from pathlib import Path

from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.interactions import (
    AnyRequest,
    Interaction,
    Invocation,
    describes_server,
)

_READING_METHODS = ("GET", "HEAD", "OPTIONS")


def touches_state(request: AnyRequest) -> bool:
    """Whether it goes to a tool, an MCP server or a service, and not to a model."""
    if not isinstance(request, Invocation):
        return request.is_service_call
    if request.method == "MCP":
        return "/" in request.name.partition(" ")[0] and not describes_server(request.name)
    return request.method == "TOOL"


def has_effect(request: AnyRequest) -> bool:
    """Whether it may also change that state."""
    return touches_state(request) and request.method not in _READING_METHODS


def name_of(request: AnyRequest) -> str:
    """The tool or the call, for a message."""
    if isinstance(request, Invocation):
        return request.name.removeprefix("tools/call ")
    return f"{request.method} {request.url.partition('?')[0]}"


class Effects:
    """Follows the calls of one cassette."""

    def __init__(self, *, is_rerun: bool) -> None:
        # Once it is set, all that touches state goes live, even if it has a recording.
        self.are_real = self._is_rerun = is_rerun
        # The tools of `run_tools` whose real result was not the recorded one, once for each call.
        self.differing: list[str] = []
        self._has_diverged = False
        self._replayed: list[CallRecord] = []

    def may_answer(self, recording: Interaction, *, runs_anyway: bool) -> bool:
        """Whether a recording that matches may be used. `runs_anyway` is for `run_tools`."""
        if runs_anyway:  # Its result is good for as long as the run is the recorded one.
            return not (self._has_diverged or self.are_real)
        if self._is_rerun and recording.request.method == "MCP":
            return False  # What the server says of itself may have changed too.
        return not (self.are_real and touches_state(recording.request))

    def note(self, call: CallRecord) -> None:
        """Learn of a call that has begun."""
        if not call.replayed:
            self._has_diverged = self._has_diverged or not (call.earlier or call.is_shared)
            self.are_real = self.are_real or has_effect(call.request)
        elif has_effect(call.request) and not call.really_runs:
            self._replayed.append(call)

    def replayed(self) -> list[str]:
        """The names of what was replayed, and so has had no effect."""
        return list({name_of(call.request): None for call in self._replayed if call.replayed})


class EffectsOfSetup(dict[Path, list[str]]):
    """For each cassette of set-up in one run: what was replayed from an earlier run's recording."""
