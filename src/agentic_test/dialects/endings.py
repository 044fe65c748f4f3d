"""How an answer ended: whole, cut short by its reader, or with the provider failing."""

from dataclasses import replace

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.loose import obj, text
from agentic_test.wire.jsontext import parse
from agentic_test.wire.messages import Outcome, Response
from agentic_test.wire.streams import Event

# How providers name, inside a stream that began with status 200, the failures that pass.
_PASSING_FAILURES = {
    *("overloaded_error", "api_error", "rate_limit_error", "timeout_error"),
    *("server_error", "rate_limit_exceeded"),
    *("throttlingException", "internalServerException", "serviceUnavailableException"),
    *("modelStreamErrorException", "modelTimeoutException"),
}


def _passes(status: int) -> bool:
    return status in (401, 403, 408, 429) or 500 <= status < 600


def _error_in(event: Event) -> dict[str, object]:
    if kind := text(event, "headers", ":exception-type"):
        return {"type": kind}
    data = obj(event, "data") or obj(parse(text(event, "raw")))
    error = obj(data, "error") or obj(data, "response", "error")
    return error or (data if data.get("type") == "error" else {})


def response_of(outcome: Outcome, dialect: Dialect) -> Response | None:
    """The answer so far. A reader who left after the closing event has had all of it."""
    response = outcome.response
    if response and response.cut and response.body.streamed and response.body.value:
        last = response.body.value[-1]
        if dialect.ended(last) or _error_in(last):
            return replace(response, cut=False)
    return response


def outage(response: Response) -> str | None:
    """The failure, if it is one of the key, the quota or the provider and not of the request."""
    if _passes(response.status):
        return f"status {response.status}"
    body = response.body
    for event in body.value[-2:] if body.streamed else [{"data": body.value}]:
        error = _error_in(event)
        for sign in (error.get("type"), error.get("code"), error.get("status_code")):
            if (isinstance(sign, int) and _passes(sign)) or str(sign) in _PASSING_FAILURES:
                return f"error {sign} in the answer"
    return None
