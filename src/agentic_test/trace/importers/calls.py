"""`LoggedCall`: what a log says about one model call, and the trace of several."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply, Usage
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.openai.chat import OpenAIChat, read_tool_requests
from agentic_test.trace.model import Trace
from agentic_test.trace.observed import ObservedCall, Reading
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import Response

_ROUTE = Route(OpenAIChat(), "chat/completions")
_ANSWERED = Response(200, {}, JsonBody({}))


class Conversation(NamedTuple):
    """A trace, with a name by which its conversation can be found in the file."""

    name: str
    trace: Trace


@dataclass(slots=True)
class LoggedCall:
    """Messages are in the form of Chat Completions. None means that the log does not hold them."""

    sent: list[Json] | None = None
    received: list[Json] | None = None
    model: str = ""
    tools: list[Json] = field(default_factory=list)
    usage: Usage | None = None
    finish_reason: str | None = None
    reply_id: str = ""
    # Set if the call failed.
    error: str | None = None
    # Why its messages may not be all that there were.
    doubt: str | None = None

    def observed(self) -> ObservedCall:
        """The call as a trace reads it."""
        request = JsonBody({"model": self.model, "messages": self.sent or [], "tools": self.tools})
        if self.error is not None:
            return ObservedCall(_ROUTE, request, None, outage=self.error or None)
        observed, received = ObservedCall(_ROUTE, request, _ANSWERED), self.received or []
        reply = Reply(
            text(received[0], "content") if received else "",
            tuple(ask for message in received for ask in read_tool_requests(message)),
            self.usage,
            self.finish_reason,
            self.model,
            content_missing=self.received is None,
        )
        observed.reading, observed.gap = Reading(reply), self.doubt
        if not self.doubt and None in (self.sent, self.received):
            what = "its reply" if self.sent else "its messages"
            observed.gap = f"the export lacks {what}. Have the instrumentation capture content"
        return observed


def conversation_of(name: str, calls: Sequence[LoggedCall]) -> Conversation:
    """The conversation of these calls, which are in order."""
    return Conversation(name, Trace(partial(tuple, [call.observed() for call in calls])))
