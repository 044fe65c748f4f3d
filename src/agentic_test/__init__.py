"""Make LLM agents testable: cassettes, traces and evals.

The names load on first use, because pytest imports this package in every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_test import masks
    from agentic_test.cassette.block import use_cassette
    from agentic_test.cassette.bound import cassette_of
    from agentic_test.cassette.cassette import Cassette
    from agentic_test.cassette.function import cassette_function
    from agentic_test.cassette.model import cassette_model
    from agentic_test.cassette.modes import CassetteMode
    from agentic_test.cassette.reading import load_trace
    from agentic_test.dialects.conversation import Message, Usage
    from agentic_test.errors import (
        CassetteError,
        CassetteFormatError,
        CassetteMismatchError,
        CassetteMissingError,
        CassetteNotExhaustedError,
        CassetteWarning,
        Difference,
        SettingsError,
    )
    from agentic_test.trace.capture import capture
    from agentic_test.trace.model import NO_RESULT, ModelCall, ToolCall, Trace

_HOMES = {
    "cassette.block": ("use_cassette",),
    "cassette.bound": ("cassette_of",),
    "cassette.cassette": ("Cassette",),
    "cassette.function": ("cassette_function",),
    "cassette.model": ("cassette_model",),
    "cassette.modes": ("CassetteMode",),
    "cassette.reading": ("load_trace",),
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
    ),
    "trace.capture": ("capture",),
    "trace.model": ("NO_RESULT", "ModelCall", "ToolCall", "Trace"),
}
__all__ = [
    "NO_RESULT",
    "Cassette",
    "CassetteError",
    "CassetteFormatError",
    "CassetteMismatchError",
    "CassetteMissingError",
    "CassetteMode",
    "CassetteNotExhaustedError",
    "CassetteWarning",
    "Difference",
    "Message",
    "ModelCall",
    "SettingsError",
    "ToolCall",
    "Trace",
    "Usage",
    "capture",
    "cassette_function",
    "cassette_model",
    "cassette_of",
    "load_trace",
    "masks",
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
