"""Replay a tool that steers a LangGraph graph, with a `Command` or by pausing for a person."""

import copy
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from agentic_test.tools.typed_values import NotRebuiltError
from agentic_test.wire.json_values import is_json
from agentic_test.wire.patch_table import private_attribute
from agentic_test.wire.tool_dispatch import ToolUse

_MESSAGE, _SEND = "$message", "$send"


def _graph_types() -> Any:
    return sys.modules.get("langgraph.types")


def _config() -> dict[str, Any]:
    """LangGraph's settings for the running node. They are empty outside a graph."""
    if not _graph_types():
        return {}
    from langchain_core.runnables.config import ensure_config

    config: dict[str, Any] = ensure_config().get("configurable", {})
    if any(key.startswith("__pregel") for key in config):
        return config
    return {}


def resume_values() -> list[Any]:
    """What `interrupt` would return, read without using it up."""
    if not (config := _config()):
        return []
    scratchpad = private_attribute("langgraph", SimpleNamespace(**config), "__pregel_scratchpad")
    latest = scratchpad.get_null_resume(False)
    if latest is None:
        return list(scratchpad.resume)
    return [*scratchpad.resume, latest]


def question_in(error: BaseException | None) -> dict[str, Any] | None:
    """The arguments of the `interrupt` that has raised this error, if one did."""
    errors: Any = sys.modules.get("langgraph.errors")
    if not (error and errors and isinstance(error, errors.GraphInterrupt) and any(error.args)):
        return None
    first = error.args[0][0]
    if schema := getattr(first, "response_schema", None):
        return {"value": first.value, "response_schema": schema}
    return {"value": first.value}


def ask(question: dict[str, Any]) -> None:
    """Use up the answers so far, and then pause the graph with this question."""
    for _ in range(len(resume_values()) + 1):
        _graph_types().interrupt(**question)


class Pauses:
    """The calls that have paused. LangGraph makes each again once a person has answered."""

    def __init__(self) -> None:
        # For each call: how many answers its node had at each of its pauses.
        self._seen: dict[tuple[str, ...], set[int]] = defaultdict(set)

    def _of(self, use: ToolUse) -> set[int]:
        return self._seen[use.name, use.call_id, _config().get("checkpoint_ns", "")]

    def note(self, use: ToolUse) -> None:
        """Note that a call pauses."""
        self._of(use).add(len(resume_values()))

    def count(self, use: ToolUse) -> int:
        """How often a call has paused."""
        return len(self._of(use))

    def use_up_answers(self, use: ToolUse) -> None:
        """Take the answers that the real tool would take, so that no later question gets them."""
        for _ in range(min(self.count(use), len(resume_values()))):
            _graph_types().interrupt(None)


def has_goto(result: Any) -> bool:
    """Whether a result sends the graph to another node."""
    types = _graph_types()
    return types is not None and isinstance(result, types.Command) and bool(result.goto)


def _field(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(name)
    return getattr(holder, name, None)


def _history(use: ToolUse) -> list[Any]:
    """The messages of the graph's state, if they were injected into the tool."""
    from langchain_core.messages import BaseMessage

    for given in (*use.injected, *use.arguments.values()):
        for found in (given, _field(given, "messages"), _field(_field(given, "state"), "messages")):
            if isinstance(found, list) and found and isinstance(found[0], BaseMessage):
                return found
    return []


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a result in which `change` has replaced each part, innermost first."""
    if type(value) in (list, tuple):
        value = type(value)(_changed(item, change) for item in value)
    elif type(value) is dict:
        value = {key: _changed(inner, change) for key, inner in value.items()}
    elif isinstance(value, _graph_types().Send):
        value = copy.copy(value)
        value.arg = _changed(value.arg, change)
    elif isinstance(value, _graph_types().Command):
        update, goto = _changed(value.update, change), _changed(value.goto, change)
        value = dataclasses.replace(value, update=update, goto=goto)
    return change(value)


def with_references(result: Any, use: ToolUse) -> Any:
    """A result to store, in which a message of the graph's state is only named by its place.

    A hand-off passes those on, and their ids are new in each run.
    """
    if not _graph_types():
        return result
    history = _history(use)
    if not history and is_json(result):
        return result
    kinds = set(map(type, history))

    def refer(value: Any) -> Any:
        if isinstance(value, _graph_types().Send):
            options = {}
            if timeout := getattr(value, "timeout", None):
                options["timeout"] = timeout
            return {_SEND: [value.node, value.arg, options]}
        if type(value) in kinds and value in history:
            return {_MESSAGE: [history.index(value), len(history)]}
        return value

    return _changed(result, refer)


def without_references(result: Any, use: ToolUse) -> Any:
    """The reverse of `with_references`, with this run's messages. Raises NotRebuiltError."""
    if not _graph_types():
        return result

    def resolve(value: Any) -> Any:
        if type(value) is dict and value.keys() == {_SEND}:
            node, argument, options = value[_SEND]
            return _graph_types().Send(node, argument, **options)
        if type(value) is dict and value.keys() == {_MESSAGE}:
            (place, length), history = value[_MESSAGE], _history(use)
            if length != len(history):
                raise NotRebuiltError("it passes on the graph's messages, and those have changed")
            return history[place]
        return value

    return _changed(result, resolve)
