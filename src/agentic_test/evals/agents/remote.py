"""Agents in another process: one at a URL, or a command."""

import json
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from agentic_test.errors import AgenticTestError
from agentic_test.evals.agent_run import AgentRun, Status
from agentic_test.evals.agents.conversation import AgentResult, Conversation, history_of
from agentic_test.evals.messages import UserMessage
from agentic_test.project.settings import Project
from agentic_test.redaction.messages import excerpt
from agentic_test.trace.nodes import plain
from agentic_test.wire.calls import unintercepted
from agentic_test.wire.client import http_client
from agentic_test.wire.jsontext import NOT_JSON, parse

_REPLY_KEYS = ("reply", "answer", "response", "message", "text", "content", "output")


def _result_from_json(value: Any) -> AgentResult:
    """Read the JSON reply of an agent in another process."""
    if not isinstance(value, dict):
        return AgentResult(value)
    status = value.get("status") if value.get("status") in get_args(Status) else None
    if isinstance(value.get("replies"), list):
        return AgentResult("\n".join(map(str, value["replies"])), status)
    key = next((key for key in _REPLY_KEYS if key in value), None)
    if key:
        return AgentResult(value[key], status)
    return AgentResult(None, status) if status else AgentResult(value)


class AgentUnreachableError(AgenticTestError):
    """The agent at a URL is down, busy or refuses us. That says nothing about its answers."""


class OverHttp(Conversation):
    """The agent is what we test, so no cassette may answer for it, whatever its URL looks like."""

    def start(self) -> None:
        self._id = str(uuid.uuid4())

    def say(self, message: UserMessage) -> AgentResult:
        import httpx  # Not at the top: other agents do not need it.

        sent: dict[str, Any] = {"message": message.text, "history": history_of(self.run)}
        if self.run.vars:
            sent["vars"] = plain(self.run.vars)
        try:
            with unintercepted():
                response = http_client().post(self.agent, json=sent | {"conversationId": self._id})
        except httpx.TransportError as error:
            raise AgentUnreachableError(f"{type(error).__name__} from the agent's URL") from None
        if (status := response.status_code) in (401, 403, 408, 429, 502, 503, 504):
            raise AgentUnreachableError(f"status {status} from the agent's URL")
        body = NOT_JSON
        if "json" in response.headers.get("content-type", ""):
            body = parse(response.content)
        if body is NOT_JSON:
            body = response.text
        if status >= 300:
            raise RuntimeError(f"status {status}: {excerpt(str(body))}")
        return _result_from_json(body)


@dataclass(frozen=True)
class CommandAgent:
    """A program that is started once for each turn. AGENTIC_HISTORY_FILE has the earlier turns."""

    command: Sequence[str]
    project: Project

    def send(self, message: str, run: AgentRun) -> AgentResult:
        # Not at the top: it imports httpx and h11, which other agents do not need.
        from agentic_test.proxy.server import proxied_environment

        with (
            tempfile.TemporaryDirectory() as folder,
            proxied_environment(self.project, replaying=run.replaying) as environment,
            unintercepted(),  # It has a proxy already, and `subprocesses=` must not add another.
        ):
            history = Path(folder, "history.json")
            history.write_text(json.dumps(history_of(run)))
            environment["AGENTIC_VARS"] = json.dumps(plain(run.vars))
            done = subprocess.run(
                self.command,
                input=message,
                cwd=self.project.root,
                env=environment | {"AGENTIC_HISTORY_FILE": str(history)},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self.project.settings.timeout,
            )
        if done.returncode:
            last_lines = "\n".join(done.stderr.strip().splitlines()[-5:])
            raise RuntimeError(f"{self.command[0]} exited with {done.returncode}: {last_lines}")
        value = parse(done.stdout)
        structured = isinstance(value, dict) and "reply" in value
        return _result_from_json(value) if structured else AgentResult(done.stdout.strip())


class WithCommand(Conversation):
    """A conversation with a `CommandAgent`."""

    def say(self, message: UserMessage) -> Any:
        return self.agent.send(message.text, self.run)
