"""The server's routes, and who may use them. A browser signs in once with the API's token."""

import hmac
import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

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
from agentic_test.pages.rendering import render, security_policy
from agentic_test.project.settings import Project
from agentic_test.server.api import OPERATIONS, Conversations, Operation, openapi
from agentic_test.server.labels import Label
from agentic_test.server.run_pages import RunPages
from agentic_test.validation_messages import cause_of

Endpoint = Callable[[Request], Awaitable[Response]]

_API_PATHS = ("/agents/", "/test-conversations", "/openapi.json")


def json_response(value: Any, status: int = 200) -> Response:
    """A response with this value as JSON."""
    return Response(json.dumps(value), status, media_type="application/json")


def _is_page(request: Request) -> bool:
    return request.method == "GET" and not request.scope["path"].startswith(_API_PATHS)


def _wants_page(request: Request) -> bool:
    return _is_page(request) and "text/html" in request.headers.get("accept", "")


def error_response(request: Request, status: int, message: str) -> Response:
    """A page for a browser, and JSON for any other client."""
    if _wants_page(request):
        return HTMLResponse(render("error.html", status=status, message=message), status)
    return json_response({"error": message}, status)


def _matches(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


class Guard:
    """Checks each request's Host, Origin and credentials."""

    def __init__(self, token: str, port: int) -> None:
        self._token, self._cookie = token, f"agentic_test_{port}"
        self._hosts = [f"127.0.0.1:{port}", f"localhost:{port}"]
        # A browser sends a cookie to every port of its host, so it must not hold the API's token.
        self._session = hmac.digest(token.encode(), b"pages", "sha256").hex()

    async def __call__(self, request: Request, call_next: Endpoint) -> Response:
        """Pass the request on, or refuse it."""
        response = self._refusal(request) or await call_next(request)
        response.headers["cache-control"] = "no-store"
        response.headers["content-security-policy"] = security_policy()
        response.headers["x-frame-options"] = "DENY"
        response.headers["referrer-policy"] = "no-referrer"
        return response

    def _refusal(self, request: Request) -> Response | None:
        # Another site may point its own host name at loopback, or post to us.
        origins = [None, *(f"http://{host}" for host in self._hosts)]
        headers = request.headers
        if headers.get("host") not in self._hosts or headers.get("origin") not in origins:
            message = f"The Host and any Origin must be {self._hosts[0]}."
            return error_response(request, 403, message)
        given = request.query_params.get("token")
        if _is_page(request) and _matches((given or "").strip(), self._token):
            return self._signed_in(request)
        if self._has_token(request) or self._has_session(request):
            return None
        response = json_response({"error": "Send the token as Authorization: Bearer <token>."}, 401)
        if _wants_page(request):
            page = render("sign_in.html", is_wrong=given is not None, kept=_other_fields(request))
            response = HTMLResponse(page, 401)
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() in ("bearer", "apikey") and _matches(given.strip(), self._token)

    def _has_session(self, request: Request) -> bool:
        """The cookie opens pages. It saves a label only if one of our pages sent the request."""
        is_label = request.scope["path"].startswith("/runs/") and "origin" in request.headers
        cookie = request.cookies.get(self._cookie, "")
        return (_is_page(request) or is_label) and _matches(cookie, self._session)

    def _signed_in(self, request: Request) -> Response:
        """Go on to the same address without the token. The browser keeps the fragment."""
        path = "/" + quote(request.scope["path"].lstrip("/"))  # Two slashes would name a host.
        query = urlencode(_other_fields(request))
        response = RedirectResponse(f"{path}?{query}" if query else path, 303)
        # With "strict", a link on another site would arrive without the cookie.
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="lax")
        return response


def _other_fields(request: Request) -> list[tuple[str, str]]:
    return [pair for pair in request.query_params.multi_items() if pair[0] != "token"]


MAX_BODY = 2**20

Body = TypeVar("Body", bound=BaseModel)


async def _body(request: Request, model: type[Body]) -> Body:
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
        return json_response(result.model_dump(by_alias=True, exclude_unset=True))

    return Route(operation.path, endpoint, methods=[operation.method])


def _page_routes(pages: RunPages) -> list[Route]:
    def index(request: Request) -> Response:
        return HTMLResponse(pages.index(request.query_params))

    def history(request: Request) -> Response:
        return HTMLResponse(pages.history(request.query_params))

    def history_of_case(request: Request) -> Response:
        return RedirectResponse(pages.history_of_case(**request.path_params), 303)

    def run(request: Request) -> Response:
        return HTMLResponse(pages.run(request.path_params["id"]))

    def comparison(request: Request) -> Response:
        return HTMLResponse(pages.comparison(*map(request.query_params.get, "ab")))

    def with_one_before(request: Request) -> Response:
        return RedirectResponse(pages.comparison_with_one_before(request.path_params["id"]), 303)

    def labels(_: Request) -> Response:
        return json_response(pages.labels())

    async def label(request: Request) -> Response:
        body = await _body(request, Label)
        return json_response(await run_in_threadpool(pages.label, request.path_params["id"], body))

    return [
        Route("/", index),
        Route("/runs/{id}", run),
        Route("/runs/{id}/labels", labels),
        Route("/runs/{id}/labels", label, methods=["POST"]),
        Route("/runs/{id}/compare", with_one_before),
        Route("/runs/{id}/cases/{number:int}/history", history_of_case),
        Route("/history", history),
        Route("/compare", comparison),
    ]


def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(request, error.status_code, error.detail)
    if isinstance(error, OSError):
        return error_response(request, 409, f"{error.filename or 'A file'}: {error.strerror}.")
    if isinstance(error, AgenticTestError):  # The project's settings or files are at fault.
        return error_response(request, 409, str(error))
    return error_response(request, 500, "The server failed. Its terminal shows the traceback.")


def create_app(project: Project, token: str, port: int) -> Starlette:
    """The ASGI application. Every request needs the token and a loopback Host."""
    conversations = Conversations(project)
    return Starlette(
        routes=[
            *_page_routes(RunPages(project)),
            Route("/openapi.json", lambda _: json_response(openapi())),
            *(_route(operation, conversations) for operation in OPERATIONS),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=Guard(token, port))],
        exception_handlers=dict.fromkeys((HTTPException, AgenticTestError, OSError, 500), _failed),
    )
