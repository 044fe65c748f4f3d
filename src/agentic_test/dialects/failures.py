"""Tell how a response ended: complete, cut short by its reader, or with an outage.

An error is recorded only if it is known to be about the request. Any other is an outage: a failure
of the key, the quota or the provider, which the same request may not meet again.
"""

import re
from collections.abc import Mapping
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
# The statuses with which a server refuses the request itself, and would refuse it again.
REQUEST_STATUSES = frozenset({400, 404, 405, 406, 410, 411, 413, 414, 415, 416, 422})
_PAYMENT_REQUIRED, _CONFLICT = 402, 409
# These are compiled on first use, because most runs meet no error.
_OUTAGE_STATUS = r"40[1238]|429|5\d\d"
_ABOUT_THE_KEY = (
    r"(?i)key (is )?(not valid|invalid|expired)|(invalid|incorrect)[ _]api[ _]key|security token"
    r"|insufficient_quota|credit balance|authentication"
)
# Google's RetryInfo, and the messages of Google, OpenAI, Azure and Groq. A gateway may have put
# either inside a text of its own, so the whole body is searched.
_DURATION = r"(\d+(?:\.\d+)?) ?(ms|millisec|h|m|s)[a-z]*"
_WAIT = rf"(?:retry_?delay\W+|(?:retry|try again) (?:in|after) )((?:{_DURATION} ?)+)"
_WAIT_IN_SECONDS = r'retry_?after(?:_?seconds)?\\*"\s*:\s*(\d+(?:\.\d+)?)'
_SECONDS = {"ms": 0.001, "millisec": 0.001, "s": 1, "m": 60, "h": 3600}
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
    status, retry = response.status, response.headers.get(RETRY_HEADER)
    if status >= 400:
        is_final = status in REQUEST_STATUSES or (status == _CONFLICT and retry == "false")
        if retry == "true" or not is_final:
            return f"status {status}"
        if response.cut and not response.body.fields:  # It may have named an outage.
            return f"status {status} with a body that was not read"
    if not _errors_in(response):
        return None
    if named := named_outage(response):
        return named
    if status >= 300 or _describes_a_job(response):
        return None
    about_the_request = {*map(str, REQUEST_STATUSES), *known_providers().request_error_codes}
    for error in _errors_in(response):
        if about_the_request.isdisjoint([*_codes_of(error), str(error.get("status"))]):
            return f"error {next(iter(_codes_of(error)), UNNAMED_ERROR)}"
    return None


def named_outage(response: Response) -> str | None:
    """The outage that an error in the body or the headers names, whatever the status says."""
    providers = known_providers()
    for error in _errors_in(response):
        for code in _codes_of(error):
            is_listed = code == UNNAMED_ERROR or code in providers.outage_codes
            if is_listed or re.fullmatch(_OUTAGE_STATUS, code):
                return f"error {code}"
        for part in providers.outage_messages:
            if part in text(error, "message"):
                return f'"{part}"'
    return None


def is_wrong_key(response: Response) -> bool:
    """Whether the provider refuses the key or its account, so that no later call can succeed."""
    if response.status in (401, _PAYMENT_REQUIRED):
        return True
    fields = response.body.fields
    said = f"{_error_in_payload(fields)} {text(fields, 'message')} {text(fields, 'Message')}"
    return response.status >= 400 and bool(outage(response) and re.search(_ABOUT_THE_KEY, said))


def waits_in(body: bytes) -> list[float]:
    """The waits, in seconds, that the body of an error asks for."""
    said = body.decode(errors="replace").lower()
    waits = list(map(float, re.findall(_WAIT_IN_SECONDS, said)))
    for found in re.finditer(_WAIT, said):
        parts = re.findall(_DURATION, found[1])
        waits.append(sum(float(number) * _SECONDS[unit] for number, unit in parts))
    return waits


def live_outage(collector: ResponseCollector, response: Response | None) -> str | None:
    """The outage or network error that a live call ended in. A fake's error is not one."""
    if not collector.went_live or collector.refusal:
        return None
    if response:
        return outage(response)
    return collector.error or None


def closing_errors(body: StreamBody) -> list[Json]:
    """The errors that a stream's last events report."""
    return list(filter(None, map(_error_in_event, body.events[-_TAIL:])))


def _codes_of(error: Json) -> list[str]:
    return [str(error[field]) for field in ("type", "code", "status_code") if error.get(field)]


def _describes_a_job(response: Response) -> bool:
    """Whether its `error` tells how a stored job ended, and not how this call did."""
    payload = response.body.fields
    if isinstance(response.body, StreamBody) and response.body.events:
        payload = obj(response.body.events[-1], "data")
    return any(provider.describes_a_job(payload) for provider in known_providers().all)


def _errors_in(response: Response) -> list[Json]:
    body = response.body
    if isinstance(body, StreamBody):
        errors = closing_errors(body)
    elif response.status >= 300:
        errors = [_error_in_headers(response.headers), _error_in_payload(body.fields)]
    else:
        errors = [_error_in_payload(body.fields) or {"message": text(body.fields, "error")}]
    return [error for error in errors if any(error.values())]


def _error_in_headers(headers: Mapping[str, str]) -> Json:
    errors = (provider.error_in_headers(headers) for provider in known_providers().all)
    return next(filter(None, errors), {})


def _error_in_payload(payload: Json) -> Json:
    elsewhere = (read(payload) for read in known_providers().payload_error_readers)
    if error := obj(payload, "error") or next(filter(None, elsewhere), {}):
        return error
    return payload if payload.get("type") == "error" else {}


def _error_in_event(event: Event) -> Json:
    data = obj(event, "data") or obj(parse(text(event, "raw")))
    if error := _error_in_headers(obj(event, "headers")) or _error_in_payload(data):
        return error
    if event.get("event") == "error" or text(data, "error"):
        return {"type": UNNAMED_ERROR}
    return {}
