"""Read a response, and notice what the reading has missed.

Providers add blocks and events all the time, and a dialect skips those that it does not know. A
check must not pass because of that. So after a dialect has read a response, the whole response is
searched again. Each text, tool call and token count in it must be in the reply, or be known not to
matter. Otherwise the evidence is incomplete.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentic_test.dialects.base import Route
from agentic_test.dialects.built_in import BUILT_IN_DIALECTS, BY_BODY_DIALECTS
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.failures import closing_errors
from agentic_test.dialects.json_access import Json, count, obj, text
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import UNREAD
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.dialects.texts import is_result, lacks_output, unread_text
from agentic_test.errors import DialectError
from agentic_test.wire.bodies import StreamBody, parse_response_body
from agentic_test.wire.jsontext import parse
from agentic_test.wire.messages import Response

ARGUMENT_FIELDS = ("arguments", "args", "input")
_ID_FIELDS = ("id", "call_id", "toolUseId", "approval_request_id")
# What is under these fields describes the request or a tool's result. It is not a new tool call.
_NOT_GENERATED = (
    *("tools", "tool_choice", "instructions", "prompt", "metadata", "logprobs", "trace"),
    *("functionResponse", "toolResponse", "toolResult", "citations", "annotations"),
    "input_transformations",
)
_STOP_FIELDS = frozenset(
    ("finish_reason", "stop_reason", "finishReason", "stopReason", "status", "turnCompleteReason")
)
TOOL_STOPS = (
    *("tool_calls", "tool_call", "tool_use", "function_call", "requires_action"),
    *("malformed_function_call", "unexpected_tool_call"),
)
_TOTALS = ("total_tokens", "totalTokens", "totalTokenCount")
# Counts that dialects read, or that are a part of those.
_KNOWN_TOKENS = re.compile(
    r"(?i)(total_|num_)?(input|prompt|output|completion|candidates|response|cache|reasoning"
    r"|thinking|thought|tool_?use|text|audio|image)"
)
# Even an empty reply has a few tokens, which mark its end.
TOKENS_OF_EMPTY_REPLY = 3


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
        payloads = dialect.generated(response.body.payloads)
        if reply := next(filter(None, (one.read(response) for one in (dialect, *others))), None):
            usage = _last_usage(payloads)
            reply = _with_all_tokens(reply, usage)
            problem = (
                _unread_tool_call(route, response, payloads, reply.asks)
                or _broken_off(route, response, reply)
                or _unread_text(route, payloads, reply)
                or _unread_tokens(usage)
            )
            return Reading(reply, problem)
        if dialect.is_other_answer(response.body.fields):
            if not isinstance(dialect, SocketDialect):
                return Reading()
            if _reports_generated_tokens(payloads):
                return Reading(problem="it reports tokens outside any turn")
            problem = _unread_tool_call(route, response, payloads, ())
            return Reading(problem=problem or _unread_text(route, payloads, Reply()))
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
    elif problem := _unread_tool_call(route, response, response.body.payloads, ()):
        return f"no dialect reads {operation}, and {problem}"
    if _reports_generated_tokens(response.body.payloads):
        return f"no dialect reads {operation}, and it reports generated tokens"
    return None


def _objects(payloads: list[Json]) -> Iterator[Json]:
    """Every object in a response that the model may have generated, and none inside a tool call."""
    pending: list[Any] = payloads[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += [item for item in reversed(value) if isinstance(item, (dict, list))]
        else:
            yield value
            inner = [
                item
                for key, item in value.items()
                if isinstance(item, (dict, list)) and key not in _NOT_GENERATED
            ]
            # An object with a `function` only wraps the call.
            if inner and ("function" in value or not (_tool_name(value) or is_result(value))):
                pending += inner


def _tool_name(item: Json) -> str:
    """The tool that an object calls, or "" if it does not look like a tool call."""
    if item.keys().isdisjoint(("name", "id", "arguments")):
        return ""
    if name := text(item, "name"):
        has_arguments = any(isinstance(item.get(key), dict | str) for key in ARGUMENT_FIELDS)
        has_call_id = ("call_id" in item or "toolUseId" in item) and not is_result(item)
        is_block = {"type", "id"} <= item.keys() and "description" not in item
        other_form = is_block and not item.keys().isdisjoint((*ARGUMENT_FIELDS, "parameters"))
        return name if has_arguments or has_call_id or other_form else ""
    if "id" in item and obj(item, "function").keys() == {"name"}:  # It takes no arguments.
        return text(item, "function", "name")
    # A tool that the provider runs may have only a type.
    kind = text(item, "type")
    if "id" in item and kind.endswith(("_call", "_use")) and not obj(item, "function"):
        return kind.removesuffix("_call")
    return kind if "arguments" in item and "index" in item else ""


def _is_among(item: Json, name: str, known: Sequence[ToolRequest], in_stream: bool) -> bool:
    ids = {text(item, key) for key in _ID_FIELDS} - {""}
    if ids and any(request.id for request in known):
        return any(r.id in ids and r.name and text(item, "name") in r.name for r in known)
    arguments = next((item[key] for key in ARGUMENT_FIELDS if item.get(key)), None)
    if isinstance(arguments, str):
        arguments = parse(arguments)
    # A stream may split the name or the arguments, and then only the name can be compared.
    if isinstance(arguments, dict) and arguments:
        return any((r.name, r.arguments) == (name, arguments) for r in known)
    return any(name == r.name or (in_stream and name in r.name) for r in known)


def _unread_tool_call(
    route: Route, response: Response, payloads: list[Json], known: Sequence[ToolRequest]
) -> str | None:
    """If the response holds a tool call that is not among those `known`: a description of it."""
    in_stream = isinstance(response.body, StreamBody)
    for item in _objects(payloads):
        if (name := _tool_name(item)) and not _is_among(item, name, known, in_stream):
            return f"it holds a call of {name} in a form that we do not read"
        for key in _STOP_FIELDS.intersection(item):
            if not known and (stop := text(item, key).lower()) in TOOL_STOPS:
                return f'it stopped with "{stop}", and we found no tool call in it'
        if route.dialect.is_unknown_tool_call(item, known):
            return "it holds a tool call in a form that we do not read"
    return None


def _unread_text(route: Route, payloads: list[Json], reply: Reply) -> str | None:
    """If the model wrote a text that the reply lacks: where it is, or how we know of it."""
    dialect = route.dialect
    if place := unread_text(payloads, reply, dialect.harmless_fields):
        return f"it holds text that we do not read, in {place}"
    has_output = reply.text or reply.commentary or reply.asks or reply.refused
    # A session may report the tokens of one turn with the next.
    if has_output or reply.pending or isinstance(dialect, SocketDialect) or not reply.usage:
        return None
    tokens = reply.usage.output_tokens
    if tokens > TOKENS_OF_EMPTY_REPLY and lacks_output(_objects(payloads)):
        return f"it reports {tokens} generated tokens, and holds neither text nor a tool call"
    return None


def _last_usage(payloads: list[Json]) -> Json:
    for payload in reversed(payloads):
        for holder in (payload, *map(payload.get, ("response", "interaction", "metadata"))):
            if holder and (usage := obj(holder, "usage") or obj(holder, "usageMetadata")):
                return usage
    return {}


def _with_all_tokens(reply: Reply, usage: Json) -> Reply:
    """The reply, with the tokens that only the total counts as output. Often they are reasoning."""
    if reply.usage is None:
        return reply
    by_total = max(count(usage, name) for name in _TOTALS) - reply.usage.input_tokens
    by_name = [count(usage, name) for name in known_providers().output_token_fields]
    if (output := max(by_total, *by_name)) <= reply.usage.output_tokens:
        return reply
    return dataclasses.replace(reply, usage=dataclasses.replace(reply.usage, output_tokens=output))


def _unread_tokens(usage: Json) -> str | None:
    """If there is no total, and a count that we do not know: a description of it."""
    if usage.keys().isdisjoint(_TOTALS):
        for name in usage:
            is_count = name.endswith(("_tokens", "Tokens", "TokenCount")) and count(usage, name)
            if is_count and not _KNOWN_TOKENS.match(name):
                return f"it reports tokens that we do not count, in {name}"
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


def _reports_generated_tokens(payloads: list[Json]) -> bool:
    """Whether the response says anywhere that a model has generated tokens for it."""
    fields = known_providers().output_token_fields
    return any(count(item, key) for item in _objects(payloads) for key in fields)
