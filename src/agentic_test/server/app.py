"""The server's routes."""

from typing import TypeVar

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
from agentic_test.project.settings import Project
from agentic_test.server.access import Guard, error_response, json_response
from agentic_test.server.conversations import Conversations
from agentic_test.server.run_pages import Label, RunPages
from agentic_test.server.schema import OPERATIONS, Operation, openapi
from agentic_test.validation_messages import cause_of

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
        return HTMLResponse(pages.index(request.query_params.get("page", "1")))

    def run(request: Request) -> Response:
        return HTMLResponse(pages.run(request.path_params["id"]))

    def comparison(request: Request) -> Response:
        return HTMLResponse(pages.comparison(*map(request.query_params.get, "ab")))

    def with_one_before(request: Request) -> Response:
        return RedirectResponse(pages.comparison_with_one_before(request.path_params["id"]), 303)

    async def label(request: Request) -> Response:
        body = await _body(request, Label)
        return json_response(await run_in_threadpool(pages.label, request.path_params["id"], body))

    return [
        Route("/", index),
        Route("/runs/{id}", run),
        Route("/runs/{id}/labels", label, methods=["POST"]),
        Route("/runs/{id}/compare", with_one_before),
        Route("/compare", comparison),
    ]


def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(request, error.status_code, error.detail)
    if isinstance(error, OSError):
        return error_response(request, 409, f"{error.filename or 'A file'}: {error.strerror}.")
    return error_response(request, 409, str(error))  # The project's settings or files are at fault.


def _crashed(request: Request, error: Exception) -> Response:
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
        exception_handlers={
            HTTPException: _refused,
            AgenticTestError: _refused,
            OSError: _refused,
            500: _crashed,
        },
    )
