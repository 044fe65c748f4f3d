"""`ObservedCall`: one exchange with a provider, and what can be read from it.

Every exchange is one of three things: a generation that we read, a generation that we could not
read, or not a generation. The code that reads one is imported on first use, because a replay that
nobody looks at reads none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self
from urllib.parse import parse_qs

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.failures import named_outage
from agentic_test.dialects.routing import unread_route
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.wire.bodies import EmptyBody, RequestBody
from agentic_test.wire.messages import Response

if TYPE_CHECKING:
    from agentic_test.dialects.evidence import Reading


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
    query: str = ""
    # Who answered, if a recording says so. That counts, and not where a replay was sent.
    served_by: str = ""
    # For each model as which it has been priced: its cost, or why that is not known.
    costs: dict[str, float | str] = field(default_factory=dict, init=False)

    @classmethod
    def unseen(cls, reason: str) -> Self:
        """Stands for a model call that we know of and could not watch."""
        return cls(unread_route("", ""), EmptyBody(), None, gap=reason)

    @cached_property
    def answered(self) -> bool:
        """Whether the provider answered without an error."""
        response = self.response
        if response is None or self.outage:
            return False
        return response.status < 300 and not named_outage(response)

    @cached_property
    def reading(self) -> "Reading":
        """What the response says, taken by itself. It is empty if this is not a generation."""
        from agentic_test.dialects.evidence import Reading, read_generation, sign_of_generation

        if self.response is None or self.is_service_call or not self.answered:
            return Reading()
        if self.route.generates:
            return read_generation(self.route, self.response)
        return Reading(problem=sign_of_generation(self.route, self.response))

    @property
    def turns(self) -> list["ObservedCall"]:
        """The call itself, or one for each turn of the model if it is part of a live session."""
        # A cached `[self]` would be a reference cycle, and keep the call in memory.
        return [self] if self._turns_of_session is None else self._turns_of_session

    @cached_property
    def _turns_of_session(self) -> list["ObservedCall"] | None:
        dialect = self.route.dialect
        if not (isinstance(dialect, SocketDialect) and self.response):
            return None
        # The turns before an outage were answered.
        return list(map(self.with_response, dialect.turns(self.response)))

    def with_response(self, response: Response) -> Self:
        """The same request with a part of its response, or with one that was fetched later."""
        return replace(self, response=response, outage=None)

    @property
    def requested_model(self) -> str:
        """The model that the request names, in its path, its body or its query."""
        named = self.route.model or self.route.dialect.model(self.request.fields)
        return named or parse_qs(self.query).get("model", [""])[0]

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
