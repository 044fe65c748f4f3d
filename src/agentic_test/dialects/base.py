"""What a dialect must know. The defaults fit a call that no dialect can read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from agentic_test.dialects.conversation import Message, Reply
from agentic_test.dialects.json_access import Json, first, text
from agentic_test.wire.bodies import Body
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import Event

Names = tuple[str, ...]

JSON_HEADERS = {"content-type": "application/json"}


class Normaliser(Protocol):
    """Marks, in place, the parts of a history item that matching treats specially."""

    def call_id(self, holder: Json, key: str) -> None:
        """`holder[key]` gives a tool call its id."""

    def result_id(self, holder: Json, key: str) -> None:
        """`holder[key]` refers to a tool call."""

    def arguments(self, holder: Json, key: str) -> None:
        """`holder[key]` is JSON written as text."""


class Dialect:
    name: ClassVar[str] = "provider"
    # Searched in the URL's path. The groups are `operation` and, if the path has it, `model`.
    url_pattern: ClassVar[re.Pattern[str] | None] = None
    # Where ordinary web services share the shape, the body must have one of these fields.
    body_fields: Names = ()
    # The operations that are a step of an agent.
    generations: Names = ()
    history_field: ClassVar[str] = "messages"
    volatile_fields: Names = ()
    # The top-level fields that hold JSON Schemas.
    schema_fields: Names = ()
    # The fields of stream events that each hold a piece of a longer text.
    delta_fields: Names = ("content", "text", "delta", "arguments")
    # The headers of an answer that are stored beside its content type: SDKs cannot do without them.
    headers: Names = (
        *("x-amzn-errortype", "x-goog-upload-status", "x-amz-bedrock-agent-session-id"),
        *("x-amzn-bedrock-agent-content-type", "x-amzn-bedrock-knowledge-base-session-id"),
    )
    stream_type: ClassVar[tuple[str, str]] = ("sse", "text/event-stream")

    def normalise(self, item: Json, mark: Normaliser) -> None:
        """Drop the noise from one item of the history, in place."""

    def ended(self, last: Event) -> bool:
        """Whether this event closes the stream. SDKs stop reading there."""
        return is_done(last)

    def continues(self, request: Json) -> str:
        """The id of the answer that the server is to continue from."""
        return ""

    def streams(self, operation: str, request: Json) -> bool:
        return bool(request.get("stream"))

    def messages(self, request: Json) -> list[Message]:
        return []

    def tools(self, request: Json) -> list[Json]:
        """The tools on offer, each with at least a `name`."""
        return []

    def read(self, response: Response) -> Reply | None:
        """None if the answer is not in this dialect."""
        body = response.body
        if body.streamed or isinstance(body.value, list):
            return self.read_answer(self.join(body.payloads)) if body.payloads else None
        return self.read_answer(first(body.value))

    def read_answer(self, answer: Json) -> Reply | None:
        return None

    def join(self, events: list[Json]) -> Json:
        """The plain answer that these events add up to."""
        return {}

    def write(self, reply: Reply, operation: str, request: Json) -> Response:
        if not self.streams(operation, request):
            return Response(200, JSON_HEADERS, Body("json", self.write_answer(reply)))
        kind, content_type = self.stream_type
        return Response(200, {"content-type": content_type}, Body(kind, self.write_events(reply)))

    def write_answer(self, reply: Reply) -> Json:
        raise NotImplementedError

    def write_events(self, reply: Reply) -> list[Event]:
        raise NotImplementedError

    def write_error(self, status: int, message: str | None = None) -> Response:
        """An error as the provider words it. Status 400 is a context overflow."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Route:
    """What a request asks for, whichever host or gateway it is sent to."""

    dialect: Dialect
    operation: str
    model: str = ""

    @property
    def generates(self) -> bool:
        return self.operation in self.dialect.generations


def is_done(event: Event) -> bool:
    return text(event, "text").startswith("[DONE]")


def drop_message_noise(message: Json) -> None:
    for key in ("id", "timestamp", "metadata"):
        message.pop(key, None)


def named_events(payloads: list[Json]) -> list[Event]:
    return [{"event": payload["type"], "data": payload} for payload in payloads]


def error_response(status: int, body: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, {**JSON_HEADERS, **(headers or {})}, Body("json", body))
