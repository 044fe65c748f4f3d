"""`Trace` and `ModelCall`: model traffic, read as the steps of an agent."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Message, Reply, Usage
from agentic_test.dialects.failures import outage
from agentic_test.dialects.json_access import Json, text, without_reasoning
from agentic_test.errors import DialectError
from agentic_test.trace.tool_calls import Pairing, ToolCall
from agentic_test.wire.bodies import RequestBody
from agentic_test.wire.messages import Response


class ObservedCall:
    """One request to a provider, with its response if there was one."""

    def __init__(
        self, route: Route, request: RequestBody, response: Response | None, replayed: bool = False
    ) -> None:
        self.route = route
        self.request = request
        self.response = response
        self.replayed = replayed

    @property
    def answered(self) -> bool:
        """Whether the provider answered without an error."""
        response = self.response
        return response is not None and response.status < 300 and not outage(response)

    @cached_property
    def _reading(self) -> Reply | str | None:
        """The reply, or why it cannot be read. None if this is not an answered generation."""
        if self.response is None or not (self.route.generates and self.answered):
            return None
        dialect = self.route.dialect
        try:
            return (
                dialect.read(self.response) or f'the dialect "{dialect.name}" found no reply in it'
            )
        except DialectError as error:
            return str(error)

    @property
    def reply(self) -> Reply | None:
        """What the model said, if this is an answered generation that its dialect can read."""
        return self._reading if isinstance(self._reading, Reply) else None

    @property
    def why_unreadable(self) -> str | None:
        """If a model answered and we cannot tell what it said: the reason."""
        if not isinstance(self._reading, str) or re.search("embed|rerank", self.route.model):
            return None
        return self._reading


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One answered generation. `usage` is None if the provider reported none."""

    model: str
    text: str
    tool_calls: list[ToolCall]
    provider_tool_calls: list[ToolCall]
    usage: Usage | None
    finish_reason: str | None
    _observed: ObservedCall = field(repr=False)
    _previous: "ModelCall | None" = field(repr=False)

    @cached_property
    def _sent(self) -> list[Message]:
        return self._observed.route.dialect.messages(self._observed.request.fields)

    def _as_history(self) -> tuple[list[Message], "ModelCall | None"]:
        """What the server keeps of this call for the next one, and the call before this one."""
        kept = [message for message in self._sent if message.role != "system"]
        reply = self._observed.reply or Reply()
        return [*kept, Message("assistant", reply.text, reply.asks)], self._previous

    @property
    def messages(self) -> list[Message]:
        """What the model was given, including the turns that the server kept for it."""
        parts, call = [self._sent], self._previous
        while call:
            history, call = ModelCall._as_history(call)
            parts.append(history)
        return [message for part in reversed(parts) for message in part]

    @property
    def dialect(self) -> str:
        """The name of the call's API, such as "openai-chat"."""
        return self._observed.route.dialect.name

    @property
    def tools(self) -> list[Json]:
        """The tools that the request offered, as it described them."""
        return self._observed.route.dialect.tools(self._observed.request.fields)


def _read_calls(observed_calls: Sequence[ObservedCall]) -> list[ModelCall]:
    calls: list[ModelCall] = []
    by_id: dict[str, ModelCall] = {}
    pairing = Pairing()
    for observed in observed_calls:
        dialect, request = observed.route.dialect, observed.request.fields
        reply = observed.reply
        # A request that failed still shows that the tools ran; its retry shows them again.
        if pairing.open:
            pairing.collect(dialect.messages(request))
        if reply is None:
            continue
        asked, provider_ran = (
            [ToolCall(a.name, a.arguments, id=a.id) for a in reply.asks if a.by_provider is flag]
            for flag in (False, True)
        )
        for tool_call in asked:
            pairing.expect(tool_call)
        call = ModelCall(
            reply.model or observed.route.model or text(request, "model"),
            reply.text,
            asked,
            provider_ran,
            reply.usage,
            reply.finish_reason,
            observed,
            by_id.get(dialect.continues(request)),
        )
        calls.append(call)
        if reply.id:
            by_id[reply.id] = call
    return calls


class Trace:
    """The model calls of a run. It grows while the run goes on, and is read on first use."""

    def __init__(self, source: Callable[[], Sequence[ObservedCall]] = tuple) -> None:
        self._source = source
        self._read: tuple[list[ObservedCall], list[ModelCall]] = [], []

    @property
    def calls(self) -> list[ModelCall]:
        """The answered generations, in order."""
        observed_calls = list(self._source())
        if observed_calls != self._read[0]:
            self._read = observed_calls, _read_calls(observed_calls)
        return list(self._read[1])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls that a model asked the application to run, each once."""
        return [tool_call for call in self.calls for tool_call in call.tool_calls]

    @property
    def provider_tool_calls(self) -> list[ToolCall]:
        """The tools that the provider ran itself, such as a web search."""
        return [tool_call for call in self.calls for tool_call in call.provider_tool_calls]

    @property
    def steps(self) -> int:
        """The number of answered generations."""
        return len(self.calls)

    @property
    def usage(self) -> Usage:
        """The tokens of all calls that reported any."""
        return sum((call.usage for call in self.calls if call.usage), Usage())

    @property
    def answer(self) -> str | None:
        """The text of the last reply without its reasoning, or None if no model replied."""
        calls = self.calls
        return without_reasoning(calls[-1].text) if calls else None

    @property
    def unreadable_calls(self) -> list[str]:
        """For each generation whose answer could not be read, the reason.

        These are not in `calls`. A check that needs every call cannot decide if there is one.
        """
        return [reason for observed in self._source() if (reason := observed.why_unreadable)]

    @property
    def last_call_failed(self) -> bool:
        """Whether the last request got no response, or an error."""
        return any(not observed.answered for observed in self._source()[-1:])

    def snapshot(self) -> "Trace":
        """A copy that no longer grows, and that keeps no cassette or handler in memory."""
        return Trace(partial(tuple, list(self._source())))

    def __repr__(self) -> str:
        return f"<Trace of {self.steps} steps, tools {[call.name for call in self.tool_calls]}>"
