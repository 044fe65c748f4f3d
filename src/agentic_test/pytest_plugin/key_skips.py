"""Keep a test skipped if it would be skipped without our placeholder keys.

The placeholders are in place while pytest imports the tests, because an application may make its
client at import. So we note which lines read one. A `skipif` that rests on such a line is evaluated
again with the placeholders hidden, for each test that uses no cassette. So is an `if` that skips.

While such a test runs, the placeholders are also hidden from each expression that decides a skip.
"""

import ast
import inspect
import os
import sys
import unittest
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import pytest

from agentic_test.dialects.placeholders import is_placeholder
from agentic_test.files import is_installed
from agentic_test.patching import CallPatch, Original, Patcher, copy_of_environment
from agentic_test.pytest_plugin.cassette_use import uses_cassette
from agentic_test.pytest_plugin.collection import fixture_definitions
from agentic_test.pytest_plugin.skip_guards import (
    definition,
    is_deciding,
    last_name,
    may_skip,
    skip_among,
    tree,
)

Namespace = dict[str, Any]


class _Origin(NamedTuple):
    """Where a mark was made."""

    mark: pytest.Mark
    namespace: Namespace
    line: int


@contextmanager
def _without_placeholders() -> Iterator[None]:
    hidden = {name: value for name, value in copy_of_environment().items() if is_placeholder(value)}
    try:
        for name in hidden:
            del os.environ[name]
        yield
    finally:
        os.environ.update(hidden)


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that run when a module is imported, also those under `if` and `try`."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child
            yield from _statements(child)


def _imported(node: ast.ImportFrom, namespace: Namespace) -> Namespace:
    package = namespace.get("__package__") or ""
    parts = []
    if node.level:
        parts.append(package.rsplit(".", node.level - 1)[0])
    if node.module:
        parts.append(node.module)
    return getattr(sys.modules.get(".".join(parts)), "__dict__", {})


def _with_mark(skip: Original, condition: object, reason: str) -> Any:
    """Make a decorator of unittest also add a `skipif`, which stands for it here."""
    mark, decorate = pytest.mark.skipif(False, reason=reason), skip(condition, reason)
    return lambda test: mark(decorate(test))


def _conditions(origin: _Origin) -> Iterator[ast.expr]:
    """The expressions that make a mark skip."""
    for call in ast.walk(tree(origin.namespace["__file__"])):
        if not (isinstance(call, ast.Call) and origin.line in _lines(call)):
            continue
        name = last_name(call.func)
        given = [word.value for word in call.keywords if word.arg == "condition"] + call.args
        if name == "skipif":
            yield from given
        elif name == "skipIf":
            yield given[0]
        elif name == "skipUnless":
            yield ast.copy_location(ast.UnaryOp(ast.Not(), given[0]), given[0])


def _guards(function: Any, depth: int = 2) -> Iterator[tuple[ast.expr, ast.Call, Namespace]]:
    """The condition and the skip of each `if` that opens a function, or a helper that it calls."""
    if type(function) is not FunctionType or not depth:
        return
    code, namespace = function.__code__, function.__globals__
    if hasattr(function, "__wrapped__"):
        yield from _guards(function.__wrapped__, depth)
    named = [f for f in map(namespace.get, code.co_names) if type(f) is FunctionType]
    if not any(may_skip(one.__code__) for one in (function, *named)):
        return
    if is_installed(code.co_filename) or not (source := definition(code)):
        return
    local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for node in source.body:
        if isinstance(node, ast.If) and (skip := skip_among(node.body)):
            if local.isdisjoint(n.id for n in ast.walk(node.test) if isinstance(n, ast.Name)):
                yield node.test, skip, namespace
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield from _guards(namespace.get(ast.unparse(node.value.func)), depth - 1)
        elif any(isinstance(part, ast.Return | ast.Yield) for part in ast.walk(node)):
            return


