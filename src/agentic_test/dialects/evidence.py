"""Read a response, and notice what the reading has missed.

Providers add blocks and events all the time, and a dialect skips those that it does not know. A
check must not pass because of that. So after a dialect has read a response, the whole response is
searched for signs of a generation or a tool call that the reply does not account for.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentic_test.dialects.base import Route
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.failures import closing_errors
from agentic_test.dialects.json_access import Json, count, obj, text
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import BUILT_IN_DIALECTS, BY_BODY_DIALECTS, UNREAD
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.errors import DialectError
from agentic_test.wire.bodies import StreamBody, parse_response_body
from agentic_test.wire.jsontext import parse
from agentic_test.wire.messages import Response

_ARGUMENT_FIELDS = ("arguments", "args", "input")
_RESULT_IDS = ("tool_use_id", "call_id", "tool_call_id")
_ID_FIELDS = ("id", "call_id", "toolUseId", "approval_request_id")
# What is under these fields describes the request or a tool's result. It is not a new tool call.
_NOT_GENERATED = (
    *("tools", "tool_choice", "instructions", "prompt", "metadata", "logprobs", "trace"),
    *("functionResponse", "toolResponse", "toolResult", "citations", "annotations"),
)
_STOP_FIELDS = ("finish_reason", "stop_reason", "finishReason", "stopReason", "status")
_TOOL_STOPS = (
    *("tool_calls", "tool_call", "tool_use", "function_call", "requires_action"),
    *("malformed_function_call", "unexpected_tool_call"),
)


class Reading(NamedTuple):
    """What a response says. `problem` is set if `reply` may not be all that a model generated."""

    reply: Reply | None = None
    problem: str | None = None


def read_generation(route: Route, response: Response) -> Reading:
    """Read the response to a request for a generation."""
    dialect = route.dialect
    # A gateway at an unknown URL may answer in any dialect.
    others = BY_BODY_DIALECTS if route.inferred else ()
    try:
        if reply := next(filter(None, (one.read(response) for one in (dialect, *others))), None):
            unread = _unread_tool_call(route, response, reply.asks)
            return Reading(reply, unread or _broken_off(route, response, reply))
        if dialect.is_other_answer(response.body.fields):
            has_tokens = isinstance(dialect, SocketDialect) and _reports_generated_tokens(response)
            return Reading(problem="it reports tokens outside any turn" if has_tokens else None)
    except DialectError as error:
        return Reading(problem=str(error))
    return Reading(problem=f'the dialect "{dialect.name}" found no reply in it')


def sign_of_generation(route: Route, response: Response) -> str | None:
    """For a request that no dialect takes for a generation: why it may have been one."""
    providers, operation = known_providers(), route.operation
    if route.dialect is not UNREAD and operation not in route.dialect.open_operations:
        return None
    if providers.matches("unread_generation_pattern", operation):
        return f"no dialect reads {operation}"
    if providers.matches("download_path_pattern", operation):  # It may hold a batch's results.
        body = parse_response_body(response.body.to_bytes(), "application/x-ndjson")
        response = replace(response, body=body)
    elif problem := _unread_tool_call(route, response, ()):
        return f"no dialect reads {operation}, and {problem}"
    if _reports_generated_tokens(response):
        return f"no dialect reads {operation}, and it reports generated tokens"
    return None


def _objects(payloads: list[Json]) -> Iterator[Json]:
    """Every object in a response that the model may have generated, and none inside a tool call."""
    pending: list[Any] = payloads[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += [item for item in reversed(value) if isinstance(item, dict | list)]
        else:
            yield value
            if not (_tool_name(value) or _is_result(value)):
                inner = (item for key, item in value.items() if key not in _NOT_GENERATED)
                pending += [item for item in inner if isinstance(item, dict | list)]


def _is_result(item: Json) -> bool:
    """Whether an object is what a tool returned, which may hold any data."""
    kind = text(item, "type")
    return kind.endswith(("_result", "_output")) and not item.keys().isdisjoint(_RESULT_IDS)


def _tool_name(item: Json) -> str:
    """The tool that an object calls, or "" if it does not look like a tool call."""
    has_arguments = any(isinstance(item.get(key), dict | str) for key in _ARGUMENT_FIELDS)
    if name := text(item, "name"):
        has_call_id = ("call_id" in item or "toolUseId" in item) and not _is_result(item)
        is_block = {"type", "id"} <= item.keys() and "description" not in item
        other_form = is_block and not item.keys().isdisjoint((*_ARGUMENT_FIELDS, "parameters"))
        return name if has_arguments or has_call_id or other_form else ""
    if "id" in item and obj(item, "function").keys() == {"name"}:  # It takes no arguments.
        return text(item, "function", "name")
    # A tool that the provider runs may have only a type.
    return text(item, "type") if "arguments" in item and "index" in item else ""


def _is_among(item: Json, name: str, known: Sequence[ToolRequest], in_stream: bool) -> bool:
    ids = {text(item, key) for key in _ID_FIELDS} - {""}
    if ids and any(request.id for request in known):
        return any(request.id in ids for request in known)
    arguments = next((item[key] for key in _ARGUMENT_FIELDS if item.get(key)), None)
    if isinstance(arguments, str):
        arguments = parse(arguments)
    # A stream may split the name or the arguments, and then only the name can be compared.
    if isinstance(arguments, dict) and arguments:
        return any((r.name, r.arguments) == (name, arguments) for r in known)
    return any(name == r.name or (in_stream and name in r.name) for r in known)


def _unread_tool_call(route: Route, response: Response, known: Sequence[ToolRequest]) -> str | None:
    """If the response holds a tool call that is not among those `known`: a description of it."""
    in_stream = isinstance(response.body, StreamBody)
    for item in _objects(response.body.payloads):
        if (name := _tool_name(item)) and not _is_among(item, name, known, in_stream):
            return f"it holds a call of {name} in a form that we do not read"
        stops = (text(item, key).lower() for key in _STOP_FIELDS)
        if not known and (stop := next((stop for stop in stops if stop in _TOOL_STOPS), None)):
            return f'it stopped with "{stop}", and we found no tool call in it'
        if route.dialect.is_unknown_tool_call(item, known):
            return "it holds a tool call in a form that we do not read"
    return None


def _broken_off(route: Route, response: Response, reply: Reply) -> str | None:
    """If the provider stopped before the model had finished: how. A reader may stop if it likes."""
    if reply.finish_reason in ("cancelled", "failed"):
        return f'its status is "{reply.finish_reason}"'
    if not isinstance(response.body, StreamBody) or response.cut:
        return None
    errors = closing_errors(response.body)
    # An error with a name refuses the request, as status 400 would.
    if not all(error.get("code") or error.get("type") for error in errors):
        return "its stream ended in an error"
    finished = reply.finish_reason not in (None, "incomplete") or reply.pending
    # A plugin's dialect need not say how its streams end.
    if finished or errors or route.dialect not in BUILT_IN_DIALECTS:
        return None
    if any(map(route.dialect.ended, response.body.events[-3:])):
        return None
    return "its stream broke off"


def _reports_generated_tokens(response: Response) -> bool:
    """Whether the response says anywhere that a model has generated tokens for it."""
    fields = known_providers().output_token_fields
    return any(count(item, key) for item in _objects(response.body.payloads) for key in fields)
