"""The JSON API: its bodies, its OpenAPI document, and the conversations behind it."""

import contextvars
import io
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Annotated, Any, Literal, NamedTuple, cast

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema
from ruamel.yaml import YAML
from starlette.exceptions import HTTPException

from agentic_test.evals.cases import EvalCase
from agentic_test.evals.checks.answer import Succeeded, Text
from agentic_test.evals.checks.judged import Judged
from agentic_test.evals.execution.attempt import Attempt
from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.expectations import MAX_CRITERIA
from agentic_test.evals.files.finding import eval_folders, shared_mocks_path
from agentic_test.evals.files.layouts import Mocks
from agentic_test.evals.files.loading import Loader
from agentic_test.evals.results.record import Record
from agentic_test.files import save_text
from agentic_test.project.settings import Project
from agentic_test.tools.mock_schema import FileModel, Mock
from agentic_test.tools.nodes import mock_problem
from agentic_test.validation_messages import did_you_mean


class Say(FileModel):
    """A message to an agent. Without `conversationId`, it starts a conversation."""

    message: Text
    conversation_id: str | None = None


class Said(Record):
    """The agent's turn. `error` is set if the status is error."""

    conversation_id: str
    status: Literal["replied", "handed_off", "no_reply", "paused", "error"]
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
_OPEN = "/test-conversations"
OPERATIONS = (
    Operation("POST", "/agents/{id}/test", "say", "Send a message to an agent.", Say, Said),
    Operation("POST", f"{_OPEN}/{{id}}/judge", "judge", "Judge a conversation.", Criteria, Rulings),
    Operation("GET", _BASELINE, "read_mocks", "Read the shared mocks.", None, Baseline),
    Operation("PUT", _BASELINE, "save_mocks", "Save the shared mocks.", Baseline, Baseline),
    Operation("DELETE", _OPEN, "clear", "Forget every conversation.", None, Cleared),
)


def openapi() -> dict[str, Any]:
    """The API's OpenAPI document."""
    models = {m for one in OPERATIONS for m in (one.takes, one.gives, Problem) if m}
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


MAX_CONVERSATIONS = 1000


@dataclass
class _Conversation:
    """An open attempt, with the context in which all of its steps must run."""

    agent: str
    attempt: Attempt
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Conversations:
    """The open conversations. Each public method serves one operation of the API."""

    def __init__(self, project: Project) -> None:
        self._project, self._builder = project, CaseBuilder(project)
        self._agents = project.settings.agents
        self._open: dict[str, _Conversation] = {}

    def _check_agent(self, name: str) -> None:
        if name not in self._agents:
            hint = did_you_mean(name, self._agents)
            raise HTTPException(404, f'No agent is named "{name}" in the settings.{hint}')

    def _find(self, id: str, agent: str | None = None) -> _Conversation:
        conversation = self._open.get(id)
        if conversation is None or agent not in (None, conversation.agent):
            partner = f" with {agent}" if agent else ""
            raise HTTPException(404, f'There is no conversation "{id}"{partner}.')
        return conversation

    def _shared_mocks(self) -> Mocks:
        loader = Loader(self._project)
        mocks = loader.shared_mocks()
        loader.raise_problems()
        return mocks

    def _start(self, agent: str, message: str) -> str:
        if len(self._open) >= MAX_CONVERSATIONS:
            raise HTTPException(429, "Too many conversations are open. DELETE /test-conversations.")
        mocks = self._shared_mocks()
        case = EvalCase("api", (message, Succeeded()), mocks=mocks, strict_mocks=True)
        attempt = Attempt(case, self._builder.agent(agent), self._builder.options)
        conversation = _Conversation(agent, attempt)
        conversation.context.run(attempt.__enter__)
        self._open[id := str(uuid.uuid4())] = conversation
        return id

    def say(self, agent: str, body: Say) -> Said:
        """Send a message, in a new conversation or an open one."""
        self._check_agent(agent)
        if (id := body.conversation_id) is None:
            id = self._start(agent, body.message)
        conversation = self._find(id, agent)
        attempt = conversation.attempt
        with conversation.lock:
            if attempt.run.error:
                raise HTTPException(409, "This conversation ended in an error. Start another.")
            conversation.context.run(attempt.play, body.message)
            turn, error = attempt.turn_records()[-1], attempt.error()
        return Said(
            conversation_id=id,
            status=cast(Any, turn.status),
            replies=[turn.reply] if turn.reply else [],
            tools_used=[node.id for node in turn.nodes if node.type == "tool"],
            error=error,
        )

    def judge(self, id: str, body: Criteria) -> Rulings:
        """Have the judge decide each criterion for a conversation."""
        conversation, results = self._find(id), []
        with conversation.lock:
            for criterion in body.criteria:
                check = Judged(judge=self._builder.judge(), rubric=criterion, about="conversation")
                result = conversation.context.run(check.result, conversation.attempt.run)
                reason = conversation.attempt.redacted(result.reason)
                results.append(Ruling(criterion=criterion, passed=result.passed, reason=reason))
        return Rulings(conversation_id=id, passed=all(r.passed for r in results), results=results)

    def read_mocks(self, agent: str) -> Baseline:
        """The shared mocks."""
        self._check_agent(agent)
        return Baseline(mocks=self._shared_mocks())

    def save_mocks(self, agent: str, body: Baseline) -> Baseline:
        """Replace the shared mocks file."""
        self._check_agent(agent)
        nodes = self._project.settings.nodes
        problems = [mock_problem(name, mock, nodes) for name, mock in body.mocks.items()]
        if any(problems):
            raise HTTPException(422, " ".join(filter(None, problems)))
        path = shared_mocks_path(self._project) or eval_folders(self._project)[0] / "mocks.json"
        value, text = body.model_dump(by_alias=True, exclude_unset=True), io.StringIO()
        if path.suffix == ".json":
            print(json.dumps(value, ensure_ascii=False, indent=2), file=text)
        else:
            YAML().dump(value, text)
        save_text(path, text.getvalue())
        return body

    def clear(self) -> Cleared:
        """End every conversation."""
        conversations, self._open = self._open, {}
        for conversation in conversations.values():
            with conversation.lock:
                conversation.context.run(conversation.attempt.__exit__, None, None, None)
        return Cleared(deleted=len(conversations))
