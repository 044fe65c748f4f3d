"""The server's routes, and the checks on who may use them."""

import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from agentic_test.errors import AgenticTestError
from agentic_test.reports.html import index_html, to_html
from agentic_test.reports.store import Store
from agentic_test.server.conversations import Conversations
from agentic_test.server.schema import OPERATIONS, Operation, openapi
from agentic_test.settings import Project
from agentic_test.validation_messages import cause_of

MAX_BODY = 2**20
_HEADERS = {
    "cache-control": "no-store",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
}

Endpoint = Callable[[Request], Awaitable[Response]]


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


def _guard(token: str, port: int) -> Callable[[Request, Endpoint], Awaitable[Response]]:
    hosts = [f"127.0.0.1:{port}", f"localhost:{port}"]
    cookie = f"agentic_test_{port}"

    def is_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    async def guard(request: Request, call_next: Endpoint) -> Response:
        # Another site may point its own host name at loopback, or post to us.
        origins = [None, *(f"http://{host}" for host in hosts)]
        if request.headers.get("host") not in hosts or request.headers.get("origin") not in origins:
            return _json({"error": f"The Host and any Origin must be {hosts[0]}."}, 403)
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # A browser cannot send the header, so the printed link sets a cookie that opens pages.
        path = request.scope["path"]
        is_page = request.method == "GET" and (path == "/" or path.startswith("/runs/"))
        if path == "/" and is_page and is_token(request.query_params.get("token", "")):
            response: Response = RedirectResponse("/", 303)
            response.set_cookie(cookie, token, httponly=True, samesite="strict")
        elif (scheme.lower() in ("bearer", "apikey") and is_token(given.strip())) or (
            is_page and is_token(request.cookies.get(cookie, ""))
        ):
            response = await call_next(request)
        else:
            response = _json({"error": "Send the token as Authorization: Bearer <token>."}, 401)
            response.headers["www-authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        return response

    return guard


async def _body(request: Request, model: type[BaseModel]) -> BaseModel:
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > MAX_BODY:
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY} bytes.")
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        errors, schema = error.errors(), model.model_json_schema()
    if errors[0]["type"] == "json_invalid":
        raise HTTPException(400, f"The body is not JSON: {errors[0]['msg']}.")
    raise HTTPException(422, " ".join(cause_of(one, schema) for one in errors[:10]))


def _route(operation: Operation, conversations: Conversations) -> Route:
    async def endpoint(request: Request) -> Response:
        body = [await _body(request, operation.takes)] if operation.takes else []
        work = getattr(conversations, operation.name)
        result = await run_in_threadpool(work, *request.path_params.values(), *body)
        return _json(result.model_dump(by_alias=True, exclude_unset=True))

    return Route(operation.path, endpoint, methods=[operation.method])


def create_app(project: Project, token: str, port: int) -> Starlette:
    """The ASGI application. Every request needs the token and a loopback Host."""
    store, conversations = Store(project.root), Conversations(project)

    def index(_: Request) -> Response:
        return HTMLResponse(index_html([store.summary(id) for id in reversed(store.ids())]))

    def page(request: Request) -> Response:
        if (id := request.path_params["id"]) not in store.ids():  # So that no path can be named.
            raise HTTPException(404, "There is no such run.")
        run = store.load(id)
        return HTMLResponse(to_html(run, store.history(run)))

    def refused(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _json({"error": error.detail}, error.status_code)
        return _json({"error": str(error)}, 409)  # The project's settings or files are at fault.

    return Starlette(
        routes=[
            Route("/", index),
            Route("/runs/{id}", page),
            Route("/openapi.json", lambda _: _json(openapi())),
            *(_route(operation, conversations) for operation in OPERATIONS),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=_guard(token, port))],
        exception_handlers={HTTPException: refused, AgenticTestError: refused},
    )
