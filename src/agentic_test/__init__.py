"""Make LLM agents testable: cassettes, traces and evals.

Each name is imported on first use. pytest imports this package in every run, and a test that only
uses a cassette should not wait for pydantic.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_test import masks, responses
    from agentic_test.api.block import CassetteBlock, use_cassette
    from agentic_test.api.bound import cassette_of
    from agentic_test.api.cassette import Cassette
    from agentic_test.api.function import cassette_function
    from agentic_test.api.model import cassette_model
    from agentic_test.api.reading import load_trace, load_traces
    from agentic_test.dialects.base import Caller, ChatRequest, Dialect, Normaliser
    from agentic_test.dialects.conversation import Message, Reply, ToolRequest, ToolResult, Usage
    from agentic_test.dialects.openai.chat import OpenAIChat
    from agentic_test.dialects.provider import Provider, SendingMethods
    from agentic_test.dialects.registration import register_dialect
    from agentic_test.errors import (
        AgenticTestError,
        CassetteError,
        CassetteFormatError,
        CassetteMismatchError,
        CassetteMissingError,
        CassetteNotExhaustedError,
        CassetteWarning,
        DialectError,
        Difference,
        FakeError,
        InputError,
        ModelError,
        NodeError,
        NoPriceError,
        SettingsError,
        TrialStoppedError,
    )
    from agentic_test.evals.agent_run import AgentRun, Turn
    from agentic_test.evals.agents import AgentResult
    from agentic_test.evals.cases import EvalCase
    from agentic_test.evals.checks.catalogue import EvalCheck, require
    from agentic_test.evals.checks.check import Check, Finding, NoEvidence
    from agentic_test.evals.datasets.examples import load_cases
    from agentic_test.evals.execution.monitor import Budget
    from agentic_test.evals.judging.judge import Judge, Verdict
    from agentic_test.evals.results.gate import Bounds, Gate
    from agentic_test.evals.results.records import (
        CaseResult,
        CheckResult,
        Evidence,
        Judgement,
        NodeRecord,
        StepRecord,
        Trial,
        TurnRecord,
    )
    from agentic_test.evals.results.report import EvalReport
    from agentic_test.evals.results.totals import MetricSummary, PairedTest, Totals
    from agentic_test.evals.suite import EvalSuite
    from agentic_test.fakes.chat import FakeChatModel, FakeReply, FakeRequest
    from agentic_test.fakes.clock import FakeClock
    from agentic_test.project.mode_names import CassetteMode
    from agentic_test.project.schema import Node
    from agentic_test.reports.comparison import CaseChange, Comparison, Figures
    from agentic_test.reports.reporters import register_reporter
    from agentic_test.reports.run_report import RunReport, Shard
    from agentic_test.tools.mocking import mock_nodes
    from agentic_test.tools.nodes import NodeWatcher
    from agentic_test.trace.capture import Capture, capture
    from agentic_test.trace.model import ModelCall, Trace
    from agentic_test.trace.nodes import NodeRun
    from agentic_test.trace.tool_calls import NO_RESULT, ToolCall

_SUBMODULES = ("masks", "responses")
_NAMES_BY_MODULE = {
    "api.block": ("use_cassette", "CassetteBlock"),
    "api.bound": ("cassette_of",),
    "api.function": ("cassette_function",),
    "api.model": ("cassette_model",),
    "api.reading": ("load_trace", "load_traces"),
    "api.cassette": ("Cassette",),
    "dialects.base": ("Caller", "ChatRequest", "Dialect", "Normaliser"),
    "dialects.conversation": ("Message", "Reply", "ToolRequest", "ToolResult", "Usage"),
    "dialects.openai.chat": ("OpenAIChat",),
    "dialects.provider": ("Provider", "SendingMethods"),
    "dialects.registration": ("register_dialect",),
    "errors": (
        "AgenticTestError",
        "CassetteError",
        "CassetteFormatError",
        "CassetteMismatchError",
        "CassetteMissingError",
        "CassetteNotExhaustedError",
        "CassetteWarning",
        "DialectError",
        "Difference",
        "FakeError",
        "InputError",
        "ModelError",
        "NodeError",
        "NoPriceError",
        "SettingsError",
        "TrialStoppedError",
    ),
    "evals.agent_run": ("AgentRun", "Turn"),
    "evals.agents": ("AgentResult",),
    "evals.cases": ("EvalCase",),
    "evals.checks.check": ("Check", "Finding", "NoEvidence"),
    "evals.checks.catalogue": ("EvalCheck", "require"),
    "evals.datasets.examples": ("load_cases",),
    "evals.results.totals": ("MetricSummary", "PairedTest", "Totals"),
    "evals.execution.monitor": ("Budget",),
    "evals.judging.judge": ("Judge", "Verdict"),
    "evals.results.gate": ("Bounds", "Gate"),
    "evals.results.records": (
        "CaseResult",
        "CheckResult",
        "Evidence",
        "Judgement",
        "NodeRecord",
        "StepRecord",
        "Trial",
        "TurnRecord",
    ),
    "evals.results.report": ("EvalReport",),
    "evals.suite": ("EvalSuite",),
    "fakes.chat": ("FakeChatModel", "FakeReply", "FakeRequest"),
    "fakes.clock": ("FakeClock",),
    "project.mode_names": ("CassetteMode",),
    "reports.comparison": ("CaseChange", "Comparison", "Figures"),
    "reports.reporters": ("register_reporter",),
    "reports.run_report": ("RunReport", "Shard"),
    "project.schema": ("Node",),
    "tools.mocking": ("mock_nodes",),
    "tools.nodes": ("NodeWatcher",),
    "trace.capture": ("Capture", "capture"),
    "trace.model": ("ModelCall", "Trace"),
    "trace.nodes": ("NodeRun",),
    "trace.tool_calls": ("NO_RESULT", "ToolCall"),
}
__all__ = [
    "NO_RESULT",
    "AgentResult",
    "AgentRun",
    "AgenticTestError",
    "Bounds",
    "Budget",
    "Caller",
    "Capture",
    "CaseChange",
    "CaseResult",
    "Cassette",
    "CassetteBlock",
    "CassetteError",
    "CassetteFormatError",
    "CassetteMismatchError",
    "CassetteMissingError",
    "CassetteMode",
    "CassetteNotExhaustedError",
    "CassetteWarning",
    "ChatRequest",
    "Check",
    "CheckResult",
    "Comparison",
    "Dialect",
    "DialectError",
    "Difference",
    "EvalCase",
    "EvalCheck",
    "EvalReport",
    "EvalSuite",
    "Evidence",
    "FakeChatModel",
    "FakeClock",
    "FakeError",
    "FakeReply",
    "FakeRequest",
    "Figures",
    "Finding",
    "Gate",
    "InputError",
    "Judge",
    "Judgement",
    "Message",
    "MetricSummary",
    "ModelCall",
    "ModelError",
    "NoEvidence",
    "NoPriceError",
    "Node",
    "NodeError",
    "NodeRecord",
    "NodeRun",
    "NodeWatcher",
    "Normaliser",
    "OpenAIChat",
    "PairedTest",
    "Provider",
    "Reply",
    "RunReport",
    "SendingMethods",
    "SettingsError",
    "Shard",
    "StepRecord",
    "ToolCall",
    "ToolRequest",
    "ToolResult",
    "Totals",
    "Trace",
    "Trial",
    "TrialStoppedError",
    "Turn",
    "TurnRecord",
    "Usage",
    "Verdict",
    "capture",
    "cassette_function",
    "cassette_model",
    "cassette_of",
    "load_cases",
    "load_trace",
    "load_traces",
    "masks",
    "mock_nodes",
    "register_dialect",
    "register_reporter",
    "require",
    "responses",
    "use_cassette",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
