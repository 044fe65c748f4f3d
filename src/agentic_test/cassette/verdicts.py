"""What a replay lacks of the live run, and so when a live failure must stay a failure.

A replay hands the code a placeholder where the model wrote a secret, and a result where a tool had
an effect. A check or a test that failed live may pass for that reason alone.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from agentic_test.cassette.call_log import CallRecord, Lost
from agentic_test.cassette.interactions import (
    HttpExchange,
    Interaction,
    Invocation,
    McpCall,
    Note,
    ToolRun,
)
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.wire.bodies import BytesBody, TextBody


def short_hash(*values: Any) -> str:
    """A name for some JSON values. It is too short to give away a secret among them."""
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:8]


def own_calls(calls: Iterable[CallRecord]) -> list[CallRecord]:
    """The calls whose answers reach the code under test, unlike a judge's or a note."""
    return [
        call
        for call in calls
        if call.purpose != "judge"
        and not (call.is_inside_recorded_tool or call.is_shared)
        and not (isinstance(call.request, Invocation) and isinstance(call.outcome(), Note))
    ]


def _answer(interaction: Interaction) -> Any:
    if isinstance(interaction, HttpExchange):
        return interaction.response.body.value
    if isinstance(interaction, McpCall):
        return interaction.messages
    return interaction.result


def hash_if_redacted(call: CallRecord, redactor: LazyRedactor) -> str | None:
    """The hash of a live call's stored answer, if redaction makes that differ from the real one."""
    if call.replayed or isinstance(live := call.outcome(), Lost):
        return None
    stored = live.with_redacted_result(redactor())
    if _answer(stored) == _answer(live):
        return None
    if isinstance(live, HttpExchange) and isinstance(stored, HttpExchange):
        body = stored.response.body
        if isinstance(body, TextBody | BytesBody) and body.to_bytes() == live.response.data:
            return None  # It is only stored in another form.
    return short_hash(_answer(stored))


def _replayed_hashes(calls: Iterable[CallRecord]) -> set[str]:
    return {short_hash(_answer(call.recording)) for call in calls if call.recording}


def failure(
    calls: list[CallRecord], redactor: LazyRedactor, earlier: dict[str, Any] | None
) -> dict[str, Any]:
    """The verdict to store for a failure. It lists the answers that redaction has changed."""
    redacted = set(filter(None, (hash_if_redacted(call, redactor) for call in calls)))
    if earlier:
        redacted |= _replayed_hashes(calls).intersection(earlier.get("redacted", ()))
    if redacted:
        return {"passed": False, "redacted": sorted(redacted)}
    return {"passed": False}


def _as_tool(recording: Interaction | Lost | None) -> str | None:
    if isinstance(recording, ToolRun) and recording.ending != "runs":
        return f"the tool {recording.request.name}"
    if isinstance(recording, McpCall) and not recording.describes_server:
        return f"the MCP call {recording.request.name}"
    if isinstance(recording, HttpExchange) and recording.request.is_service_call:
        return f"the call to {recording.request.url.partition('?')[0]}"
    return None


def has_tools(calls: list[CallRecord]) -> bool:
    """Whether a replay of these calls would lack the effects of one."""
    return any(_as_tool(call.outcome()) for call in calls)


def why_it_stands(verdict: dict[str, Any], calls: list[CallRecord]) -> str | None:
    """What these calls lack of the live run, if the stored verdict is a failure that stands."""
    if verdict.get("passed", True):
        return None
    if redacted := verdict.get("redacted"):
        is_all_replayed = bool(calls) and all(call.replayed for call in calls)
        if is_all_replayed or not _replayed_hashes(calls).isdisjoint(redacted):
            return "redaction changed a replayed answer"
    for call in calls:
        if not call.really_runs and (tool := _as_tool(call.recording)):
            return f"{tool} was replayed"
    return None
