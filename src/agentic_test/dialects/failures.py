"""Tell how a response ended: complete, cut short by its reader, or with an outage.

An outage is a failure of the key, the quota or the provider. It says nothing about the request,
so it is never recorded.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.json_access import Json, obj, text
from agentic_test.dialects.provider import UNNAMED_ERROR
from agentic_test.dialects.providers import known_providers
from agentic_test.errors import DialectError
from agentic_test.wire.bodies import StreamBody
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.jsontext import parse
from agentic_test.wire.messages import Response
from agentic_test.wire.streams import Event, is_done

# With this header, a server tells the SDKs of several providers whether to retry.
RETRY_HEADER = "x-should-retry"
_PAYMENT_REQUIRED = 402
_ABOUT_THE_KEY = re.compile(
    r"key (is )?(not valid|invalid|expired)|(invalid|incorrect)[ _]api[ _]key|security token"
    r"|insufficient_quota|credit balance|authentication",
    re.I,
)
# How many events at the end of a stream can hold an error or a closing event, and what follows it.
_TAIL = 3


def response_of(collector: ResponseCollector, dialect: Dialect) -> Response | None:
    """The response so far. If the reader stopped after the closing event, it is not cut."""
    response = collector.response
    if response and response.cut and isinstance(response.body, StreamBody):
        tail = response.body.events[-_TAIL:]
        with suppress(DialectError):  # The events are kept all the same, marked as cut.
            if any(map(is_done, tail)) or (
                tail and (_error_in_event(tail[-1]) or dialect.ended(tail[-1]))
            ):
                return replace(response, cut=False)
    return response


def outage(response: Response, *, is_service_call: bool = False) -> str | None:
    """A short description of the outage that this response reports, or None.

    A service call goes to a service that is not a model provider. Whatever such a service says is
    its answer, which the code under test has to handle.
    """
    if is_service_call:
        return None
    status, headers, body = response.status, response.headers, response.body
    if _is_outage_status(status) or (status >= 400 and headers.get(RETRY_HEADER) == "true"):
        return f"status {status}"
    if isinstance(body, StreamBody):
        errors = [_error_in_event(event) for event in body.events[-_TAIL:]]
    elif status >= 400 and response.cut and not body.fields:
        return f"status {status} with a body that was not read"  # It may have named an outage.
    elif status < 300:
        errors = [_error_in_payload(body.fields)]
    else:
        errors = [_error_in_headers(headers) | {"code": status}, _error_in_payload(body.fields)]
    return next(filter(None, map(_describe_outage, filter(None, errors))), None)


def is_wrong_key(response: Response) -> bool:
    """Whether the provider refuses the key or its account, so that no later call can succeed."""
    if response.status in (401, _PAYMENT_REQUIRED):
        return True
    fields = response.body.fields
    said = f"{_error_in_payload(fields)} {text(fields, 'message')} {text(fields, 'Message')}"
    return response.status >= 400 and bool(outage(response) and _ABOUT_THE_KEY.search(said))


def live_outage(collector: ResponseCollector, response: Response | None) -> str | None:
    """The outage or network error that a live call ended in. A fake's error is not one."""
    if not collector.went_live or collector.refusal:
        return None
    return outage(response) if response else collector.error or None


def ends_in_error(body: StreamBody) -> bool:
    """Whether a stream's last events report an error that is not plainly the request's fault."""
    errors = filter(None, map(_error_in_event, body.events[-_TAIL:]))
    return any(not (error.get("code") or error.get("type")) for error in errors)


def ends_in_refusal(body: StreamBody) -> bool:
    """Whether a stream's last events report an error with a name, as status 400 would."""
    return any(map(_error_in_event, body.events[-_TAIL:])) and not ends_in_error(body)


def _is_outage_status(status: int) -> bool:
    return status in (401, 403, 408, 429) or 500 <= status < 600


def _first_error(errors: Iterable[Json]) -> Json:
    return next(filter(None, errors), {})


def _error_in_headers(headers: Mapping[str, str]) -> Json:
    return _first_error(provider.error_in_headers(headers) for provider in known_providers().all)


def _error_in_payload(payload: Json) -> Json:
    elsewhere = (read(payload) for read in known_providers().payload_error_readers)
    if error := obj(payload, "error") or _first_error(elsewhere):
        return error
    return payload if payload.get("type") == "error" else {}


def _error_in_event(event: Event) -> Json:
    data = obj(event, "data") or obj(parse(text(event, "raw")))
    if error := _error_in_headers(obj(event, "headers")) or _error_in_payload(data):
        return error
    return {"type": UNNAMED_ERROR} if event.get("event") == "error" or text(data, "error") else {}


def _describe_outage(error: Json) -> str | None:
    providers = known_providers()
    for code in (error.get("type"), error.get("code"), error.get("status_code")):
        by_status = code == _PAYMENT_REQUIRED or (isinstance(code, int) and _is_outage_status(code))
        if by_status or code == UNNAMED_ERROR or str(code) in providers.outage_codes:
            return f"error {code}"
    message = text(error, "message")
    return next((f'"{part}"' for part in providers.outage_messages if part in message), None)
