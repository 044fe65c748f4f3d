"""Read and check eval files in one pass. It imports the plugins, but not the agent.

A test that has a `dataset` becomes one test for each row.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentic_test.errors import InputError
from agentic_test.evals.checks.check import Check, as_text, without_weight
from agentic_test.evals.checks.judged import AsksJudge
from agentic_test.evals.checks.metrics import Similar, listed
from agentic_test.evals.datasets.examples import (
    PLACEHOLDER,
    Example,
    Row,
    column_named,
    is_blank,
    read_examples,
)
from agentic_test.evals.files.expectations import CheckTypes, keyed_checks
from agentic_test.evals.files.finding import find_files, is_json_list, shared_mocks_path
from agentic_test.evals.files.layouts import (
    BareMocks,
    DatasetTest,
    EvalSpec,
    Mocks,
    Scenario,
    ShortTest,
    ShortTests,
    SimulatedUserStep,
    SmartAssertion,
    WrappedMocks,
    short_test_layout,
    short_tests_layout,
)
from agentic_test.evals.files.source import Place, Source
from agentic_test.files import relative, shown
from agentic_test.project.settings import Project
from agentic_test.tools.nodes import mock_problem
from agentic_test.validation_messages import cause_of, did_you_mean
from agentic_test.wire.jsontext import NOT_JSON, parse

_TAKE_TEXTS = ("contains", "not_contains", "answer_contains")
_TAKE_TOOLS = ("tools", "no_tools", "did_not_call_tool")


def _texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, (*place, key))
    elif isinstance(value, list):
        for number, inner in enumerate(value):
            yield from _texts(inner, (*place, number))


def _names_code(place: Place) -> bool:
    entry, inside = place[0], [step for step in place[1:] if isinstance(step, str)]
    if entry in ("python", "metric") and not inside:
        return True
    return inside in (["function"], ["embedder"], ["judge"])


class _Filled:
    """An `expect` with one row's cells in it."""

    def __init__(self, template: dict[str, Any], example: Example) -> None:
        self._example = example
        # The column of each value that is one whole cell.
        self.columns: dict[Place, str] = {}
        self.value = self._fill(template, ())

    def _fill(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._fill(inner, (*place, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._fill(inner, (*place, n)) for n, inner in enumerate(value)]
        if not isinstance(value, str):
            return value
        is_argument = not {"where", "arguments", "args"}.isdisjoint(place[:-1])
        may_be_empty = is_argument or place[0] == "trajectory"
        for column in PLACEHOLDER.findall(value):
            cell = self._example.cell(column)
            if not may_be_empty and (is_blank(cell) or cell == []):
                raise self._example.error(f'"{column}" is empty, and {place[0]} needs it.')
        if not (whole := PLACEHOLDER.fullmatch(value.strip())):
            return self._example.fill(value, re.escape if place[0] == "answer_matches" else str)
        self.columns[place], cell = whole[1], self._example.cell(whole[1])
        if len(place) == 1 and isinstance(cell, str):
            # Taken as one text, a list would never be found, and `not_contains` could not fail.
            is_list = place[0] in _TAKE_TEXTS and isinstance(parse(cell), list)
            if is_list or place[0] in _TAKE_TOOLS:
                return list(map(as_text, listed(cell)))
        if len(place) == 1 and isinstance(cell, dict | bool) and place[0] != "answer_is":
            # Taken as it is, it would set the check's options.
            return as_text(cell)
        return cell

    def place_of(self, error: ErrorDetails) -> Place:
        """Where an error is in the value. Steps that only pydantic has are skipped."""
        value, place = self.value, list[str | int]()
        for step in error["loc"][1:]:
            in_list = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if in_list or (isinstance(value, dict) and step in value):
                value = value[step]
                place.append(step)
        return tuple(place)

    def convert(self, error: ErrorDetails) -> bool:
        """Read a cell as the type that its place needs. False if that cannot be done."""
        if (place := self.place_of(error)) not in self.columns:
            return False
        holder = self.value
        for step in place[:-1]:
            holder = holder[step]
        cell = holder[place[-1]]
        if error["type"] == "string_type":
            converted = as_text(cell)
        elif not (isinstance(cell, str) and error["type"].endswith("_type")):
            return False
        elif error["type"] == "list_type":
            converted = listed(cell)
        elif error["type"] == "bool_type":
            converted = parse(cell.lower())
        else:
            converted = parse(cell)
        if converted is NOT_JSON or converted == cell:
            return False
        holder[place[-1]] = converted
        return True


@dataclass(frozen=True, slots=True)
class _Inline(Example):
    """The `vars` of a test without a dataset. An error in them is at the test's line."""

    describe: Callable[[str], str]

    def error(self, cause: str) -> InputError:
        return InputError(self.describe(cause))


class _DatasetRows:
    """The tests that one test with a `dataset` stands for. `model` is that of a short test."""

    def __init__(
        self, source: Source, place: Place, test: DatasetTest, model: type[ShortTest]
    ) -> None:
        self._source, self._place, self._test, self._model = source, place, test, model
        self.path = Path(source.path.parent, test.dataset) if test.dataset else None
        self._shared = {
            name: getattr(test, name) for name in test.model_fields_set - {"dataset", "expect"}
        }

    def __iter__(self) -> Iterator[tuple[ShortTest, int | None]]:
        """Each test, with the number of its row. Raises InputError."""
        test = self._test
        for place, text in _texts(test.expect):
            if PLACEHOLDER.search(text) and _names_code(place):
                cause = "a cell cannot name code or a model. Write the name here."
                raise InputError(self._source.problem((*self._place, "expect", *place), cause))
        templates = _texts(
            [test.name, test.message, test.messages, test.reference, test.tags, test.expect]
        )
        used = {column for _, text in templates for column in PLACEHOLDER.findall(text)}
        said = [test.message] if test.message else test.messages or []
        if self.path is None:  # Its `vars` are its only row.
            describe = partial(self._source.problem, self._place)
            row = Row(1, test.vars)
            inline = _Inline(self._source.path, row, "", None, None, (), test.vars, describe)
            yield self._test_for(inline, said), None
            return
        reference = column_named(test.reference)
        for example in read_examples(self.path, used, needs_message=not said, reference=reference):
            yield self._test_for(example, said), example.row.number

    def _test_for(self, example: Example, said: Sequence[str]) -> ShortTest:
        test, filled = self._test, _Filled(self._test.expect, example)
        messages = list(map(example.fill, said)) or [example.message]
        if isinstance(reference := test.reference, str):
            reference = example.value_of(reference) if self.path else example.fill(reference)
        name = ": ".join(filter(None, (test.name, example.name)))
        if test.name and PLACEHOLDER.search(test.name):
            name = example.fill(test.name)
        fields = self._shared | {
            "name": example.checked_name(name),
            "message": None,
            "messages": list(map(example.checked_message, messages)),
            "vars": test.vars | example.vars,
            "tags": [*filter(None, map(example.fill, test.tags)), *example.tags],
            "reference": example.reference if reference is None else reference,
            "expect": filled.value,
        }
        aliased = {self._model.model_fields[name].alias or name: v for name, v in fields.items()}
        for _ in range(3):  # A cell may need two readings, as a list and then its items.
            try:
                return self._model.model_validate(aliased)
            except ValidationError as invalid:
                errors = invalid.errors()
            if not sum(map(filled.convert, errors)):
                break
        raise self._error(example, filled, errors[0])

    def _error(self, example: Example, filled: _Filled, error: ErrorDetails) -> InputError:
        place = filled.place_of(error)
        steps = ["expect", *place]
        cause = cause_of(error, self._model.model_json_schema(), steps)
        columns = (c for at, c in filled.columns.items() if at == place[: len(at)])
        if column := next(columns, None):
            return example.error(f'in the column "{column}", {cause}')
        return InputError(self._source.problem((*self._place, *steps), cause))


# For each file. One mistake may repeat in every row of a dataset.
_MAX_PROBLEMS = 50


@dataclass(frozen=True)
class FileCase:
    """A checked case. `file` is relative to the project. `agent` is a name, import path or URL."""

    file: str
    name: str
    enabled: bool
    agent: str
    spec: EvalSpec | ShortTest
    mocks: Mocks
    covers: str | None
    # Its dataset and its row there, if it is from one.
    dataset: Path | None = None
    row: int | None = None
    # The names of all cases in its file.
    names_in_file: Collection[str] = field(default=(), compare=False, repr=False)

    @property
    def checks(self) -> list[Check]:
        """The checks under its `expect`, without their weights. A scenario has none."""
        if isinstance(self.spec, ShortTest):
            return list(map(without_weight, self.spec.checks()))
        return []

    @property
    def needs_judge(self) -> bool:
        """Whether one of its checks asks the judge."""
        if isinstance(self.spec, ShortTest):
            return any(isinstance(check, AsksJudge) and not check.judge for check in self.checks)
        return any(isinstance(step, SmartAssertion) for step in self.spec.steps)


def agent_name(project: Project, asked: str | None) -> str:
    """The agent that was asked for, or else the default one. Raises ValueError if there is none."""
    settings = project.settings
    name = asked or settings.agent
    if name is None and len(settings.agents) == 1:
        (name,) = settings.agents
    if name is None:
        how = 'Set agent = "NAME"' if settings.agents else "Add [tool.agentic-test.agents.NAME]"
        raise ValueError(f"no agent is chosen. {how} in pyproject.toml, or pass --agent.")
    if name not in settings.agents and ":" not in name:
        raise ValueError(
            f'no agent is named "{name}" in the settings.{did_you_mean(name, settings.agents)}'
        )
    return name


def _layout(source: Source, checks: CheckTypes) -> type[Scenario | ShortTests]:
    keys = source.value if isinstance(source.value, dict) else {}
    if "evalSpec" in keys or "tests" in keys:
        return Scenario if "evalSpec" in keys else short_tests_layout(checks)
    for key in keys:
        if "?" in (hint := did_you_mean(key, ["evalSpec", "tests"])):
            raise InputError(source.problem([key], f'unknown key "{key}".{hint}'))
    raise InputError(
        source.problem([], 'this is not an eval file: it has neither "evalSpec" nor "tests".')
    )


class Loader:
    """Loads eval files, and collects their `problems` so that all can be reported together."""

    def __init__(
        self, project: Project, agent: str | None = None, mocks: Path | None = None
    ) -> None:
        self.project, self._agent, self._mocks = project, agent, mocks
        self._checks = keyed_checks(project)
        self.problems: list[str] = []
        self.datasets: set[Path] = set()
        self._shared: dict[Path, Mocks] = {}

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems += str(error).splitlines()

    def _check_mocks(self, source: Source, place: Place, mocks: Mocks) -> Mocks:
        for name, mock in mocks.items():
            if problem := mock_problem(name, mock, self.project.settings.nodes):
                self.problems.append(source.problem((*place, name), problem))
        return mocks

    def shared_mocks(self, near: Path | None = None) -> Mocks:
        """The mocks from the mocks file that applies to an eval file."""
        with self._collecting():
            if (path := self._mocks or shared_mocks_path(self.project, near)) is None:
                return {}
            if path not in self._shared:
                self._shared[path] = {}
                source = Source.read(path)
                keys = source.value if isinstance(source.value, dict) else {}
                if "mocks" in keys and "mocks" not in self.project.settings.nodes:
                    mocks = self._check_mocks(
                        source, ("mocks",), source.validated(WrappedMocks).mocks
                    )
                else:
                    mocks = self._check_mocks(source, (), source.validated(BareMocks).root)
                self._shared[path] = mocks
            return self._shared[path]
        return {}

    def _agent_of(self, source: Source, named: str | None) -> str:
        try:
            return agent_name(self.project, self._agent or named)
        except ValueError as error:
            if self._agent:
                self.problems.append(f"--agent: {error}")
            elif named:
                self.problems.append(source.problem(["agent"], str(error)))
            else:
                self.problems.append(f"{self.project.place('agent')}: {error}")
            return ""

    def load(self, path: Path) -> list[FileCase]:
        """The cases of one file, or none if it cannot be read."""
        shared = self.shared_mocks(path)
        with self._collecting():
            return self.read(Source.read(path), shared)
        return []

    def read(self, source: Source, shared: Mocks) -> list[FileCase]:
        """The cases of a parsed file. Raises InputError if its layout is wrong."""
        document = source.validated(_layout(source, self._checks))
        file = relative(source.path, self.project.root)
        agent = self._agent_of(source, document.agent)
        if isinstance(document, Scenario):
            shared = shared | self._check_mocks(source, ("nodeMocks",), document.node_mocks)
        cases: dict[str, FileCase] = {}
        problems: dict[tuple[Place, str], None] = {}
        for place, named, spec, dataset, row in self._entries(source, document):
            own = self._check_mocks(source, (*place, "nodeMocks"), spec.node_mocks)
            case = FileCase(
                file,
                named.name,
                named.enabled,
                agent,
                spec,
                shared | own,
                document.covers,
                dataset,
                row,
                cases.keys(),
            )
            problems |= {(place, cause): None for cause in self._lacks(case, cases)}
            cases[case.name] = case
        self.problems += starmap(source.problem, islice(problems, _MAX_PROBLEMS))
        return list(cases.values())

    def _entries(
        self, source: Source, document: Scenario | ShortTests
    ) -> Iterator[
        tuple[Place, Scenario | ShortTest, EvalSpec | ShortTest, Path | None, int | None]
    ]:
        """Each case's place, what names it, what it does, and its dataset and row."""
        if isinstance(document, Scenario):
            yield ("evalSpec",), document, document.eval_spec, None, None
            return
        for number, test in enumerate(document.tests):
            place = "tests", number
            if not isinstance(test, DatasetTest):
                yield place, test, test, None, None
                continue
            rows = _DatasetRows(source, place, test, short_test_layout(self._checks))
            if rows.path:
                self.datasets.add(rows.path.resolve())
            with self._collecting():
                yield from ((place, one, one, rows.path, row) for one, row in rows)

    def _lacks(self, case: FileCase, earlier: dict[str, FileCase]) -> Iterator[str]:
        settings = self.project.settings
        if case.name in earlier:
            yield f'two tests are named "{case.name}", and would share their takes. Rename one.'
        if not case.enabled:
            return
        if not settings.judge and case.needs_judge:
            yield 'this case needs a judge. Add judge = "provider:model" to [tool.agentic-test].'
        checks, steps = case.checks, getattr(case.spec, "steps", ())
        if not settings.embedder and any(isinstance(c, Similar) and not c.embedder for c in checks):
            yield 'similar needs embedder = "provider:model" in [tool.agentic-test].'
        needs_reference = any(getattr(check, "needs_reference", False) for check in checks)
        if needs_reference and is_blank(case.spec.reference):
            where = f"{shown(case.dataset)}, row {case.row}," if case.dataset else "this test"
            yield f'{where} has no reference, and a check needs one. Give it a "reference".'
        has_user = any(isinstance(step, SimulatedUserStep) for step in steps)
        if has_user and not (settings.model or settings.judge):
            yield 'a simulated user needs model = "provider:model" in [tool.agentic-test].'

    def load_each(self, paths: Sequence[Path]) -> list[FileCase]:
        """The cases of these files, without the JSON files that they use as datasets."""
        lists = list(filter(is_json_list, paths))
        cases = [case for path in paths if path not in lists for case in self.load(path)]
        for path in lists:
            if not (self.problems or path.resolve() in self.datasets):
                self.load(path)  # It is no eval file, and this says so.
        return cases

    def load_all(self, patterns: Sequence[str] = ()) -> list[FileCase]:
        """The cases of all matching files. Raises InputError with every problem of every file."""
        cases = self.load_each(find_files(self.project, patterns, self.problems))
        self.raise_problems()
        return cases

    def raise_problems(self) -> None:
        """Raise InputError if any problem has been collected."""
        if self.problems:
            raise InputError("\n".join(dict.fromkeys(self.problems)))
