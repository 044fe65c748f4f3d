"""Which arguments of a tool are stored and matched, and which make its recording fail."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

from agentic_test.cassette.interactions import Invocation
from agentic_test.cassette.matching.older import CLASS, holds
from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import CassetteError
from agentic_test.tools.connections import is_connection, is_settings
from agentic_test.tools.untyped_values import UNREADABLE, Untyped
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.tool_dispatch import ToolUse, is_pause, tool_scopes

# What is injected under these is plain data, so only the annotation or the default shows it.
_INJECTED = re.compile(r"\b(Injected(State|Store|Tool\w+)|RunnableConfig|Depends)\b")


def _annotated_class(function: FunctionType, annotation: Any) -> Any:
    if isinstance(annotation, str):
        return function.__globals__.get(annotation.partition("[")[0])
    return typing.get_origin(annotation) or annotation


@lru_cache(maxsize=256)
def _injected_parameters(function: FunctionType) -> frozenset[str]:
    names = {"self"}
    parameters = inspect.signature(function).parameters
    if next(iter(parameters), "") == "cls":
        names.add("cls")
    for name, parameter in parameters.items():
        kind = _annotated_class(function, parameter.annotation)
        is_known = isinstance(kind, type) and is_connection(kind)
        if is_known or _INJECTED.search(f"{parameter.annotation!r} {type(parameter.default)}"):
            names.add(name)
    return frozenset(names)


def _is_frameworks_keywords(use: ToolUse, name: str) -> bool:
    """Whether this is a `**kwargs` into which the framework has put only its own context."""
    if not (use.function and use.outer and use.outer.frameworks_tool is not None):
        return False
    parameter = inspect.signature(use.function).parameters.get(name)
    if not (parameter and parameter.kind is parameter.VAR_KEYWORD and use.arguments[name]):
        return False
    is_asked = not use.outer.arguments.keys().isdisjoint(use.arguments[name])
    injected = set(map(id, use.outer.injected))
    return not is_asked and injected.issuperset(map(id, use.arguments[name].values()))


def _counts(use: ToolUse, name: str) -> bool:
    value = use.arguments[name]
    if use.function and name in _injected_parameters(use.function):
        return name == "cls" and not isinstance(value, type)
    if isinstance(value, Mapping):
        return not _is_frameworks_keywords(use, name)
    is_log = value is sys.stdout or value is sys.stderr
    return not (is_log or is_connection(value.__class__) or is_settings(value.__class__))


def arguments_of(use: ToolUse, converter: Untyped | None = None) -> dict[str, Any]:
    """The arguments as JSON, without injected ones, settings, connections, clients and loggers."""
    # Under a framework's dispatch, the model's JSON has already decided each argument's class.
    converter = converter or Untyped(named=use.function is not None)
    return {
        name: converter.convert(value)
        for name, value in use.arguments.items()
        if _counts(use, name)
    }


def _unreadable(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """The path and the class of each object whose contents could not be read."""
    if isinstance(value, list):
        for number, inner in enumerate(value):
            yield from _unreadable(inner, f"{path}[{number}]")
    elif isinstance(value, dict) and UNREADABLE in value and CLASS in value:
        yield path, value[CLASS]
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _unreadable(inner, f"{path}.{key}")


class Arguments:
    """Reads the arguments of one cassette's tools, and refuses those that replay cannot match."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By id: each argument that a tool has changed, and the name of that tool.
        self._changed: dict[int, tuple[Any, str]] = {}

    def of(self, use: ToolUse) -> dict[str, Any]:
        """The arguments to store and match. An object that the user ignores is not stored."""
        converter = Untyped(named=use.function is not None)
        arguments = arguments_of(use, converter)
        converter.teach(self._recorder.redactor)
        if self._recorder.options.ignore:
            for name in arguments.keys() - self._compared(arguments).keys():
                if holds(arguments[name], CLASS):
                    arguments[name] = "<ignored>"
        return arguments

    def check(self, use: ToolUse, arguments: dict[str, Any]) -> None:
        """Raise if a call that is about to be recorded could not be matched in replay."""
        compared = self._compared(arguments)
        for name, value in compared.items():
            for path, kind in _unreadable(value, name):
                problem = f"{path} is a {kind}, whose contents cannot be compared"
                raise self._refusal(use, name, problem, "Pass plain data instead")
            if name in use.arguments and (changed := self._changed.get(id(use.arguments[name]))):
                problem = f"{changed[1]} has changed {name}, and will not do so in replay"
                raise self._refusal(use, name, problem, f"Put {changed[1]} in run_tools=")

    def watch(self, use: ToolUse, arguments: dict[str, Any]) -> None:
        """Notice if a tool that replay will not run changes one of its arguments."""
        before = self._compared(arguments)

        def compare(*_: Any) -> None:
            for name, value in self._compared(arguments_of(use)).items():
                if value != before.get(name):
                    self._changed[id(use.arguments[name])] = use.arguments[name], use.name

        # A framework makes the arguments anew for each call, and replay skips an inner call.
        if use.function and not tool_scopes():
            use.listeners.append(compare)
        if use.state and not tool_scopes():
            self._watch_state(use, use.state)

    def _watch_state(self, use: ToolUse, state: Callable[[], Any]) -> None:
        """The agent goes on from its framework's context, so replay would take another path."""
        before = Untyped().convert(state())

        def compare(_: Any, error: BaseException | None) -> None:
            if (error and is_pause(error)) or Untyped().convert(state()) != before:
                self._recorder.fail(
                    CassetteError(
                        f"The call of {use.name} cannot be recorded: it has changed the state that "
                        "its framework keeps for the agent, and will not do so in replay. Add "
                        f'"{use.name}" to run_tools=, so that it runs there too.'
                    )
                )

        use.listeners.append(compare)

    def _compared(self, arguments: dict[str, Any]) -> dict[str, Any]:
        matcher = self._recorder.lookup.index.matcher
        return matcher.without_masked(Invocation("", JsonBody(arguments), "TOOL"))

    def _refusal(self, use: ToolUse, name: str, problem: str, remedy: str) -> CassetteError:
        return CassetteError(
            self._recorder.redactor().text(
                f"The call of {use.name} cannot be recorded: {problem}. {remedy}, or leave the "
                f'argument out of matching with ignore=["$.{name}"].'
            )
        )
