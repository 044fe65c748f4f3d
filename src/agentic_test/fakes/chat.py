"""`FakeChatModel`: answer any SDK's model calls from a script, each in its own dialect."""

# The fields of a FakeReply are private to this module.
# ruff: noqa: SLF001

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Self

from agentic_test.cassette.traffic import PLACEHOLDER_LOGIN
from agentic_test.dialects import damage, rejections
from agentic_test.dialects.base import Route
from agentic_test.dialects.built_in import BUILT_IN_DIALECTS
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, Usage
from agentic_test.dialects.damage import Fault
from agentic_test.dialects.handler import ModelCallHandler, describe_call, refuse_late
from agentic_test.dialects.json_access import Json, first, text
from agentic_test.dialects.placeholders import placeholders_for_block
from agentic_test.dialects.routing import is_login, route_of
from agentic_test.errors import DialectError, FakeError
from agentic_test.project.settings import find_project
from agentic_test.wire import interception
from agentic_test.wire.calls import Call, Layer
from agentic_test.wire.jsontext import compact
from agentic_test.wire.messages import StubResponse, dropped_connection
from agentic_test.wire.tool_dispatch import TOOL_HOOKS, ToolHandler, ToolUse, taken_over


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
    _status: int = 500
    _message: str | None = None
    _retry_after: float | None = None
    _fault: Fault | None = None
    _functions: tuple[FunctionType, ...] = ()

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
        return cls(_fault="rate_limit", _retry_after=retry_after)

    @classmethod
    def server_error(cls, status: int = 500, message: str | None = None) -> Self:
        """An error on the provider's side."""
        if not 500 <= status < 600:
            raise ValueError(f"A server error has a status from 500 to 599, not {status}.")
        return cls(_fault="server_error", _status=status, _message=message)

    @classmethod
    def context_overflow(cls) -> Self:
        """The provider's error for a prompt that is too long."""
        return cls(_fault="context_overflow")

    @classmethod
    def timeout(cls) -> Self:
        """The client raises its read timeout, without waiting."""
        return cls(_fault="timeout")

    @classmethod
    def broken_stream(cls, text: str = "This answer never") -> Self:
        """The connection drops after `text`. A call that is not streamed gets half of its body."""
        return cls(Reply(text), _fault="broken_stream")

    @classmethod
    def outage(cls) -> Self:
        """Status 503, for this call and every later one."""
        return cls(_fault="outage")

    @classmethod
    def empty_reply(cls) -> Self:
        """A reply with one choice and no content."""
        return cls(_fault="empty_reply")

    @classmethod
    def cut_off(cls, whole: "str | FakeReply" = "This answer is longer than the limit.") -> Self:
        """The token limit ends `whole` in the middle of its text, or of its last argument."""
        if isinstance(whole, str):
            whole = cls.text(whole)
        if whole._fault:
            raise ValueError(f"cut_off takes a text or a tool call, not {whole._fault}.")
        return cls(whole._reply, _fault="cut_off")

    @classmethod
    def malformed_arguments(cls, name: str = "") -> Self:
        """A call whose arguments are not JSON. Without `name`, of the first tool offered."""
        return replace(cls.tool_call(name), _fault="malformed_arguments")

    @classmethod
    def unknown_tool(cls, name: str = "", arguments: Mapping[str, Any] | None = None) -> Self:
        """A call of a tool that is not offered. Without `name`, one is made up."""
        if name:
            return cls.tool_call(name, arguments)
        return replace(cls.tool_call(name, arguments), _fault="unknown_tool")

    @classmethod
    def tool_error(
        cls, tool: str | Callable[..., Any] = "", arguments: Mapping[str, Any] | None = None
    ) -> Self:
        """A call of a tool, which raises `InjectedToolError` and does not run.

        `tool` is the name of a framework's or an MCP server's tool, or a function that your own
        code calls. Without it, the first tool that is offered is called.
        """
        if isinstance(tool, str):
            return replace(cls.tool_call(tool, arguments), _fault="tool_error")
        if not isinstance(function := getattr(tool, "__func__", tool), FunctionType):
            raise TypeError(f"tool_error takes a tool's name or a Python function, not {tool!r}.")
        return replace(cls.tool_error(function.__name__, arguments), _functions=(function,))

    def _asks(self, route: Route, request: FakeRequest) -> tuple[ToolRequest, ...]:
        """Its tool calls. For a fault that names no tool, the first one that is offered."""
        asks = self._reply.asks
        if self._fault in ("malformed_arguments", "tool_error") and not asks[0].name:
            tool = first(route.dialect.tools(request.body))
            name = text(tool, "name") or "tool"
            return (replace(asks[0], name=name, namespace=text(tool, "namespace")),)
        return asks

    def respond(self, route: Route, request: FakeRequest, number: int) -> StubResponse:
        """This entry as the answer to call `number`. `FakeChatModel` calls it; tests need not."""
        if self._fault == "rate_limit":
            return StubResponse(damage.rate_limited(route, self._retry_after))
        if self._fault == "server_error":
            return StubResponse(route.dialect.write_error(self._status, self._message))
        # The history may have ids from an earlier fake, and a provider rejects a repeated one.
        history = compact(request.body)
        while f"call_{number}_" in history or f'fake_{number}"' in history:
            number += 1
        reply, asks = self._reply, self._asks(route, request)
        asks = tuple(replace(ask, id=f"call_{number}_{n}") for n, ask in enumerate(asks))
        sent = sum(len(message.text) for message in request.messages)
        received = len(reply.text) + sum(len(ask.arguments_text) for ask in asks)
        usage = reply.usage or Usage(sent // 4 + 1, received // 4 + 1)
        reply = replace(reply, asks=asks, usage=usage, model=request.model, id=f"fake_{number}")
        if self._fault == "broken_stream":  # The script has the part that arrives, so none is cut.
            return StubResponse(damage.broken_after(route, request.body, reply), dropped_connection)
        if self._fault:
            return StubResponse(damage.damaged(self._fault, route, request.body, reply))
        return StubResponse(route.dialect.write(reply, route.operation, request.body))


class FakeChatModel(ModelCallHandler, ToolHandler):
    """Answers the model calls in a `with` block from a script, in order. It needs no key.

    An SDK's own retries use up entries too. A request that the provider would reject gets its
    status 400, and uses up none. `requests` lists what was sent.
    """

    layer = Layer.FAKE

    def __init__(self, script: Iterable[str | FakeReply]) -> None:
        entries = [script] if isinstance(script, str) else list(script)
        if wrong := [entry for entry in entries if not isinstance(entry, str | FakeReply)]:
            raise TypeError(f"A script holds texts and FakeReply objects, not {wrong[0]!r}.")
        self._script = [FakeReply.text(e) if isinstance(e, str) else e for e in entries]
        self._lock = threading.RLock()
        self._error: FakeError | None = None
        self._while_open = ExitStack()
        self._used = 0
        self._is_down = False
        self._signatures: set[str] = set()
        # The tools that are to raise on their next call.
        self._failing: list[str] = []
        self.requests: list[FakeRequest] = []

    def __enter__(self) -> Self:
        project = find_project()
        project.load_plugins()
        self.exclude = project.exclude
        self._while_open.enter_context(placeholders_for_block())
        for entry in self._script:
            for function in entry._functions:
                self._while_open.enter_context(taken_over(function))
            if entry._fault == "tool_error":
                self._while_open.enter_context(interception.held_with_threads(TOOL_HOOKS))
        self._while_open.enter_context(interception.attached(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._while_open.close()
        if self.fork and self.fork.refused:
            self._fail("FakeChatModel could not answer a call in a forked process.")
        if self._failing:
            name, self._failing = self._failing[0], []
            self._fail(
                f"FakeReply.tool_error could not make {name} fail: no call of it was seen. If your "
                f"own code calls it, give the function itself: FakeReply.tool_error({name})."
            )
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
        request = FakeRequest(route.dialect.name, model, messages, body)
        try:
            with self._lock:
                self.requests.append(request)
                return self._answer(route, request)
        except NotImplementedError as error:
            raise self._fail(
                f"FakeChatModel cannot answer {route.operation}: {error}. Add that method to the "
                "dialect, or use a cassette instead."
            ) from None
        except DialectError as error:
            raise self._fail(str(error)) from error

    def _answer(self, route: Route, request: FakeRequest) -> StubResponse:
        if self._is_down:
            return FakeReply.outage().respond(route, request, self._used)
        if rules := rejections.rejected_rules(route, request.body, self._signatures):
            return StubResponse(rejections.rejection(route, rules[0]))
        self._used += 1
        if self._used > len(self._script):
            raise self._fail(
                f"The script is exhausted: it has {len(self._script)} entries, and this is call "
                f"{self._used}. An SDK's retries count as calls. Add an entry, or set "
                "max_retries=0."
            )
        entry = self._script[self._used - 1]
        self._is_down = entry._fault == "outage"
        answer = entry.respond(route, request, self._used)
        if entry._fault == "tool_error":
            self._failing.append(entry._asks(route, request)[0].name)
        self._signatures |= rejections.signatures_in(answer.response)
        return answer

    def handle_tool(self, use: ToolUse) -> None:
        """Make the call that `FakeReply.tool_error` has asked for raise."""
        with self._lock:
            if use.name not in self._failing:
                return
            self._failing.remove(use.name)
        use.fail(use.name)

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
