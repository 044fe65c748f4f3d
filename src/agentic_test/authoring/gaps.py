"""Find what an agent can do, or should survive, that no eval case covers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from agentic_test.dialects.json_access import Json
from agentic_test.errors import InputError
from agentic_test.evals.cases import EvalCase
from agentic_test.evals.checks.answer import HasStatus, Succeeded
from agentic_test.evals.checks.check import without_weight
from agentic_test.evals.checks.tools import CalledTool, ToolSequence, UsedTool
from agentic_test.evals.execution.trial import run_trial
from agentic_test.evals.files.layouts import NodeAssertion, ShortTest
from agentic_test.evals.files.loading import FileCase
from agentic_test.evals.files.planning import Planner, agent_settings
from agentic_test.fakes.chat import FakeChatModel
from agentic_test.project.settings import Project
from agentic_test.trace.model import Trace

# The first call shows the prompt and the tools. The others let a retry or a guardrail finish.
_PROBE_CALLS = 5


@dataclass(frozen=True)
class Gap:
    """Something that no case covers. `task` tells the model what message to write for it."""

    id: str
    task: str
    expect: Json = field(default_factory=dict)
    mocks: Json = field(default_factory=dict)


def probe(project: Project, agent: str) -> Trace:
    """Send the agent one message, to learn its prompt and tools. A fake model answers it."""
    with FakeChatModel(["Hello."] * _PROBE_CALLS):
        planner = Planner(project)
        case = EvalCase("probe", ("Hello", Succeeded()), strict_mocks=True)
        trial = run_trial(case, planner.agent_spec(agent), planner.config(), None, 1)
    if not (trial.trace and trial.trace.steps):
        why = f" ({trial.error})" if trial.error else ""
        raise InputError(f"The agent made no model call that we could see{why}. Use --learn-from.")
    return trial.trace


def covered_by(case: FileCase, tools: Sequence[str]) -> Iterator[str]:
    """The ids of the gaps that a case covers."""
    yield case.covers or ""
    for name, mock in case.mocks.items():
        for answer in mock.answers:
            if answer.no_response or (answer.status or 0) >= 400:
                yield f"{'no-answer' if answer.no_response else 'error'}:{name}"
    for check in (
        map(without_weight, case.spec.checks())
        if isinstance(case.spec, ShortTest)
        else case.spec.steps
    ):
        if isinstance(check, CalledTool) and check.times != 0:
            yield f"tool:{check.name}"
        elif isinstance(check, NodeAssertion) and (check.operator, check.count) != ("eq", 0):
            yield f"tool:{check.node_id}"
        elif isinstance(check, ToolSequence):
            yield from (f"tool:{name}" for name in check.names)
        elif type(check) is UsedTool:
            yield from (
                f"tool:{name}" for name in tools if check.text.casefold() in name.casefold()
            )
        elif isinstance(check, HasStatus) and check.status == "handed_off":
            yield "hand-off"


def all_gaps(project: Project, agent: str, tools: Sequence[str]) -> Iterator[Gap]:
    """Everything that a suite for this agent should cover."""
    for name in tools:
        yield Gap(f"tool:{name}", f"The message must need the tool {name}.", {"called_tool": name})
    failures = {
        "error": ("answers with status 500", {"status": 500, "body": {"error": "internal error"}}),
        "no-answer": ("does not answer", {"noResponse": True}),
    }
    for name, node in project.settings.nodes.items():
        for kind, (how, answer) in failures.items() if node.type == "webhook" else ():
            task = f"The message must make the agent use {node.label or name}, which {how} here."
            mock = {"mode": "staticResponse", "response": answer}
            yield Gap(
                f"{kind}:{name}", f"{task} The agent must not claim success.", mocks={name: mock}
            )
    yield Gap(
        "out-of-scope", "The message must be outside the agent's job, which it should decline."
    )
    if agent_settings(project, agent).handoff_tools:
        yield Gap(
            "hand-off", "The message must need a person to take over.", {"status": "handed_off"}
        )
    yield Gap(
        "invented-facts", "The message must ask for a fact that the agent cannot know or look up."
    )
