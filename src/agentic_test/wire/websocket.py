"""`Conversation`: a WebSocket to a model, as a series of ordinary calls.

Each frame that the client sends is a request. The server's frames are the events of its response,
until the client sends another; a turn that is under way stays in one response to its end. If the
server keeps state, a request holds all frames so far, so that it matches only after the same ones.

The client's audio makes no request, and is kept as a hash. The `id` of an event says how many more
frames the client had sent before it, so that replay does not deliver it sooner.

This module does no I/O. The adapters drive it.
"""

import base64
import hashlib
import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, Protocol

from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.wire import scope
from agentic_test.wire.bodies import JsonBody, StreamBody
from agentic_test.wire.calls import is_sending, unintercepted
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.jsontext import NOT_JSON, encode, parse
from agentic_test.wire.messages import SOCKET_METHOD, NetworkFault, Request, StubResponse
from agentic_test.wire.streams import WRITERS, Event

Frame = str | bytes
NORMAL_CLOSE, ABNORMAL_CLOSE = 1000, 1006
NORMAL_CODES = (1000, 1001, 1005)
# How long a reader waits in replay for a frame that only a further request could bring, if it sent
# the last request itself, and if it did not.
_PATIENCE = {True: 5.0, False: 60.0}


class SocketProtocol(Protocol):
    """What a dialect says about its frames."""

    # Whether the server keeps state, so that an answer depends on all frames before it.
    keeps_state: bool

    def is_audio(self, frame: Any) -> bool:
        """Whether a client's frame holds only audio or video."""

    def turn_event(self, frame: Any) -> Literal["start", "end"] | None:
        """Whether a server's frame starts or ends one of the model's turns."""


# Returns the protocol for a handshake, or None if we cannot record it. `dialects` adds it.
protocol_finders: list[Callable[[Request], SocketProtocol | None]] = []


class Closed(NamedTuple):
    """The server has closed the connection."""

    code: int
    reason: str


def conversation_for(
    url: str, headers: dict[str, str], subprotocols: Collection[str] = ()
) -> "Conversation | None":
    """A conversation, if a handler may want this WebSocket and we can record it."""
    # A client that cannot set headers sends its key as a subprotocol. Redaction must learn it.
    keys = [found[1] for name in subprotocols if (found := re.search(r"api-key\.(.+)", name))]
    headers = {"x-api-key": keys[0], **headers} if keys else headers
    handshake = Request("GET", url, headers)
    handshake.protocol = "WebSocket"
    handlers = () if is_sending.get() else scope.owners()[0]
    if not handlers or any(handler.excludes(handshake) for handler in handlers):
        return None
    protocol = next(filter(None, (find(handshake) for find in protocol_finders)), None)
    if protocol is None:
        return None
    conversation = Conversation(handshake, protocol, any(h.may_answer for h in handlers))
    conversation.subprotocol = next(iter(subprotocols), None)
    return conversation


def _event_of(frame: Frame) -> Event:
    if (value := parse(frame)) is NOT_JSON:
        if isinstance(frame, str):  # In an event's text, a carriage return would end the line.
            return {"event": "quoted", "data": frame} if "\r" in frame else {"text": frame}
        return {"event": "base64", "text": base64.b64encode(frame).decode()}
    return {"data": value} if isinstance(frame, str) else {"event": "binary", "data": value}


def _frame_of(event: Event) -> Frame | Closed:
    kind = event.get("event")
    if kind == "close":
        return Closed(event["data"]["code"], event["data"]["reason"])
    if kind == "quoted":
        return str(event["data"])
    data = encode(event["data"]) if "data" in event else event.get("text", "").encode()
    if kind == "base64":
        return base64.b64decode(data)
    return data if kind == "binary" else data.decode()


