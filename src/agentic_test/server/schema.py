"""The API's bodies, and the OpenAPI document that follows from them."""

import re
from importlib.metadata import version
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from agentic_test.evals.checks.answer import Text
from agentic_test.evals.files.expectations import MAX_CRITERIA
from agentic_test.evals.results.records import Record
from agentic_test.tools.mock_schema import FileModel, Mock


class Say(FileModel):
    """A message to an agent. Without `conversationId`, it starts a conversation."""

    message: Text
    conversation_id: str | None = None


class Said(Record):
    """The agent's turn. `error` is set if the status is error."""

    conversation_id: str
    status: Literal["replied", "handed_off", "no_reply", "error"]
    replies: list[str]
    tools_used: list[str]
    error: str | None = None


class Criteria(FileModel):
    """What the judge is to decide about a conversation."""

    criteria: Annotated[list[Text], Field(min_length=1, max_length=MAX_CRITERIA)]


class Ruling(Record):
    """The judge's decision on one criterion."""

    criterion: str
    passed: bool
    reason: str


class Rulings(Record):
    """The judge's decisions. `passed` is true if all of them passed."""

    conversation_id: str
    passed: bool
    results: list[Ruling]


class Baseline(FileModel):
    """The shared mocks, by node."""

    mocks: dict[str, Mock]


class Cleared(Record):
    """How many conversations were ended."""

    deleted: int


class Problem(Record):
    """Why a request was refused."""

    error: str


class Operation(NamedTuple):
    """One route. `name` is the method of `Conversations` that serves it."""

    method: str
    path: str
    name: str
    summary: str
    takes: type[BaseModel] | None
    gives: type[BaseModel]


_BASELINE = "/agents/{id}/eval-mock-baseline"
OPERATIONS = (
    Operation("POST", "/agents/{id}/test", "say", "Send a message to an agent.", Say, Said),
    Operation(
        "POST",
        "/test-conversations/{id}/judge",
        "judge",
        "Judge a conversation.",
        Criteria,
        Rulings,
    ),
    Operation("GET", _BASELINE, "read_mocks", "Read the shared mocks.", None, Baseline),
    Operation("PUT", _BASELINE, "save_mocks", "Save the shared mocks.", Baseline, Baseline),
    Operation(
        "DELETE", "/test-conversations", "clear", "Forget every conversation.", None, Cleared
    ),
)


def openapi() -> dict[str, Any]:
    """The API's OpenAPI document."""
    models: set[type[BaseModel]] = {
        Problem,
        *(m for operation in OPERATIONS for m in (operation.takes, operation.gives) if m),
    }
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def body(model: type[BaseModel], description: str) -> dict[str, Any]:
        schema = {"$ref": f"#/components/schemas/{model.__name__}"}
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        entry = paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "operationId": operation.name,
            "summary": operation.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", operation.path)
            ],
            "responses": {"200": body(operation.gives, "Done."), "4XX": body(Problem, "Refused.")},
        }
        if operation.takes:
            entry["requestBody"] = body(operation.takes, "JSON.") | {"required": True}
    return {
        "openapi": "3.1.0",
        "info": {"title": "agentic-test", "version": version("agentic-cassette")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
