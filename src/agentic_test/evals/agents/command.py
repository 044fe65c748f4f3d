"""An agent that is a program. It reads a message from stdin and writes its reply to stdout."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents.adapters import (
    AgentResult,
    Conversational,
    Send,
    history_of,
    result_from_json,
)
from agentic_test.project.settings import Project
from agentic_test.trace.nodes import plain
from agentic_test.wire.calls import unintercepted
from agentic_test.wire.jsontext import parse

COMMAND_NOTE = "Its agent runs in another process, where no node is watched, mocked or refused."


@dataclass(frozen=True)
class CommandAgent(Conversational):
    """A program that is started once for each turn. AGENTIC_HISTORY_FILE has the earlier turns."""

    command: Sequence[str]
    project: Project

    def converse(self, run: AgentRun) -> Send:
        """Return the function that runs the program for one message."""
        return lambda message: self._turn(message, run)

    def _turn(self, message: str, run: AgentRun) -> AgentResult:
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
        return result_from_json(value) if structured else AgentResult(done.stdout.strip())
