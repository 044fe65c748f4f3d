"""Tell a model call from other traffic, and find its dialect."""

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from urllib.parse import unquote

from agentic_test.dialects.base import Dialect, Route
from agentic_test.dialects.built_in import BUILT_IN_DIALECTS, BY_BODY_DIALECTS, SOCKET_DIALECTS
from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.sockets import SocketDialect
from agentic_test.wire import websocket
from agentic_test.wire.bodies import DigestBody, RequestBody
from agentic_test.wire.callers import is_in, sending_module
from agentic_test.wire.messages import SOCKET_METHOD, Request

# A body of another type is an upload. One of these may be JSON under a careless label.
_MAYBE_JSON = ("", "application/octet-stream", "application/x-www-form-urlencoded", "text/plain")
_MAX_UNLABELLED_SIZE = 2**24


class _Unread(Dialect):
    """The dialect of a call that no other dialect can read."""

    all_parameters_in_body = False


UNREAD: Dialect = _Unread()
_from_plugins: dict[str, Dialect] = {}
_LISTED_IN = {name: some for some in (BUILT_IN_DIALECTS, SOCKET_DIALECTS) for name in some.names}


class _ByName(Mapping[str, Dialect]):
    """Every dialect, by the name that cassettes store. Asking for the names imports none."""

    def __getitem__(self, name: str) -> Dialect:
        if name == UNREAD.name:
            return UNREAD
        return _from_plugins.get(name) or _LISTED_IN[name].named(name)

    def __contains__(self, name: object) -> bool:
        return name in _LISTED_IN or name == UNREAD.name or name in _from_plugins

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*_LISTED_IN, UNREAD.name, *_from_plugins)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


DIALECTS: Mapping[str, Dialect] = _ByName()

# True while the proxy forwards a request. The proxy forwards only to providers.
proxied = ContextVar("agentic_test_proxied", default=False)


def add_dialect(dialect: Dialect) -> None:
    """Add a dialect, in place of any that has its name. `register_dialect` checks it first."""
    _from_plugins[dialect.name] = dialect
    _routes_by_url.cache_clear()


def is_telemetry(request: Request) -> bool:
    """Whether the request sends an SDK's telemetry."""
    return request.parts.path.endswith(known_providers().telemetry_paths)


def unread_route(method: str, path: str) -> Route:
    """The route of a call that no dialect reads."""
    return Route(UNREAD, f"{method} {path}")


def _matching(dialects: Iterable[Dialect], path: str) -> Iterator[Route]:
    bare_path = unquote(path).rstrip("/")
    for dialect in dialects:
        if dialect.url_pattern and (found := dialect.url_pattern.search(bare_path)):
            yield Route(dialect, found["operation"], found.groupdict().get("model") or "")


# Each request is looked up several times, and an agent uses few paths.
@lru_cache(maxsize=512)
def _routes_by_url(method: str, path: str) -> tuple[Route, ...]:
    """The routes whose URL pattern matches: any from plugins, then the first built-in one."""
    if method == SOCKET_METHOD:
        return tuple(_matching((*SOCKET_DIALECTS, DIALECTS["openai-responses"]), path))
    if method != "POST":
        return ()
    from_plugins = _matching(tuple(_from_plugins.values()), path)
    return *from_plugins, *islice(_matching(BUILT_IN_DIALECTS, path), 1)


def route_of_path(method: str, path: str, dialect: str | None = None) -> Route:
    """The route by the URL alone. Give the name of the dialect if a recording has stored it."""
    route = None
    if dialect is None:
        route = next(iter(_routes_by_url(method, path)), None)
    elif method in ("POST", SOCKET_METHOD):
        route = next(_matching([DIALECTS[dialect]], path), None)
    return route or unread_route(method, path)


def route_of_body(method: str, path: str, body: Json) -> Route | None:
    """The route of a request to a URL that no dialect knows, if a dialect recognises its body."""
    if method == "POST" and body:
        for dialect in (*_from_plugins.values(), *BY_BODY_DIALECTS):
            if operation := dialect.recognise(path, body):
                return Route(dialect, operation, inferred=f"{method} {path}")
    return None


