"""How an answer ended: whole, cut short by its reader, or with the provider failing."""

from msgspec.structs import replace

from agentic_test.dialects.base import Dialect, is_done
from agentic_test.dialects.json_access import Json, first, obj, text
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.jsontext import parse
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import Event

# Stands for an error that names no kind. The request had been accepted, so it is not to blame.
_UNNAMED = "without a type"
# How providers name the failures that pass, where the status does not tell.
_PASSING_FAILURES = {
    *("overloaded_error", "api_error", "rate_limit_error", "timeout_error"),
    *("authentication_error", "permission_error", "billing_error"),
    *("server_error", "rate_limit_exceeded", "insufficient_quota", "vector_store_timeout"),
    *("throttlingException", "internalServerException", "serviceUnavailableException"),
    *("modelStreamErrorException", "modelTimeoutException"),
    *("ServiceQuotaExceededException", "ModelErrorException", "ModelStreamErrorException"),
    _UNNAMED,
}
# Gemini and Anthropic send these with status 400.
_ACCOUNT_PROBLEMS = ("API key not valid", "Your credit balance is too low")
# Cohere ends a generation so when it failed on its side.
_FAILED_FINISHES = ("ERROR", "TIMEOUT")
# Enough of a stream's end to hold an error or a closing event, and what may follow one.
_TAIL = 3


def _passes(status: int) -> bool:
    """Whether any server's answer with this status says nothing of the request."""
    return status in (401, 403, 408, 429) or 500 <= status < 600


def _error_of(data: Json) -> Json:
    choice = first(data, "choices")
    if error := obj(data, "error") or obj(data, "response", "error") or obj(choice, "error"):
        return error
    if any(part.get("finish_reason") in _FAILED_FINISHES for part in (data, obj(data, "delta"))):
        return {"type": _UNNAMED}
    return data if data.get("type") == "error" else {}


def _error_in(event: Event) -> Json:
    if kind := text(event, "headers", ":exception-type"):
        return {"type": kind}
    data = obj(event, "data") or obj(parse(text(event, "raw")))
    if error := _error_of(data):
        return error
    signs = event.get("event"), text(event, "headers", ":message-type")
    return {"type": _UNNAMED} if "error" in signs or text(data, "error") else {}


def response_of(collector: ResponseCollector, dialect: Dialect) -> Response | None:
    """The answer so far. A reader who left after the closing event has had all of it."""
    response = collector.response
    if response and response.cut and response.body.streamed and response.body.value:
        tail = response.body.value[-_TAIL:]
        if dialect.ended(tail[-1]) or _error_in(tail[-1]) or any(map(is_done, tail)):
            return replace(response, cut=False)
    return response


def _passing(error: Json) -> str | None:
    for sign in (error.get("type"), error.get("code"), error.get("status_code")):
        if (
            sign == 402
            or (isinstance(sign, int) and _passes(sign))
            or str(sign) in _PASSING_FAILURES
        ):
            return f"error {sign}"
    return next((f'"{said}"' for said in _ACCOUNT_PROBLEMS if said in text(error, "message")), None)


def outage(response: Response, *, foreign: bool = False) -> str | None:
    """The failure, if it is one of the key, the quota or the provider and not of the request.

    A `foreign` answer is no provider's: there, 402 or an `error` field is an answer like any other.
    """
    status, headers, body = response.status, response.headers, response.body
    if _passes(status) or (status >= 400 and headers.get("x-should-retry") == "true"):
        return f"status {status}"
    if body.streamed:
        errors = [_error_in(event) for event in body.value[-_TAIL:]]
    elif foreign:
        return None
    else:
        aws_kind = headers.get("x-amzn-errortype", "").partition(":")[0]
        errors = [{"type": aws_kind, "code": status}, _error_of(body.fields)]
    return next(filter(None, map(_passing, errors)), None)