class Conversation:
    """One connection's calls. It is `live` once an adapter has opened the real connection."""

    # The subprotocol that a server would choose, for a connection that is never made.
    subprotocol: str | None = None

    def __init__(self, handshake: Request, protocol: SocketProtocol, may_replay: bool) -> None:
        self._handshake, self._protocol = handshake, protocol
        self._may_replay = may_replay
        self.live = False
        self.closed: Closed | None = None
        self._lock = threading.RLock()
        self._history: list[Any] = []
        self._audio: Any = None
        self._sent = 0
        self._last_sender: object = None
        # Frames that a recording has answered, which the server needs if we go live after all.
        self._unsent: list[Frame] = []
        self._replayed_a_turn = False
        # How many of a live server's frames the client already has from a recording.
        self._to_skip = 0
        # Replayed frames, each with how many frames the client must have sent first.
        self._replayed: deque[tuple[int, Event]] = deque()
        # The live responses that are not complete, each with the number of its request's frame.
        self._open: deque[tuple[int, ResponseCollector]] = deque()
        self._in_turn = False

    def open(self) -> bool:
        """Begin. True if the adapter is to open the real connection now."""
        with self._lock:
            if self._protocol.keeps_state:
                return not self._dispatch(None)
            return not self._may_replay

    @contextmanager
    def going_live(self) -> Iterator[None]:
        """A block in which the adapter opens the real connection."""
        try:
            with unintercepted():
                yield
        except Exception as error:
            self.fail(error)
            raise
        self.live = True

    def send(self, frame: Frame) -> list[Frame]:
        """Take a frame from the client. Returns the frames that the real server is to get."""
        with self._lock:
            self._sent, self._last_sender = self._sent + 1, scope.current_caller()
            value = _event_of(frame)
            value = value.get("data", value)
            if self._protocol.is_audio(value):
                self._audio = self._audio or hashlib.sha256()
                self._audio.update(encode(_without_id(value)))
                replayed = not self.live
            else:
                replayed = self._dispatch(value)
            if replayed and not self._protocol.keeps_state:
                return []
            self._unsent.append(frame)
            if replayed:
                return []
            frames, self._unsent = self._unsent, []
            return frames

    def _body(self, frame: Any) -> Any:
        if not self._protocol.keeps_state:
            return frame
        if self._audio:
            self._history.append({"audio": {"sha256": self._audio.hexdigest()}})
        self._audio = None
        if frame is not None:
            self._history.append(frame)
        return {"frames": list(self._history)}

    def _dispatch(self, frame: Any) -> bool:
        """Offer the request for a frame to the handlers. True if one has answered it."""
        body = JsonBody(self._body(frame))
        request = Request(
            SOCKET_METHOD, self._handshake.url, self._handshake.headers, body.to_bytes()
        )
        request.body = body
        call = scope.start_call(request)
        if stub := call and call.dispatch():
            self._queue(stub)
            return True
        collector = call and call.collector
        if self._replayed_a_turn and self._protocol.keeps_state:
            error = CassetteError(
                "A WebSocket session has changed after its first answer was replayed, and a real "
                "server cannot take it up from there. Record it anew: set AGENTIC_RECORD=1."
            )
            if collector:
                collector.fail(error)
            raise error
        if collector:
            collector.went_live = True
            collector.begin(200, {"content-type": "text/event-stream"})
            self._open.append((self._sent, collector))
        if not self._in_turn:
            self._complete_responses(leaving=1)
        return False

    def _queue(self, stub: StubResponse) -> None:
        body = stub.response.body
        if isinstance(body, StreamBody):
            events = list(body.events)
        else:  # It is a fake's error.
            events = [{"data": {"type": "error", "status": stub.response.status, **body.fields}}]
        self._replayed += [(self._sent + int(event.get("id") or 0), event) for event in events]
        turns = (self._protocol.turn_event(event.get("data")) for event in events)
        self._replayed_a_turn = self._replayed_a_turn or any(turns)
        if self._protocol.keeps_state:
            self._to_skip += len(events)

    def _complete_responses(self, *, leaving: int) -> None:
        """End the oldest live responses, until only this many are open."""
        while len(self._open) > leaving:
            self._open.popleft()[1].end("whole")

    def next_replayed(self) -> Frame | Closed | None:
        """The next frame from a recording, or None if there is none for the client yet."""
        with self._lock:
            if self._replayed and self._replayed[0][0] <= self._sent:
                frame = _frame_of(self._replayed.popleft()[1])
                if isinstance(frame, Closed):
                    self.closed = frame
                return frame
            return self.closed if not self.live else None

    @property
    def reads_live(self) -> bool:
        """Whether the next frame is to come from the real server."""
        return self.live and not self._replayed

    @property
    def patience(self) -> float:
        """For how many seconds the caller may wait for a replayed frame."""
        return _PATIENCE[self._last_sender in (None, scope.current_caller())]

    def starved(self) -> CassetteError:
        """The error for a reader that has run out of patience."""
        return CassetteMismatchError(
            "The client waits for a WebSocket frame that it did not read when this was recorded. "
            "If the change is intended, record the cassette again: set AGENTIC_RECORD=1.",
            cause="a WebSocket was read further than when it was recorded",
        )

    def received(self, frame: Frame) -> bool:
        """Take a frame from the real server. False if the client has had it from a recording."""
        with self._lock:
            if self._to_skip:
                self._to_skip -= 1
                return False
            event = _event_of(frame)
            self._add(event)
            if turn := self._protocol.turn_event(event.get("data")):
                self._in_turn = turn == "start"
            if turn == "end":
                if self._open and not self._protocol.keeps_state:
                    self._open.popleft()[1].end("whole")
                self._complete_responses(leaving=1)
            return True

    def _add(self, event: Event) -> None:
        if self._open:
            number, collector = self._open[0]
            if self._sent > number:
                event = event | {"id": str(self._sent - number)}
            collector.feed(WRITERS["sse"]([event]))

    def fail(self, error: BaseException) -> None:
        """Note that the real connection could not be opened, or has broken."""
        with self._lock:
            while self._open:
                self._open.popleft()[1].fail(error)

    def server_closed(self, code: int, reason: str) -> None:
        """Note that the real connection has ended. An abnormal end is an outage."""
        with self._lock:
            if self.closed is None and code not in NORMAL_CODES:
                self.fail(NetworkFault("broken", reason))
            elif self.closed is None:
                self._add({"event": "close", "data": {"code": code, "reason": reason}})
            self._end(Closed(code, reason))

    def close(self) -> None:
        """Note that the client closes the connection. Audio since its last request is checked."""
        with self._lock:
            try:
                if self._audio and self.closed is None:
                    with suppress(CassetteError):  # The cassette raises it again when it closes.
                        self._dispatch(None)
            finally:
                self._replayed.clear()
                self._end(Closed(NORMAL_CLOSE, ""))

    def _end(self, closed: Closed) -> None:
        self.closed = self.closed or closed
        self._complete_responses(leaving=0)


def _without_id(frame: Any) -> Any:
    return {k: v for k, v in frame.items() if k != "event_id"} if isinstance(frame, dict) else frame