class KeySkips:
    """Follows the imports from its creation until the tests are collected, and then each test."""

    def __init__(self) -> None:
        # The file and line of each frame that was running when a placeholder was read.
        self._readers: set[tuple[str, int]] = set()
        self._origins: dict[int, _Origin] = {}
        # For a module's file and one of its names: what `_renewed` has found.
        self._values: dict[tuple[str, str], Namespace] = {}
        self._is_skipped: dict[int, bool] = {}
        # Whether the test or the fixture that is running serves no cassette.
        self._may_hide: Callable[[], bool] = lambda: False
        self._hiding = Patcher(
            CallPatch(type(os.environ), "__getitem__", self._read_unless_hidden),
            CallPatch(type(os.environ), "__iter__", self._names_not_hidden),
        )
        self._while_collecting = ExitStack()
        patcher = Patcher(
            CallPatch(type(os.environ), "__getitem__", self._read),
            CallPatch(pytest.MarkDecorator, "with_args", self._mark),
            CallPatch(unittest, "skipIf", _with_mark),
            CallPatch(unittest, "skipUnless", _with_mark),
        )
        self._while_collecting.enter_context(patcher.held())

    def close(self) -> None:
        """Stop following the imports."""
        self._while_collecting.close()

    def _read(self, read: Original, environment: Any, name: Any) -> Any:
        value = read(environment, name)
        if isinstance(value, str) and is_placeholder(value):
            frame: FrameType | None = sys._getframe()  # noqa: SLF001
            while frame:
                self._readers.add((frame.f_code.co_filename, frame.f_lineno))
                if frame.f_code.co_name == "<module>":  # Whoever imports it has read nothing.
                    break
                frame = frame.f_back
        return value

    def _hides(self) -> bool:
        return is_deciding(inspect.currentframe()) and self._may_hide()

    def _read_unless_hidden(self, read: Original, environment: Any, name: Any) -> Any:
        value = read(environment, name)
        if isinstance(value, str) and is_placeholder(value) and self._hides():
            raise KeyError(name)
        return value

    def _names_not_hidden(self, names: Original, environment: Any) -> Any:
        if self._hides():
            return iter([name for name in names(environment) if name in environment])
        return names(environment)

    def _mark(self, make: Original, decorator: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = make(decorator, *args, **kwargs)
        if made.name == "skipif":
            frame = sys._getframe()  # noqa: SLF001
            while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
                ("agentic_test.", "_pytest.")
            ):
                frame = frame.f_back
            self._origins[id(made.mark)] = _Origin(made.mark, frame.f_globals, frame.f_lineno)
        return made

    def _evaluate(self, node: ast.expr, namespace: Namespace) -> list[Any]:
        """A list with the expression's value, or an empty one if no placeholder went into it."""
        file, changed = namespace["__file__"], Namespace()
        for name in ast.walk(node):
            if isinstance(name, ast.Name):
                changed |= self._renewed(name.id, namespace)
            elif isinstance(name, ast.Attribute) and isinstance(name.value, ast.Name):
                changed |= self._renewed_module(name.value.id, name.attr, namespace | changed)
        if not (changed or any((file, line) in self._readers for line in _lines(node))):
            return []
        return [eval(compile(ast.Expression(node), file, "eval"), namespace | changed)]

    def _renewed(self, name: str, namespace: Namespace) -> Namespace:
        """A module's name with its value without placeholders, or nothing if that is the same."""
        key = namespace.get("__file__") or "", name
        if key in self._values or not key[0].endswith(".py"):
            return self._values.get(key, {})
        self._values[key] = found = Namespace()
        for node in _statements(tree(key[0])):
            values = []
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                    values = self._evaluate(node.value, namespace)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if name == (alias.asname or alias.name):
                        values = [*self._renewed(alias.name, _imported(node, namespace)).values()]
            found.update((name, value) for value in values)
        return found

    def _renewed_module(self, name: str, attribute: str, namespace: Namespace) -> Namespace:
        """The same for a module that is read as `name.attribute`. The value is a copy of it."""
        module = namespace.get(name)
        if not isinstance(module, ModuleType) or module.__name__ in sys.stdlib_module_names:
            return {}
        if not (renewed := self._renewed(attribute, vars(module))):
            return {}
        copy = ModuleType(module.__name__)
        vars(copy).update(vars(module) | renewed)
        return {name: copy}

    def _would_skip(self, mark: pytest.Mark, item: pytest.Item) -> bool:
        if (origin := self._origins.get(id(mark))) is None:
            return False
        if id(mark) not in self._is_skipped:
            values = []
            # If it cannot be evaluated the test runs, and its model call is refused.
            with _without_placeholders(), suppress(Exception):
                for condition in (*mark.args, mark.kwargs.get("condition")):
                    if isinstance(condition, str):
                        known = {"os": os, "sys": sys, "config": item.config}
                        values.append(eval(condition, known | origin.namespace))
                if not values and self._readers:
                    for node in _conditions(origin):
                        values += self._evaluate(node, origin.namespace)
                self._is_skipped[id(mark)] = any(values)
        return self._is_skipped.get(id(mark), False)

    def _reason_in_code(self, item: pytest.Item) -> str | None:
        """Why the test or a fixture would skip by hand, on a value that was read at import."""
        test = getattr(item, "function", None)
        fixtures = (definitions[-1].func for definitions in fixture_definitions(item).values())
        for function in (*fixtures, getattr(getattr(item, "cls", None), "setUp", None), test):
            for condition, skip, namespace in _guards(getattr(function, "__func__", function)):
                with _without_placeholders(), suppress(Exception):
                    if any(self._evaluate(condition, namespace)):
                        texts = (n.value for n in skip.args if isinstance(n, ast.Constant))
                        return str(next(texts, "no key"))
        return None

    @contextmanager
    def _hiding_if(self, may_hide: Callable[[], bool]) -> Iterator[None]:
        earlier, self._may_hide = self._may_hide, may_hide
        try:
            yield
        finally:
            self._may_hide = earlier

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Let a test without a cassette decide to skip as it would without us."""
        if uses_cassette(item):
            return (yield)
        with self._hiding.held(), self._hiding_if(lambda: True):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        """pytest repeats a wider fixture's skip for all its tests, so none may have a cassette."""
        if fixturedef.scope == "function":
            return (yield)
        name, items = fixturedef.argname, request.session.items

        def serves_no_cassette() -> bool:
            return not any(uses_cassette(i) for i in items if name in fixture_definitions(i))

        with self._hiding_if(cache(serves_no_cassette)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        """Mark the tests that stay skipped."""
        self.close()
        result = yield
        for item in items:
            for mark in list(item.iter_markers("skipif")):
                if not uses_cassette(item) and self._would_skip(mark, item):
                    item.add_marker(pytest.mark.skip(reason=mark.kwargs.get("reason", "no key")))
            if self._readers and not uses_cassette(item) and (reason := self._reason_in_code(item)):
                item.add_marker(pytest.mark.skip(reason=reason))
        return result
