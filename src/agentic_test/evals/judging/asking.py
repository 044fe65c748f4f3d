"""Get a reply that can be read from a judge: repair it, ask again, or renew it in the take."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from agentic_test.cassette.recorder import Recorder
from agentic_test.dialects.json_access import Json
from agentic_test.errors import CassetteError, ModelError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.wire import scope

JUDGE = "judge"
# Takes store it, so it must never change.
REMINDER = "Your last reply could not be read. Reply with one short, valid JSON object."
# A field that decides, where its whole value is written out.
_DECISION = re.compile(
    r"""\b(passed|pass|verdict|score)["'\u201d]?\s*:\s*["'\u201c]?([\w.]+)["'\u201d]?\s*[,}\n]"""
)

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"(?=\s*[:,}\]])', re.S)

T = TypeVar("T")


class UnreadableReplyError(ModelError):
    """A judge's reply holds no verdict. That says nothing about the agent."""


def is_cut_off(reply: str) -> bool:
    """Whether a reply opens a JSON object or list that it does not close."""
    depth = 0
    for mark in re.findall(r"""\{\s*["']|[{}\[\]]""", _STRING.sub("'", reply)):
        if depth or len(mark) > 1:  # A bracket in the prose around it opens nothing.
            depth += -1 if mark in "}]" else 1
    return depth > 0


def repaired_objects(reply: str, judged: str) -> Iterator[Json]:
    """The object in a reply that is nearly valid JSON.

    A repair must not guess a decision. So there is none if the reply was cut off or holds several,
    or if the judged text holds a decision that the judge may have quoted.
    """
    from json_repair import loads

    if not reply.rstrip("` \n").endswith("}") or is_cut_off(reply) or _DECISION.search(judged):
        return
    # The library would join two objects into one.
    if re.search(r"\}[^{},\]]*[^\s{},\]][^{}]*\{", _STRING.sub("", reply)):
        return
    with suppress(ValueError, RecursionError):
        if isinstance(value := loads(reply), dict):
            yield value


def is_written_out(value: Json, reply: str) -> bool:
    """Whether each decision of a repaired object, and no other, stands in the reply."""
    written = {(key, text.lower()) for key, text in _DECISION.findall(reply)}
    keys = value.keys() & {"passed", "pass", "verdict", "score"}
    return written == {(key, str(value[key]).lower()) for key in keys}


def _recorder() -> Recorder | None:
    recorders = [handler for handler in scope.owners()[0] if isinstance(handler, Recorder)]
    return recorders[-1] if recorders else None


def _may_ask_again(recorder: Recorder | None) -> bool:
    if recorder is None or not recorder.replay_only:
        return True
    unused = (r for r in recorder.lookup.unused().values() if r.purpose == JUDGE)
    return any(REMINDER in str(recording.request.body.value) for recording in unused)


def ask_until_read(ask: Callable[[str], str], question: str, read: Callable[[str], T]) -> T:
    """What `read` makes of the reply. Raises UnreadableReplyError after a second bad one.

    If the bad replies came from a cassette that may record, the judge is asked anew.
    """

    def ask_twice(may_ask_again: Callable[[], bool]) -> T:
        try:
            return read(ask(question))
        except UnreadableReplyError:
            if not may_ask_again():
                raise
        return read(ask(f"{question}\n\n{REMINDER}"))

    recorder = _recorder()
    before = len(recorder.calls) if recorder else 0
    try:
        return ask_twice(lambda: _may_ask_again(recorder))
    except UnreadableReplyError:
        if recorder is None or recorder.mode not in (CassetteMode.AUTO, CassetteMode.UPDATE):
            raise
        calls = [call for call in recorder.calls[before:] if call.purpose == JUDGE]
        if calls and all(call.replayed for call in calls):
            with suppress(CassetteError, ModelError), recorder.renewing(calls):
                return ask_twice(lambda: True)
        raise
