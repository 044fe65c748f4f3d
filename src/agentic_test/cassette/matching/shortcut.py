"""The byte-for-byte short cut of replay.

Most replayed requests are exactly what was recorded. Such a request needs no parsing, redaction or
key. The short cut must choose the recording that `RecordingIndex.take` would choose, or none at
all, and a property test checks that it does.
"""

import marshal
from functools import cached_property

from agentic_test.cassette.interactions import AnyRequest
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request


class Shortcut:
    """Finds the recording of an unchanged request. Call `guess`, and then `take`."""

    def __init__(self, index: RecordingIndex) -> None:
        self._index = index

    @cached_property
    def _numbers_by_body_hash(self) -> dict[int, int]:
        bodies = (recording.request.body for recording in self._index.recordings)
        return {hash(encode(body.value)): number for number, body in enumerate(bodies)}

    def guess(self, request: Request) -> int | None:
        """The number of a recording whose JSON body has exactly this request's bytes.

        The request is given that recording's parsed body, so that its own need not be parsed.
        """
        index = self._index
        number = index.first_unused
        if not request.data or number == len(index.recordings):
            return None
        if len(index.used) > number:  # The calls come in another order than they were recorded in.
            number = self._numbers_by_body_hash.get(hash(request.data), number)
        body = index.recordings[number].request.body
        if not isinstance(body, JsonBody) or body.to_bytes() != request.data:
            return None
        request.body = body
        return number

    def take(
        self, request: AnyRequest, guess: int | None, call_id: str
    ) -> tuple[AnyRequest, int] | None:
        """Use a recording of exactly this request. It tries the guess, or else the next in order.

        It returns the stored request, which shares its history with others and so saves memory,
        and the number of the recording that answers it.
        """
        index = self._index
        candidate = index.first_unused if guess is None else guess
        if candidate == len(index.recordings):
            return None
        recording = index.recordings[candidate]
        stored = recording.request
        if call_id and getattr(recording, "call_id", "") != call_id:
            return None
        if not _identical(stored, request):
            return None
        if candidate == index.first_unused:
            return stored, index.use(candidate)
        number = index.take(index.keys[candidate])  # An earlier recording may have the same key.
        return None if number is None else (stored, number)


def _identical(one: AnyRequest, other: AnyRequest) -> bool:
    if one != other:
        return False
    # True == 1 in Python, but their serialised forms differ.
    return one.body is other.body or (
        marshal.dumps(one.body.value, 2) == marshal.dumps(other.body.value, 2)
    )
