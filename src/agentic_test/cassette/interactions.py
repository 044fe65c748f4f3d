"""What a cassette holds: HTTP exchanges, calls of functions, tools and MCP servers, and notes.

An interaction has a `request`, by which it is matched, and a result. To add a kind of interaction,
write a class with the same members, add it to `Interaction`, and give it a stored form in
`storage.writing` and `storage.file_format`. mypy then shows the other places that need it.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from agentic_test.dialects.base import Route
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import UNREAD, route_of_body, route_of_path, unread_route
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody, RequestBody
from agentic_test.wire.jsontext import encode
from agentic_test.wire.messages import Request, Response

if TYPE_CHECKING:
    from agentic_test.redaction.redactor import Redactor

_STATELESS = r"(?i)embed|rerank|(count|compute|input)[-_]?tokens|tokenize|moderation"


class RecordedRequest(Struct, frozen=True):
    """An HTTP request as a cassette holds it.

    `url` is a path and a query. It has a host only if `include=` added the request, because only
    then does the host count in matching. `headers` are only those that are parameters of the API.
    """

    dialect: str
    method: str
    url: str
    body: RequestBody
    headers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, request: Request, route: Route | None) -> Self:
        """The request, not yet redacted. `route` is None for a request that `include=` added."""
        url = request.parts.path if route else request.plain_url
        if query := request.parts.query:
            url = f"{url}?{query}"
        if route and not route.inferred and route.dialect.all_parameters_in_body:
            return cls(route.dialect.name, request.method, url, request.body)
        dialect = route.dialect if route and not route.inferred else UNREAD
        is_parameter = partial(known_providers().matches, "parameter_header_pattern")
        headers = sorted(pair for pair in request.headers.items() if is_parameter(pair[0]))
        return cls(dialect.name, request.method, url, request.body, tuple(headers))

    @property
    def route(self) -> Route:
        """Its dialect, operation and model."""
        path = self.url.partition("?")[0]
        unknown_url = self.dialect == UNREAD.name and not self.is_service_call
        by_body = unknown_url and route_of_body(self.method, path, self.body.fields)
        return by_body or route_of_path(self.method, path, self.dialect)

    @property
    def query(self) -> str:
        """The query of its URL."""
        return self.url.partition("?")[2]

    @property
    def is_service_call(self) -> bool:
        """Whether it goes to a service that is not a provider, so that every field is user data."""
        return not self.url.startswith("/")

    def redacted(self, redactor: "Redactor") -> Self:
        """A copy without credentials and without the text that `redact=` removes."""
        body = redactor.request_body(self.body, is_service_call=self.is_service_call)
        url = redactor.url(
            self.url, is_service_call=self.is_service_call, unread=self.dialect == UNREAD.name
        )
        headers = tuple((name, redactor.text(value)) for name, value in self.headers)
        return replace(self, url=url, body=body, headers=headers)


class Invocation(Struct, frozen=True):
    """A request that is not HTTP: a name, and arguments in JSON."""

    name: str
    body: JsonBody
    # What is called: a function, a tool or an MCP server.
    method: Literal["CALL", "TOOL", "MCP"] = "CALL"
    query: ClassVar[str] = ""
    headers: ClassVar[tuple[tuple[str, str], ...]] = ()

    @property
    def route(self) -> Route:
        """The route by which it is matched. No dialect reads it."""
        return unread_route(self.method, self.name)

    def redacted(self, redactor: "Redactor") -> Self:
        """A copy without credentials and without the text that `redact=` removes."""
        if self.method == "MCP":
            return replace(self, body=JsonBody(redactor.mcp_message(self.body.value, sent=True)))
        body = redactor.request_body(self.body, is_service_call=True)
        name = self.name if self.method == "TOOL" else redactor.text(self.name)
        return replace(self, name=name, body=body)


# What an exchange is allowed because it lacks something that a new recording has:
# - "any_parameters": it has no headers and no short `?key=`, and so accepts any in replay.
# - "other_kind": it is stored as a service call, and may answer a model call or an MCP session.
# - "unused": it is a login, which replay may answer with a placeholder instead.
Allowance = Literal["any_parameters", "other_kind", "unused"]


class HttpExchange(Struct, frozen=True, eq=False):
    """An HTTP request and its response.

    `purpose` is empty for the agent's own calls. Otherwise it says who called, such as "judge".
    """

    request: RecordedRequest
    response: Response
    purpose: str = ""
    allows: tuple[Allowance, ...] = ()
    # For a placeholder in a tool call, the places where the test holds its value.
    held: dict[str, tuple[str, ...]] = {}
    # The provider that answered, on which the price depends. An older recording lacks it.
    served_by: str = ""
    label: str = ""

    def with_redacted_result(self, redactor: "Redactor") -> Self:
        """A copy with the response redacted and with only the headers that are stored."""
        route, is_service_call = self.request.route, self.request.is_service_call
        return replace(
            self, response=redactor.response(self.response, route, is_service_call=is_service_call)
        )

    def observed(self) -> ObservedCall:
        """The exchange as a trace sees it."""
        request = self.request
        return ObservedCall(
            request.route,
            request.body,
            self.response,
            True,
            is_service_call=request.is_service_call,
            url=request.url.partition("?")[0],
            served_by=self.served_by,
            query=request.query,
        )


class FunctionCall(Struct, frozen=True, eq=False):
    """A call of a `cassette_function`, with its result in JSON."""

    request: Invocation
    result: Any
    # Replay never sees the function, so the recording says whether the result must be awaited.
    awaited: bool = False
    purpose: str = ""
    label: str = ""

    def with_redacted_result(self, redactor: "Redactor") -> Self:
        """A copy with the result redacted."""
        return replace(self, result=redactor.result(self.result))


class Note(FunctionCall, frozen=True, eq=False):
    """A fact about the live run that replay cannot find out again, such as that it timed out."""


ToolEnding = Literal["returned", "raised", "cancelled", "paused", "runs"]


class ToolRun(Struct, frozen=True, eq=False):
    """A call of a tool. `result` is what it returned or raised, as `typed_values` stores it.

    If its `ending` is "runs", it has no result here, and runs in replay too. If it is "paused", the
    result is its question to a person. `nodes` are the runs of nodes inside it, and `calls` those
    of other tools. `call_id` is the model's id of the call, which tells equal calls apart.
    """

    request: Invocation
    ending: ToolEnding
    result: Any = None
    call_id: str = ""
    nodes: list[dict[str, Any]] = []
    purpose: str = ""
    # Where its function is defined. A recording without it holds no approval either.
    source: str = ""
    # For equal calls of concurrent conversations: the place in the run at which this one was made.
    after: str = ""
    # If its caller stopped waiting: the seconds for which replay holds back its ending.
    delay: float = 0.0
    # The name of the fact that holds the fingerprints of the code that it ran.
    code: str = ""
    # The US dollars, steps and tokens of the model calls inside it, which replay does not make.
    cost: float | Literal["unknown"] = 0.0
    steps: int = 0
    tokens: int | Literal["unknown"] = 0
    calls: list[dict[str, Any]] = []
    # If it paused: the first thing that it did before that which may have had an effect.
    before_pause: str = ""
    label: str = ""

    def with_redacted_result(self, redactor: "Redactor") -> Self:
        """A copy with the result and the data of its nodes and inner calls redacted."""
        private = ("input", "output", "error")
        nodes = [node | {key: redactor.result(node[key]) for key in private} for node in self.nodes]
        calls = [
            call
            | {key: redactor.result(call[key]) for key in call.keys() & ("arguments", "result")}
            for call in self.calls
        ]
        return replace(self, result=redactor.result(self.result), nodes=nodes, calls=calls)


class McpCall(Struct, frozen=True, eq=False):
    """A request to an MCP server, with the JSON-RPC messages that the server sent because of it."""

    request: Invocation
    messages: list[dict[str, Any]]
    purpose: str = ""
    label: str = ""

    @property
    def describes_server(self) -> bool:
        """Whether it only asks what the server is and offers. A client may ask that at any time."""
        return describes_server(self.request.name)

    def with_redacted_result(self, redactor: "Redactor") -> Self:
        """A copy with the messages redacted."""
        return replace(self, messages=redactor.mcp_message(self.messages, sent=False))


def describes_server(method: str) -> bool:
    """Whether an MCP method is a handshake or lists tools, prompts or resources."""
    handshakes = ("initialize", "server/discover", "logging/setLevel", "subscriptions/listen")
    return method in handshakes or (
        method.endswith("/list") and " " not in method and method != "tasks/list"
    )


AnyRequest = RecordedRequest | Invocation
# `cassette.labels` says what the `label` of each is for.
Interaction = HttpExchange | FunctionCall | ToolRun | McpCall


def touches_state(request: AnyRequest) -> bool:
    """Whether it goes to a tool, an MCP server or a service, and not to a model."""
    if not isinstance(request, Invocation):
        return request.is_service_call
    if request.method == "MCP":
        return "/" in request.name.partition(" ")[0] and not describes_server(request.name)
    return request.method == "TOOL"


def with_label(interaction: Interaction, label: str) -> Interaction:
    """The interaction as the test with this label stores it."""
    if interaction.label == label or not touches_state(interaction.request):
        return interaction
    return replace(interaction, label=label)


def result_of(interaction: Interaction) -> bytes:
    """A value that is equal for two interactions if replay would give the same answer from both."""
    if isinstance(interaction, HttpExchange):
        return encode([interaction.response.status, interaction.response.body.value])
    if isinstance(interaction, ToolRun):
        return encode([interaction.ending, interaction.result, interaction.nodes, interaction.code])
    return encode(astuple(replace(interaction, label=""))[1:])


def is_shareable(request: AnyRequest) -> bool:
    """Whether it is a call to a provider that is no generation and always has the same answer."""
    is_to_provider = isinstance(request, RecordedRequest) and not request.is_service_call
    if not is_to_provider or request.method != "POST":
        return False
    route = request.route
    return not route.generates and bool(re.search(_STATELESS, f"{route.operation} {route.model}"))


def belongs_in_shared(interaction: Interaction) -> bool:
    """Whether a shared file would hold it. A provider's refusal stays with its own test."""
    if not (isinstance(interaction, HttpExchange) and is_shareable(interaction.request)):
        return False
    return interaction.response.status < 400 and not interaction.response.cut


def is_allowed(interaction: Interaction, allowance: Allowance) -> bool:
    """Whether an interaction has this allowance."""
    return isinstance(interaction, HttpExchange) and allowance in interaction.allows


def with_redacted_request(interaction: Interaction, redactor: "Redactor") -> Interaction:
    """A copy of an interaction with its request redacted."""
    return replace(interaction, request=interaction.request.redacted(redactor))


class Durations(Struct, frozen=True, forbid_unknown_fields=True):
    """How long a trial took when its take was recorded: all of it, and the agent alone."""

    attempt_ms: float
    agent_ms: float


# A kind of fact in an incomplete file: for each label, whether that test's recording is whole.
FINISHED = "finished"


class Contents(Struct, frozen=True):
    """All that a cassette file holds. It is `incomplete` if its run did not finish."""

    interactions: list[Interaction]
    incomplete: bool = False
    durations: Durations | None = None
    # What is known of the live run besides its calls, by kind and then by name.
    facts: dict[str, dict[str, Any]] = {}

    @property
    def exchanges(self) -> list[HttpExchange]:
        """The interactions that are HTTP."""
        return [item for item in self.interactions if isinstance(item, HttpExchange)]
