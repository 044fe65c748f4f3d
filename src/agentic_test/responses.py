"""The HTTP responses that a `Dialect` reads and writes, if it overrides `read` or `write`."""

from agentic_test.wire.bodies import (
    BytesBody,
    EmptyBody,
    JsonBody,
    ResponseBody,
    StreamBody,
    TextBody,
)
from agentic_test.wire.messages import Response

__all__ = [
    "BytesBody",
    "EmptyBody",
    "JsonBody",
    "Response",
    "ResponseBody",
    "StreamBody",
    "TextBody",
]
