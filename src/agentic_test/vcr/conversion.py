"""Turn our requests and responses into vcrpy's, for a project's filters and matchers."""

import json
from collections.abc import Mapping
from http.client import responses
from typing import Any
from urllib.parse import urlencode

from vcr.request import Request as VcrRequest
from vcr.util import CaseInsensitiveDict

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.wire.bodies import EmptyBody, FormBody, TextBody
from agentic_test.wire.messages import Headers, Request, Response, without_transit_headers

# A cassette does not store the host of a model call.
UNKNOWN_ORIGIN = "https://model.invalid"


def _as_written(headers: Mapping[str, str]) -> dict[str, str]:
    """A filter may test a name as the sender spells it, as in `name.startswith("X-")`."""
    spellings = headers.spellings if isinstance(headers, Headers) else {}
    return {spellings.get(name, name): value for name, value in headers.items()}


def from_live(request: Request) -> Any:
    """A request as vcrpy would have seen it."""
    headers = _as_written(request.headers)
    return VcrRequest(request.method, request.url, request.data or None, headers)


def from_recorded(request: RecordedRequest, like: Request | None = None) -> Any:
    """A stored request, with the headers and any missing host of the live request `like`."""
    origin = f"{like.parts.scheme}://{like.parts.netloc}" if like else UNKNOWN_ORIGIN
    body = request.body
    if isinstance(body, EmptyBody):
        text = None
    elif isinstance(body, TextBody):
        text = body.value
    elif isinstance(body, FormBody):
        text = urlencode(body.value, doseq=True)
    else:
        text = json.dumps(body.value)
    url = request.url if request.is_service_call else origin + request.url
    return VcrRequest(request.method, url, text, like.headers if like else {})


def from_response(response: Response) -> dict[str, Any]:
    """A response as vcrpy holds it."""
    headers = without_transit_headers(_as_written(response.headers).items())
    # Libraries differ in whether vcrpy sees the names in lower case, so either spelling is found.
    return {
        "status": {"code": response.status, "message": responses.get(response.status, "")},
        "headers": CaseInsensitiveDict({name: [value] for name, value in headers}),
        "body": {"string": response.data},
    }
