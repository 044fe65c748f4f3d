"""The model's id of a tool call, which a result may hold."""

import re
from typing import Any

from agentic_test.wire.tool_dispatch import ToolUse


def with_call_id(stored: Any, old: str, new: str, key: str = "") -> Any:
    """A stored result with the id of this run's call. A short id is known only by its field."""
    if isinstance(stored, dict):
        return {name: with_call_id(inner, old, new, name) for name, inner in stored.items()}
    if isinstance(stored, list):
        return [with_call_id(item, old, new) for item in stored]
    if isinstance(stored, str) and (key.endswith("call_id") or len(old) >= len("call_1")):
        return re.sub(rf"(?<![^\W_]){re.escape(old)}(?![^\W_])", lambda _: new, stored)
    return stored


def call_id_of(use: ToolUse) -> str:
    """The model's id of the call, which a function has from the framework that calls it."""
    if use.function and use.outer:
        return call_id_of(use.outer)
    return use.call_id


def own_call_id(use: ToolUse) -> str:
    """The same, unless the function is only a helper of the tool that the model asked for."""
    if use.function and use.outer and use.outer.name != use.name:
        return ""
    return call_id_of(use)
