"""Make LLM agents testable: cassettes, traces and evals.

The names load on first use, because pytest imports this package in every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_test import masks
    from agentic_test.cassette.api.block import use_cassette
    from agentic_test.cassette.api.bound import cassette_of
    from agentic_test.cassette.api.function import cassette_function
    from agentic_test.cassette.api.model import cassette_model
    from agentic_test.cassette.api.reading import load_trace
    from agentic_test.cassette.cassette import Cassette
    from agentic_test.cassette.modes import CassetteMode
    from agentic_test.dialects.conversation import Message, Usage
    from agentic_test.errors import (
        AgenticTestError,
        CassetteError,
        CassetteFormatError,
        CassetteMismatchError,
        CassetteMissingError,
        CassetteNotExhaustedError,
        CassetteWarning,
        Difference,
        FakeError,
        NodeError,
        SettingsError,
    )
    from agentic_test.evals.agent_run import AgentRun
    from agentic_test.evals.agents.adapters import AgentResult
    from agentic_test.evals.cases import EvalCase
    from agentic_test.evals.checks.base import Check
    from agentic_test.evals.checks.catalogue import EvalCheck, require
    from agentic_test.evals.execution.monitor import Budget
    from agentic_test.evals.judging.judge import Judge, Verdict
    from agentic_test.evals.results.report import EvalReport
    from agentic_test.evals.suite import EvalSuite
    from agentic_test.fakes.chat import FakeChatModel, FakeReply
    from agentic_test.fakes.clock import FakeClock
    from agentic_test.tools.mocking import mock_nodes
    from agentic_test.trace.capture import capture
    from agentic_test.trace.model import ModelCall, Trace
    from agentic_test.trace.tool_calls import NO_RESULT, ToolCall

_HOMES = {
    "cassette.api.block": ("use_cassette",),
    "cassette.api.bound": ("cassette_of",),
    "cassette.cassette": ("Cassette",),
    "cassette.api.function": ("cassette_function",),
    "cassette.api.model": ("cassette_model",),
    "cassette.modes": ("CassetteMode",),
    "cassette.api.reading": ("load_trace",),
    "dialects.conversation": ("Message", "Usage"),
    "errors": (
        "CassetteError",
        "CassetteFormatError",
        "CassetteMismatchError",
        "CassetteMissingError",
        "CassetteNotExhaustedError",
        "CassetteWarning",
        "Difference",
        "SettingsError",
        "AgenticTestError",
        "FakeError",
        "NodeError",
    ),
    "evals.agents.adapters": ("AgentResult",),
    "evals.cases": ("EvalCase",),
    "evals.checks.base": ("Check",),
    "evals.checks.catalogue": ("EvalCheck", "require"),
    "evals.judging.judge": ("Judge", "Verdict"),
    "evals.results.report": ("EvalReport",),
    "evals.agent_run": ("AgentRun",),
    "evals.suite": ("EvalSuite",),
    "evals.execution.monitor": ("Budget",),
    "fakes.chat": ("FakeChatModel", "FakeReply"),
    "fakes.clock": ("FakeClock",),
    "tools.mocking": ("mock_nodes",),
    "trace.capture": ("capture",),
    "trace.model": ("ModelCall", "Trace"),
    "trace.tool_calls": ("NO_RESULT", "ToolCall"),
}
__all__ = [
    "NO_RESULT",
    "AgentResult",
    "AgentRun",
    "AgenticTestError",
    "Budget",
    "Cassette",
    "CassetteError",
    "CassetteFormatError",
    "CassetteMismatchError",
    "CassetteMissingError",
    "CassetteMode",
    "CassetteNotExhaustedError",
    "CassetteWarning",
    "Check",
    "Difference",
    "EvalCase",
    "EvalCheck",
    "EvalReport",
    "EvalSuite",
    "FakeChatModel",
    "FakeClock",
    "FakeError",
    "FakeReply",
    "Judge",
    "Message",
    "ModelCall",
    "NodeError",
    "SettingsError",
    "ToolCall",
    "Trace",
    "Usage",
    "Verdict",
    "capture",
    "cassette_function",
    "cassette_model",
    "cassette_of",
    "load_trace",
    "masks",
    "mock_nodes",
    "require",
    "use_cassette",
]


def __getattr__(name: str) -> Any:
    if name == "masks":
        return importlib.import_module("agentic_test.masks")
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
