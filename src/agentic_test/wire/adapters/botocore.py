"""The adapter for botocore, which would wrap and retry an error that we raised in urllib3.

The aiohttp adapter intercepts the calls of aiobotocore, which here is only kept from retrying ours.
"""

from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

from botocore.exceptions import EndpointConnectionError, HTTPClientError, ReadTimeoutError

from agentic_test.errors import AgenticTestError
from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.adapters.urllib3 import copying_response, stub_response
from agentic_test.wire.bodies import body_bytes
from agentic_test.wire.calls import Call, resending
from agentic_test.wire.messages import NetworkFault, Request, lowercase_headers
from agentic_test.wire.scope import start_call


def _error(url: str, fault: NetworkFault) -> Any:
    kind = ReadTimeoutError if fault.kind == "timeout" else EndpointConnectionError
    return kind(endpoint_url=url, error=fault)


def _send(send: Original, session: Any, request: Any) -> Any:
    def start() -> Call | None:
        ours = Request(request.method, request.url, lowercase_headers(request.headers.items()))
        ours.can_change = True
        return start_call(ours)

    def send_once(call: Call | None) -> Any:
        if call is None:
            return send(session, request)
        if call.needs_body and request.body is not None:
            request.body = call.request.data = body_bytes(request.body)
        if stub := call.dispatch(partial(_error, request.url)):
            # Not at the top: botocore may be half-way through this import when it is patched.
            from botocore.awsrequest import AWSResponse

            raw = stub_response(stub)
            return AWSResponse(request.url, raw.status, raw.headers, raw)
        if call.is_changed:  # Only a request with an API key gets here. A signed one cannot.
            request.url = call.request.url
        with call.sending():
            response = send(session, request)
        if call.collector and request.stream_output:
            response.raw = copying_response(response.raw, call.collector)
        elif call.collector:
            call.collector.begin(response.status_code, lowercase_headers(response.headers.items()))
            call.collector.feed(response.content)
            call.collector.end("whole")
        return response

    return resending(start, send_once, attrgetter("content"))


async def _send_async(send: Original, session: Any, request: Any) -> Any:
    try:
        return await send(session, request)
    except HTTPClientError as error:
        if isinstance(cause := error.kwargs.get("error"), AgenticTestError):
            raise cause from None
        raise


def patches(httpsession: ModuleType) -> list[Patch]:
    """The patches for `botocore.httpsession` or `aiobotocore.httpsession`."""
    if httpsession.__name__.startswith("aio"):
        return [CallPatch(httpsession.AIOHTTPSession, "send", _send_async)]
    return [CallPatch(httpsession.URLLib3Session, "send", _send)]
