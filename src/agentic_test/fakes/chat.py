"""`FakeChatModel`: answer any SDK's model calls from a script, each in its own dialect."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from msgspec import structs

from agentic_test.cassette.traffic import PLACEHOLDER_LOGIN
from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, Usage
from agentic_test.dialects.handler import ModelCallHandler, describe_call, refuse_late
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.placeholders import placeholders_for_block
from agentic_test.dialects.routing import BUILT_IN_DIALECTS, is_login, route_of
from agentic_test.errors import DialectError, FakeError
from agentic_test.project.settings import find_project
from agentic_test.wire import interception
from agentic_test.wire.bodies import ResponseBody, StreamBody, TextBody
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.messages import NetworkFault, StubResponse


@dataclass(frozen=True, slots=True)
class FakeRequest:
    """A request that a `FakeChatModel` was sent. `body` is its JSON."""

    dialect: str
    model: str
    messages: list[Message]
    body: Json


@dataclass(frozen=True, slots=True)
class FakeReply:
    """One entry of a script, made with a class method. A plain string means `FakeReply.text`."""

    _reply: Reply = Reply()  # noqa: RUF009
    _status: int = 200
    _message: str | None = None
    _retry_after: float | None = None
    _fault: Literal["timeout", "broken"] | None = None

    @classmethod
    def text(cls, text: str, *, usage: Usage | None = None) -> Self:
        """A reply with this text. Without `usage`, four characters count as one token."""
        return cls(Reply(text, usage=usage))

    @classmethod
    def tool_call(cls, name: str, arguments: Mapping[str, Any] | str | None = None) -> Self:
        """A call of one tool. Arguments given as text are sent as they are, so they can be invalid
        JSON.
        """
        return cls.tool_calls((name, arguments or {}))

    @classmethod
    def tool_calls(cls, *calls: tuple[str, Mapping[str, Any] | str], text: str = "") -> Self:
        """Several tool calls in one reply, each given as a name and arguments."""
        asks = (
            ToolRequest("", name, given if isinstance(given, str) else dict(given))
            for name, given in calls
        )
        return cls(Reply(text, tuple(asks)))

    @classmethod
    def refusal(cls, text: str = "I cannot help with that.") -> Self:
        """The model refuses to answer."""
        return cls(Reply(text, refused=True))

    @classmethod
    def rate_limit(cls, retry_after: float | None = 1) -> Self:
        """Status 429, with a Retry-After header unless `retry_after` is None."""
        return cls(_status=429, _retry_after=retry_after)

    @classmethod
    def server_error(cls, status: int = 500, message: str | None = None) -> Self:
        """An error on the provider's side."""
        if not 500 <= status < 600:
            raise ValueError(f"A server error has a status from 500 to 599, not {status}.")
        return cls(_status=status, _message=message)

    @classmethod
    def context_overflow(cls) -> Self:
        """The provider's error for a prompt that is too long."""
        return cls(_status=400)

    @classmethod
    def timeout(cls) -> Self:
        """The client raises its read timeout, without waiting."""
        return cls(_fault="timeout")

    @classmethod
    def broken_stream(cls, text: str = "This answer never") -> Self:
        """The connection drops after `text`. A call that is not streamed gets half of its body."""
        return cls(Reply(text), _fault="broken")

    def respond(self, route: Route, request: FakeRequest, number: int) -> StubResponse:
        """This entry as the answer to call `number`. `FakeChatModel` calls it; tests need not."""
        if self._fault == "timeout":
            raise NetworkFault("timeout", "The read operation timed out")
        if self._status != 200:
            error = route.dialect.write_error(self._status, self._message)
            wait = {} if self._retry_after is None else {"retry-after": f"{self._retry_after:g}"}
            return StubResponse(structs.replace(error, headers={**error.headers, **wait}))
        reply = self._reply
        asks = tuple(replace(ask, id=f"call_{number}_{n}") for n, ask in enumerate(reply.asks))
        sent = sum(len(message.text) for message in request.messages)
        received = len(reply.text) + sum(len(ask.arguments_text) for ask in asks)
        usage = reply.usage or Usage(sent // 4 + 1, received // 4 + 1)
        reply = replace(reply, asks=asks, usage=usage, model=request.model, id=f"fake_{number}")
        if self._fault == "broken":
            return _broken_response(route, reply, request.body)
        return StubResponse(route.dialect.write(reply, route.operation, request.body))


def _broken_response(route: Route, reply: Reply, request: Json) -> StubResponse:
    # To find where the reply's text ends in any dialect, write two longer replies and keep the
    # events that they share.
    one, other = (
        route.dialect.write(replace(reply, text=reply.text + more), route.operation, request)
        for more in (" a", " b")
    )
    part: ResponseBody
    if isinstance(one.body, StreamBody) and isinstance(other.body, StreamBody):
        pairs = zip(one.body.events, other.body.events, strict=True)
        shared = next(n for n, (first, second) in enumerate(pairs) if first != second)
        part = structs.replace(one.body, events=one.body.events[:shared])
    else:
        data = one.body.to_bytes()
        part = TextBody(data[: len(data) // 2].decode(errors="ignore"))
    dropped = NetworkFault("broken", "peer closed connection without sending complete message body")
    return StubResponse(structs.replace(one, body=part, cut=True), lambda: dropped)


class FakeChatModel(ModelCallHandler):
    """Answers the model calls in a `with` block from a script, in order. It needs no key.

    An SDK's own retries use up entries too. `requests` lists what was sent.
    """

    layer = Layer.FAKE

    def __init__(self, script: Iterable[str | FakeReply]) -> None:
        entries = [script] if isinstance(script, str) else list(script)
        if wrong := [entry for entry in entries if not isinstance(entry, str | FakeReply)]:
            raise TypeError(f"A script holds texts and FakeReply objects, not {wrong[0]!r}.")
        self._script = [FakeReply.text(e) if isinstance(e, str) else e for e in entries]
        self._lock = threading.Lock()
        self._error: FakeError | None = None
        self._while_open = ExitStack()
        self.requests: list[FakeRequest] = []

    def __enter__(self) -> Self:
        project = find_project()
        project.load_plugins()
        self.exclude = project.exclude
        self._while_open.enter_context(placeholders_for_block())
        self._while_open.enter_context(interception.attached(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._while_open.close()
        if self.fork and self.fork.refused:
            self._fail("FakeChatModel could not answer a call in a forked process.")
        ours, self._error, self.fork = self._error, None, None
        if ours and ours is not error and isinstance(error, Exception | None):
            raise ours  # The agent may have swallowed it.

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def handle(self, call: Call) -> StubResponse | None:
        """Answer a chat call with the next entry of the script."""
        route = route_of(call.request)
        if route is None:
            fakes_login = is_login(call.request) and not call.reaches(Layer.CASSETTE)
            return PLACEHOLDER_LOGIN if fakes_login else None
        if not (route.generates and route.dialect.can_write):
            if call.reaches(Layer.CASSETTE):
                return None
            if route.generates and route.dialect not in BUILT_IN_DIALECTS:
                raise self._fail(
                    f"FakeChatModel cannot answer {route.operation}: its dialect has no "
                    "write_answer method. Add one, or use a cassette instead."
                )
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
        entry, request = self._script[number - 1], self.requests[number - 1]
        try:
            return entry.respond(route, request, number)
        except NotImplementedError as error:
            raise self._fail(
                f"FakeChatModel cannot answer {route.operation}: {error}. Add that method to the "
                "dialect, or use a cassette instead."
            ) from None
        except DialectError as error:
            raise self._fail(str(error)) from error

    def handle_unrecordable(self, call: Call) -> None:
        """Refuse a model call that the script cannot answer."""
        if self.claims(call.request):
            raise self._fail(
                f"FakeChatModel cannot answer {describe_call(call.request)}. Have the client use "
                "HTTP through httpx, requests, aiohttp or botocore."
            )

    def handle_late(self, call: Call) -> None:
        """Refuse a model call that would go live because the block has ended."""
        if self.claims(call.request):
            refuse_late(call.request, FakeError, "its FakeChatModel")

    def _fail(self, message: str) -> FakeError:
        if self.fork and self.in_forked_child:
            self.fork.report(refused=True)
        error = FakeError(message)
        self._error = self._error or error
        return error
