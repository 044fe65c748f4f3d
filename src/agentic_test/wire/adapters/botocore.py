"""botocore, at its own layer: it would wrap and retry an error raised in urllib3."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from botocore.awsrequest import AWSResponse
from botocore.exceptions import EndpointConnectionError, ReadTimeoutError
from botocore.httpsession import URLLib3Session

from agentic_test.wire.adapters.urllib3 import copied, served
from agentic_test.wire.bodies import read_body
from agentic_test.wire.calls import start_call
from agentic_test.wire.interception import Patch
from agentic_test.wire.messages import NetworkFault, Request, lowered


def _wrap(send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def wrapper(session: Any, request: Any) -> Any:
        call = start_call(Request(request.method, request.url, lowered(request.headers.items())))
        if call is None:
            return send(session, request)
        if call.needs_body and request.body is not None:
            request.body = call.request.data = read_body(request.body)
        try:
            answer = call.dispatch()
        except NetworkFault as fault:
            error = ReadTimeoutError if fault.kind == "timeout" else EndpointConnectionError
            raise error(endpoint_url=request.url, error=fault) from None
        if answer:
            raw = served(answer)
            return AWSResponse(request.url, raw.status, raw.headers, raw)
        with call.sending():
            response = send(session, request)
        if call.collector and request.stream_output:
            response.raw = copied(response.raw, call.collector)
        elif call.collector:
            call.collector.begin(response.status_code, lowered(response.headers.items()))
            call.collector.feed(response.content)
            call.collector.end("whole")
        return response

    return wrapper


def patches(_: ModuleType) -> list[Patch]:
    return [(URLLib3Session, "send", _wrap)]
