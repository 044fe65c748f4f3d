"""Turn JSON-RPC messages into what a cassette stores and matches, and back.

Request ids are left out. Where a message refers to its request's id, it has a placeholder.
"""

from typing import Any

from agentic_test.cassette.interactions import Invocation
from agentic_test.dialects.json_access import Json, obj, text
from agentic_test.wire.bodies import JsonBody

_THE_ID = "<id>"
# These say how the client works, and nothing about what it asks for.
_CLIENT_META = (
    "progressToken",
    "traceparent",
    "tracestate",
    "baggage",
    "io.modelcontextprotocol/",
    "fastmcp",
)
PROBE = "server/discover"
HANDSHAKES = ("initialize", PROBE)
CANCELLED = "notifications/cancelled"
GAVE_UP, LATER_REQUESTS = "client_gave_up_within", "later_requests"


def request_of(server: Json, message: Json) -> Invocation:
    """A client's request as it is matched. `server` holds the fields that name the server."""
    method = text(message, "method")
    params = {} if method in HANDSHAKES else dict(obj(message, "params"))
    meta = {k: v for k, v in obj(params, "_meta").items() if not k.startswith(_CLIENT_META)}
    params = {k: v for k, v in (params | {"_meta": meta}).items() if v not in (None, {})}
    name = f"{method} {text(params, 'name')}" if "name" in params else method
    return Invocation(name, JsonBody(server | params), "MCP")


def reply_of(about: Json, asked: Json, reply: Json) -> Invocation:
    """A client's reply to a server's request, such as for sampling, as it is matched.

    `about` holds the fields that say which question of which call it answers.
    """
    given = {key: reply[key] for key in ("result", "error") if key in reply}
    return Invocation(f"reply to {asked['method']}", JsonBody(about | given), "MCP")


def given_up(seconds: int) -> Json:
    """What is stored in place of the answer if the client stopped waiting within this time."""
    return {"method": CANCELLED, "params": {GAVE_UP: seconds}}


def closed(later_requests: int) -> Json:
    """What is stored in place of the answer if the server died, after so many more requests."""
    if later_requests:
        return {"closed": True, "params": {LATER_REQUESTS: later_requests}}
    return {"closed": True}


def related_id(message: Json) -> Any:
    """The id of the request that a server's notification says it is about, or None."""
    params = obj(message, "params")
    ids = (value for key, value in obj(params, "_meta").items() if key.endswith("subscriptionId"))
    return params.get("progressToken", next(ids, None))


def _with_related_id(message: Json, value: Any) -> Json:
    if related_id(message) is None:
        return message
    params = message["params"]
    if "progressToken" in params:
        return message | {"params": params | {"progressToken": value}}
    meta = {k: value if k.endswith("subscriptionId") else v for k, v in params["_meta"].items()}
    return message | {"params": params | {"_meta": meta}}


def to_store(message: Json) -> Json:
    """A server's message without its ids."""
    stored: Json = {
        key: message[key] for key in ("method", "params", "result", "error") if key in message
    }
    if "method" in message and "id" in message:
        stored["asks"] = True
    return _with_related_id(stored, _THE_ID)


def to_send(stored: Json, request: Json, new_id: str) -> Json | None:
    """A stored message as the answer to this request. None for progress that it did not ask for."""
    message = {"jsonrpc": "2.0", **{key: stored[key] for key in stored if key != "asks"}}
    if "method" not in stored:
        return message | {"id": request["id"]}
    if stored.get("asks"):
        return message | {"id": new_id}
    if "progressToken" not in obj(stored, "params"):
        return _with_related_id(message, request["id"])
    token = obj(request, "params", "_meta").get("progressToken")
    return None if token is None else _with_related_id(message, token)
