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
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Answer, Approval, Said, UserMessage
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
    waits_for = (value.get("waitsFor") or ()) if status == "paused" else ()
    if isinstance(value.get("replies"), list):
        return AgentResult("\n".join(map(str, value["replies"])), status, waits_for)
    key = next((key for key in _REPLY_KEYS if key in value), None)
    if key:
        return AgentResult(value[key], status, waits_for)
    return AgentResult(None, status, waits_for) if status else AgentResult(value)


def _attachment_as_json(one: Attachment) -> dict[str, str]:
    return {"name": one.name, "mediaType": one.media_type, "base64": one.base64}


def _turn_as_json(said: Said, run: AgentRun) -> dict[str, Any]:
    """What an agent in another process is given for one turn."""
    sent: dict[str, Any] = {"message": "", "history": history_of(run, _attachment_as_json)}
    if isinstance(said, UserMessage):
        sent["message"] = said.text
        if said.attachments:
            sent["attachments"] = list(map(_attachment_as_json, said.attachments))
    elif isinstance(said, Approval):
        sent["approve"] = said.approved
    else:
        sent["resume"] = plain(said.value)
    if run.waits_for:
        sent["waitsFor"] = plain(list(run.waits_for))
    if run.vars:
        sent["vars"] = plain(run.vars)
    return sent


class _Remote(Conversation):
    """Messages and answers reach the agent in the same way."""

    takes_message_while_paused = True

    def say(self, message: UserMessage) -> AgentResult:
        return self._send(_turn_as_json(message, self.run))

    def resume(self, answer: Answer) -> AgentResult:
        return self._send(_turn_as_json(answer, self.run))

    def _send(self, sent: dict[str, Any]) -> AgentResult:
        raise NotImplementedError


class AgentUnreachableError(AgenticTestError):
    """The agent at a URL is down, busy or refuses us. That says nothing about its answers."""


class Url(_Remote):
    """The agent is what we test, so no cassette may answer for it, whatever its URL looks like."""

    def start(self) -> None:
        self._id = str(uuid.uuid4())

    def _send(self, sent: dict[str, Any]) -> AgentResult:
        import httpx  # Not at the top: other agents do not need it.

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
    """A program that is started once for each turn. AGENTIC_TURN_FILE has what a URL is sent."""

    command: Sequence[str]
    project: Project

    def send(self, sent: dict[str, Any], run: AgentRun) -> AgentResult:
        # Not at the top: it imports httpx and h11, which other agents do not need.
        from agentic_test.proxy.server import proxied_environment

        with (
            tempfile.TemporaryDirectory() as folder,
            proxied_environment(self.project, replaying=run.replaying) as environment,
            unintercepted(),  # It has a proxy already, and `subprocesses=` must not add another.
        ):
            for name, content in (("HISTORY", sent["history"]), ("TURN", sent)):
                path = Path(folder, f"{name.lower()}.json")
                path.write_text(json.dumps(content))
                environment[f"AGENTIC_{name}_FILE"] = str(path)
            environment["AGENTIC_VARS"] = json.dumps(plain(run.vars))
            done = subprocess.run(
                self.command,
                input=sent["message"],
                cwd=self.project.root,
                env=environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self.project.settings.timeout,
            )
        if done.returncode:
            last_lines = "\n".join(done.stderr.strip().splitlines()[-5:])
            raise RuntimeError(f"{self.command[0]} exited with {done.returncode}: {last_lines}")
        value = parse(done.stdout)
        structured = isinstance(value, dict) and ("reply" in value or "waitsFor" in value)
        return _result_from_json(value) if structured else AgentResult(done.stdout.strip())


class Command(_Remote):
    """A conversation with a `CommandAgent`."""

    def _send(self, sent: dict[str, Any]) -> AgentResult:
        agent: CommandAgent = self.agent
        return agent.send(sent, self.run)
