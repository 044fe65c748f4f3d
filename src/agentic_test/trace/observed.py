"""`ObservedCall`: one exchange with a provider, and what can be read from it.

Every exchange is one of three things: a generation that we read, a generation that we could not
read, or not a generation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from msgspec.structs import replace

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.evidence import (
    broken_off,
    read_reply,
    reports_generated_tokens,
    unread_tool_call,
)
from agentic_test.dialects.failures import named_outage
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import UNREAD, unread_route
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.errors import DialectError
from agentic_test.wire.bodies import EmptyBody, RequestBody, parse_response_body
from agentic_test.wire.messages import Response


class Reading(NamedTuple):
    """What a response says. `problem` is set if `reply` may not be all that a model generated."""

    reply: Reply | None = None
    problem: str | None = None


def read_generation(route: Route, response: Response) -> Reading:
    """Read the response to a request for a generation."""
    dialect = route.dialect
    try:
        if reply := read_reply(route, response):
            unread = unread_tool_call(route, response, reply.asks)
            return Reading(reply, unread or broken_off(route, response, reply))
        if dialect.is_other_answer(response.body.fields):
            has_tokens = isinstance(dialect, SocketDialect) and reports_generated_tokens(response)
            return Reading(problem="it reports tokens outside any turn" if has_tokens else None)
    except DialectError as error:
        return Reading(problem=str(error))
    return Reading(problem=f'the dialect "{dialect.name}" found no reply in it')


def _sign_of_generation(route: Route, response: Response) -> str | None:
    """For a request that no dialect takes for a generation: why it may have been one."""
    providers, operation = known_providers(), route.operation
    if route.dialect is not UNREAD and operation not in route.dialect.open_operations:
        return None
    if providers.matches("unread_generation_pattern", operation):
        return f"no dialect reads {operation}"
    if providers.matches("download_path_pattern", operation):  # It may hold a batch's results.
        body = parse_response_body(response.body.to_bytes(), "application/x-ndjson")
        response = replace(response, body=body)
    elif problem := unread_tool_call(route, response, ()):
        return f"no dialect reads {operation}, and {problem}"
    if reports_generated_tokens(response):
        return f"no dialect reads {operation}, and it reports generated tokens"
    return None


@dataclass(eq=False, repr=False)  # It is not redacted, so no repr may show it.
class ObservedCall:
    """One request to a provider, with its response if there was one.

    `outage` is set if the call went live and the provider was down, or could not be reached.
    A service call goes to a service that is not a provider.
    """

    route: Route
    request: RequestBody
    response: Response | None
    replayed: bool = False
    outage: str | None = None
    is_service_call: bool = False
    # Set if a model call was made of which we saw neither the request nor the response.
    gap: str | None = None
    # Where it was sent, without its query. A cassette does not store that, so it may be empty.
    url: str = ""

    @classmethod
    def unseen(cls, reason: str) -> Self:
        """Stands for a model call that we know of and could not watch."""
        return cls(unread_route("", ""), EmptyBody(), None, gap=reason)

    @property
    def answered(self) -> bool:
        """Whether the provider answered without an error."""
        response = self.response
        if response is None or self.outage:
            return False
        return response.status < 300 and not named_outage(response)

    @cached_property
    def reading(self) -> Reading:
        """What the response says, taken by itself. It is empty if this is not a generation."""
        if self.response is None or self.is_service_call or not self.answered:
            return Reading()
        if self.route.generates:
            return read_generation(self.route, self.response)
        return Reading(problem=_sign_of_generation(self.route, self.response))

    @cached_property
    def turns(self) -> list["ObservedCall"]:
        """The call itself, or one for each turn of the model if it is part of a live session."""
        dialect = self.route.dialect
        if not (isinstance(dialect, SocketDialect) and self.response):
            return [self]
        return [
            ObservedCall(self.route, self.request, turn) for turn in dialect.turns(self.response)
        ]

    @property
    def reply(self) -> Reply | None:
        """What the model said, if this is an answered generation that its dialect can read."""
        return self.reading.reply


FORKED = ObservedCall.unseen("a forked process called a model")


def lasting_outage(calls: Sequence[ObservedCall]) -> str | None:
    """The first outage that no retry of the same request got past."""
    for number, call in enumerate(calls):
        if call.outage:
            later = (one for one in calls[number + 1 :] if one.response and not one.outage)
            if (call.route, call.request) not in ((one.route, one.request) for one in later):
                return call.outage
    return None