def _goes_to_provider(request: Request) -> bool:
    providers, headers, path = known_providers(), request.headers, request.parts.path
    # A provider's own SDK talks to nobody else, wherever its base URL points.
    return (
        providers.matches("user_agent_pattern", headers.get("user-agent", ""))
        or providers.matches("host_pattern", request.host)
        or providers.matches("path_pattern", path)
        or proxied.get()
        or any(provider.sent_by_sdk(headers, path) for provider in providers.all)
        or is_in(request.sender, providers.sdk_packages)
    )


def _may_have_json_body(request: Request) -> bool:
    if request.method != "POST":
        return False
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == "application/json" or media_type.endswith("+json"):
        return True
    length = request.headers.get("content-length", "")
    return media_type in _MAYBE_JSON and length.isdecimal() and int(length) <= _MAX_UNLABELLED_SIZE


def may_be_model_call(request: Request) -> bool:
    """Whether it could be a model call, as far as we can tell without reading the body."""
    if request.excluded:
        return False
    if _routes_by_url(request.method, request.parts.path):
        return True
    return not is_telemetry(request) and (
        _may_have_json_body(request) or _goes_to_provider(request)
    )


def asks_for_token(method: str, path: str, body: RequestBody) -> bool:
    """Whether a request asks for an access token, for whichever service."""
    if known_providers().matches("token_path_pattern", path):
        return True
    return method == "POST" and isinstance(body.fields.get("grant_type"), str)  # As in OAuth.


def is_login(request: Request) -> bool:
    """Whether the request fetches an access token for a provider's SDK.

    Such a request and its response hold nothing but credentials, so they are never stored.
    """
    if request.excluded or _routes_by_url(request.method, request.parts.path):
        return False
    if not asks_for_token(request.method, request.parts.path, request.body):
        return False
    if _goes_to_provider(request):
        return True
    # A tool may use an SDK's login library to log in to a database, and its token must stay real.
    providers = known_providers()
    caller = sending_module(skipping=providers.login_packages)
    return is_in(caller, providers.sdk_packages + providers.login_user_packages)


def _is_model_stream(request: Request) -> bool:
    """Whether a WebSocket, a gRPC call or another connection leads to a model."""
    providers = known_providers()
    if request.protocol in ("TCP", "SMTP"):  # What TCP carries is judged when that is written.
        return False
    if request.protocol == "WebSocket":
        by_path = providers.matches("websocket_path_pattern", request.parts.path)
        return by_path or _goes_to_provider(request)
    by_path = providers.matches("grpc_path_pattern", request.parts.path)
    return by_path or providers.matches("host_pattern", request.host)


def _socket_protocol(handshake: Request) -> websocket.SocketProtocol | None:
    routes = _routes_by_url(SOCKET_METHOD, handshake.parts.path)
    if not (routes and _is_model_stream(handshake)):
        return None
    if isinstance(dialect := routes[0].dialect, SocketDialect):
        return dialect
    from agentic_test.dialects.openai.realtime import ResponsesSocket

    return ResponsesSocket()


websocket.protocol_finders.append(_socket_protocol)


def route_of(request: Request) -> Route | None:
    """What the request asks a model for, or None if it is not a model call."""
    method, path = request.method, request.parts.path
    if request.excluded or method == "CONNECT":
        return None
    if request.protocol != "HTTP":
        return unread_route(method, path) if _is_model_stream(request) else None
    route = None
    for route in _routes_by_url(method, path):
        needed = route.dialect.body_fields
        if method == SOCKET_METHOD or not needed or request.body.fields.keys() & needed:
            return route
    if is_telemetry(request) or is_login(request):
        return None
    to_provider = _goes_to_provider(request)
    # The URL fits and the body does not. A body that we cannot read may still be a model call.
    if route and (to_provider or isinstance(request.body, DigestBody)):
        return route
    # A custom transport may lead to the application under test, whose own API may look like a
    # model's. If it leads to the network, the request is judged again there.
    if request.transport == "custom" and not to_provider:
        return None
    route = route_of_body(method, path, request.body.fields)
    if route is None and to_provider:
        return unread_route(method, path)
    return route
