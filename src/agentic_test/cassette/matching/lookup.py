"""`Lookup`: find the recording that answers a request, by each means in turn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentic_test.cassette.interactions import AnyRequest, Interaction, Invocation, describes_server
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.matching.shortcut import Shortcut
from agentic_test.cassette.options import Options
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.wire.messages import Request

if TYPE_CHECKING:
    from agentic_test.cassette.matching.stale import StaleSearch
    from agentic_test.cassette.matching.tolerant import TolerantSearch


class Lookup:
    """The recordings of one cassette, and the ways of matching a request with them."""

    def __init__(
        self,
        recordings: Sequence[Interaction],
        options: Options,
        redactor: LazyRedactor,
        *,
        replay_only: bool,
    ) -> None:
        self.index = RecordingIndex(recordings, Matcher(options))
        self._redactor, self._replay_only = redactor, replay_only
        self._tolerant: TolerantSearch | None = None
        self._stale: StaleSearch | None = None
        # The short cut compares requests before redaction, so `redact=` rules it out.
        self._shortcut = Shortcut(self.index) if replay_only and not options.redact else None
        if not self._shortcut:
            redactor()  # It learns the keys that are in the environment now.

    def guess(self, request: Request) -> int | None:
        """The recording that probably has this request's bytes. Pass it on to `take`."""
        return self._shortcut.guess(request) if self._shortcut else None

    def take(
        self,
        request: AnyRequest,
        guess: int | None = None,
        older: AnyRequest | None = None,
        call_id: str = "",
    ) -> tuple[AnyRequest, int | None]:
        """The request as it is stored, and the number of the recording that answers it, if any.

        `older` is another form in which an earlier release may have stored the request.
        """
        index = self.index
        in_turn = not call_id or self._is_next(call_id)
        if self._shortcut and in_turn and (found := self._shortcut.take(request, guess)):
            return found
        redacted = request.redacted(self._redactor())
        key = index.matcher.key(redacted)
        if (number := index.take(key, call_id)) is not None:
            return redacted, number
        for form in filter(None, (request, older)):
            if index.first_unused < len(index.recordings) and (found := self._search().take(form)):
                return found
        if (
            isinstance(request, Invocation)
            and request.method == "MCP"
            and describes_server(request.name)
        ):
            return redacted, max((n for n in index.used if index.keys[n] == key), default=None)
        return redacted, index.take_again(key)

    def stale_candidates(self, request: AnyRequest) -> list[int]:
        """The unused recordings that differ from a redacted request only in prompt or model."""
        if self._stale is None:
            from agentic_test.cassette.matching.stale import StaleSearch

            self._stale = StaleSearch(self.index)
        return self._stale.candidates(request)

    @property
    def hidden_values(self) -> set[str]:
        """The texts that requests had where their recordings have `[REDACTED]`."""
        return set(self._tolerant.hidden_values) if self._tolerant else set()

    def _is_next(self, call_id: str) -> bool:
        upcoming = self.index.recordings[self.index.first_unused : self.index.first_unused + 1]
        return any(getattr(recording, "call_id", "") == call_id for recording in upcoming)

    def _search(self) -> "TolerantSearch":
        if self._tolerant is None:
            from agentic_test.cassette.matching.tolerant import TolerantSearch

            redactor = self._redactor()
            self._tolerant = TolerantSearch(self.index, redactor, accept_older=self._replay_only)
        return self._tolerant
