"""Choose the response headers that a cassette stores."""

import re

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.failures import RETRY_HEADER
from agentic_test.dialects.providers import known_providers
from agentic_test.wire.bodies import EmptyBody
from agentic_test.wire.messages import Response

# Cookies, and the headers that describe one transfer and would change with each recording.
_VOLATILE = re.compile(
    r"set-cookie2?|connection|keep-alive|proxy-.*|(content|transfer)-encoding|content-length|trailer"
    r"|date|age|expires|server|via|alt-svc|nel|report-to|reporting-endpoints|server-timing"
    r"|cf-.*|x-amz-(cf-.*|id-2|apigw-id)|x-(cache.*|served-by|timer|runtime|envoy-.*|varnish)"
    r"|(.*-)?(request|correlation|trace)-?id|traceparent|tracestate|x-cloud-trace-context"
    r"|.*-(response|process|processing)-(time|ms)"
)


def of_provider(status: int, dialect: Dialect) -> tuple[list[str], list[str]]:
    """The headers that an SDK needs: plain ones, and those that hold a URL."""
    providers = known_providers()
    plain = ["content-type", *providers.stored_headers, *dialect.stored_headers]
    urls = list(providers.stored_url_headers)
    if status == 409:  # SDKs retry this status, unless the header tells them not to.
        plain.append(RETRY_HEADER)
    elif 300 <= status < 400:
        urls.append("location")
    return plain, urls


def of_other_service(response: Response) -> list[str]:
    """The headers of a service that is not a provider. Its client may need any of them."""
    names = [name for name in response.headers if not _VOLATILE.fullmatch(name)]
    if isinstance(response.body, EmptyBody) and response.headers.get("content-length", "0") != "0":
        names.append("content-length")  # It answers HEAD.
    return sorted(names, key=lambda name: (name != "content-type", name))
