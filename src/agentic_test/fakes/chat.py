"""FakeChatModel: one script that answers every SDK in its own dialect."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from agentic_test.cassette.placeholders import FOR_BLOCKS
from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, Usage
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.errors import FakeError
from agentic_test.wire import interception
from agentic_test.wire.bodies import Body
from agentic_test.wire.calls import Call
from agentic_test.wire.messages import NetworkFault, Request, Response, StubResponse
from agentic_test.wire.scope import Handler, Layer


@dataclass(frozen=True, slots=True)
class FakeReply:
    """One entry of a script. Make it with a class method; a plain string is `FakeReply.text`."""

    _reply: Reply = Reply()  # noqa: RUF009
    _status: int = 200
    _message: str | None = None
    _retry_after: float | None = None
    _fault: Literal["timeout", "broken"] | None = None

    @classmethod
    def text(cls, text: str, *, usage: Usage | None = None) -> Self:
        """Without `usage`, four characters count as one token."""
        return cls(Reply(text, usage=usage))

    @classmethod
    def tool_call(cls, name: str, arguments: Mapping[str, Any] | str | None = None) -> Self:
        """Text is sent as it is, so that it can be broken JSON."""
        return cls.tool_calls((name, arguments or {}))

    @classmethod
    def tool_calls(cls, *calls: tuple[str, Mapping[str, Any] | str], text: str = "") -> Self:
        asks = (
            ToolRequest("", name, given if isinstance(given, str) else dict(given))
            for name, given in calls
        )
        return cls(Reply(text, tuple(asks)))

    @classmethod
    def refusal(cls, text: str = "I cannot help with that.") -> Self:
        return cls(Reply(text, refused=True))

    @classmethod
    def rate_limit(cls, retry_after: float | None = 1) -> Self:
        return cls(_status=429, _retry_after=retry_after)

    @classmethod
    def server_error(cls, status: int = 500, message: str | None = None) -> Self:
        if not 500 <= status < 600:
            raise ValueError(f"A server error has a status from 500 to 599, not {status}.")
        return cls(_status=status, _message=message)

    @classmethod
    def context_overflow(cls) -> Self:
        return cls(_status=400)

    @classmethod
    def timeout(cls) -> Self:
        """The client's read times out, at once."""
        return cls(_fault="timeout")

    @classmethod
    def broken_stream(cls, text: str = "This answer never") -> Self:
        """The connection drops after `text`. A plain call gets half of its body."""
        return cls(Reply(text), _fault="broken")


@dataclass(frozen=True, slots=True)
class FakeRequest:
    dialect: str
    model: str
    messages: list[Message]
    body: Json


def _broken(route: Route, reply: Reply, body: Json) -> StubResponse:
    # The events end where they part from those of a longer answer.
    response, longer = (
        route.dialect.write(replace(reply, text=reply.text + more), route.operation, body)
        for more in (" a", " b")
    )
    if response.body.streamed:
        pairs = zip(response.body.value, longer.body.value, strict=True)
        shared = next(n for n, (one, other) in enumerate(pairs) if one != other)
        part = Body(response.body.kind, response.body.value[:shared])
    else:
        data = response.body.to_bytes()
        part = Body("text", data[: len(data) // 2].decode(errors="ignore"))
    dropped = NetworkFault("broken", "peer closed connection without sending complete message body")
    return StubResponse(Response(200, response.headers, part, cut=True), lambda: dropped)


class FakeChatModel(Handler):
    """Answers each model call in a `with` block from the script, in order. No key is needed.

    An SDK's own retries take entries too. `requests` holds what was asked.
    """

    layer = Layer.FAKE

    def __init__(self, script: Iterable[str | FakeReply]) -> None:
        entries = [script] if isinstance(script, str) else list(script)
        if wrong := [entry for entry in entries if not isinstance(entry, str | FakeReply)]:
            raise TypeError(f"A script holds texts and FakeReply objects, not {wrong[0]!r}.")
        self._script = [FakeReply.text(e) if isinstance(e, str) else e for e in entries]
        self._lock = threading.Lock()
        self._error: FakeError | None = None
        self._exit = ExitStack()
        self.requests: list[FakeRequest] = []

    def __enter__(self) -> Self:
        self._exit.enter_context(FOR_BLOCKS.held())
        self._exit.enter_context(interception.attached(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._exit.close()
        ours, self._error = self._error, None
        if ours and ours is not error and isinstance(error, Exception | None):
            raise ours  # The agent may have swallowed it.

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def wants(self, request: Request) -> bool:
        return may_be_model_call(request)

    def handle(self, call: Call) -> StubResponse | None:
        route = route_of(call.request)
        if route is None:
            return None
        if not route.generates or route.dialect.name == "openai":
            if call.reaches(Layer.CASSETTE):
                return None
            raise self._fail(
                f"FakeChatModel answers chat calls, and this is {route.operation}. "
                "Put use_cassette around the block for it."
            )
        body = call.request.body.fields
        model, messages = route.model or text(body, "model"), route.dialect.messages(body)
        with self._lock:
            self.requests.append(FakeRequest(route.dialect.name, model, messages, body))
            number = len(self.requests)
        if number > len(self._script):
            raise self._fail(
                f"The script is exhausted: it has {len(self._script)} entries, and this is call "
                f"{number}. An SDK's retries count as calls. Add an entry, or set max_retries=0."
            )
        return self._answer(self._script[number - 1], number, route, self.requests[number - 1])

    def _fail(self, message: str) -> FakeError:
        error = FakeError(message)
        self._error = self._error or error
        return error

    def _answer(
        self, entry: FakeReply, number: int, route: Route, asked: FakeRequest
    ) -> StubResponse:
        if entry._fault == "timeout":
            raise NetworkFault("timeout", "The read operation timed out")
        if entry._status != 200:
            error = route.dialect.write_error(entry._status, entry._message)
            wait = {} if entry._retry_after is None else {"retry-after": f"{entry._retry_after:g}"}
            return StubResponse(Response(error.status, {**error.headers, **wait}, error.body))
        reply = entry._reply
        asks = tuple(replace(ask, id=f"call_{number}_{n}") for n, ask in enumerate(reply.asks))
        sent = sum(len(message.text) for message in asked.messages)
        said = len(reply.text) + sum(len(ask.arguments_text) for ask in asks)
        usage = reply.usage or Usage(sent // 4 + 1, said // 4 + 1)
        reply = replace(reply, asks=asks, usage=usage, model=asked.model, id=f"fake_{number}")
        if entry._fault:
            return _broken(route, reply, asked.body)
        return StubResponse(route.dialect.write(reply, route.operation, asked.body))
