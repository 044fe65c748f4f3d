"""Trace and ModelCall."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Message, Reply, Usage
from agentic_test.dialects.failures import outage
from agentic_test.dialects.json_access import Json, text, without_reasoning
from agentic_test.trace.tool_calls import Pairing, ToolCall
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Response


@dataclass(frozen=True, eq=False)
class ObservedCall:
    """One request with what came back, if anything did."""

    route: Route
    request: Body
    response: Response | None
    replayed: bool = False

    @property
    def answered(self) -> bool:
        response = self.response
        return response is not None and response.status < 300 and not outage(response)

    @cached_property
    def reply(self) -> Reply | None:
        if self.response is None or not (self.route.generates and self.answered):
            return None
        return self.route.dialect.read(self.response)

    @property
    def unreadable(self) -> bool:
        """A model answered, and what it said is unknown."""
        embedding = re.search("embed|rerank", self.route.model)
        return self.route.generates and self.answered and not self.reply and not embedding


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One answered generation call. `usage` is None where the provider reported none."""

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

    @property
    def messages(self) -> list[Message]:
        """What the model was given, including the turns that the server kept for it."""
        parts, call = [self._sent], self._previous
        while call and (reply := call._observed.reply):
            # Instructions are not carried over from an earlier response.
            kept = [message for message in call._sent if message.role != "system"]
            parts.append([*kept, Message("assistant", reply.text, reply.asks)])
            call = call._previous
        return [message for part in reversed(parts) for message in part]

    @property
    def tools(self) -> list[Json]:
        """The tools on offer, as the request described them."""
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
    """The model calls of a run, read when first asked for. It grows while the run goes on."""

    def __init__(self, source: Callable[[], Sequence[ObservedCall]] = tuple) -> None:
        self._source = source
        self._read: tuple[list[ObservedCall], list[ModelCall]] = [], []

    @property
    def calls(self) -> list[ModelCall]:
        observed_calls = list(self._source())
        if observed_calls != self._read[0]:
            self._read = observed_calls, _read_calls(observed_calls)
        return list(self._read[1])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Each call that a model asked the application to run, once."""
        return [tool_call for call in self.calls for tool_call in call.tool_calls]

    @property
    def provider_tool_calls(self) -> list[ToolCall]:
        """The tools that the provider ran itself, such as a web search."""
        return [tool_call for call in self.calls for tool_call in call.provider_tool_calls]

    @property
    def steps(self) -> int:
        return len(self.calls)

    @property
    def usage(self) -> Usage:
        """The sum over the calls that reported any."""
        return sum((call.usage for call in self.calls if call.usage), Usage())

    @property
    def answer(self) -> str | None:
        """The text of the last reply without its reasoning, or None if no model replied."""
        calls = self.calls
        return without_reasoning(calls[-1].text) if calls else None

    def __repr__(self) -> str:
        return f"<Trace of {self.steps} steps, tools {[call.name for call in self.tool_calls]}>"


def observed_calls_of(trace: Trace) -> Sequence[ObservedCall]:
    """All that was seen, with the calls that failed or could not be read."""
    return trace._source()
