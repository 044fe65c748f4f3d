"""Read and check eval files in one pass. It imports the plugins, but not the agent.

A test that has a `dataset` becomes one test for each row.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from agentic_test.errors import InputError
from agentic_test.evals.checks.check import Check, checks_in
from agentic_test.evals.checks.judged import AsksJudge
from agentic_test.evals.checks.metrics import Similar
from agentic_test.evals.datasets.rows import is_blank
from agentic_test.evals.datasets.templates import Place
from agentic_test.evals.files.dataset_tests import DatasetRows, Entry, has_rows
from agentic_test.evals.files.expectations import keyed_checks
from agentic_test.evals.files.finding import find_files, is_json_list, shared_mocks_path
from agentic_test.evals.files.layouts import (
    BareMocks,
    DatasetScenario,
    DatasetTest,
    EvalSpec,
    Mocks,
    Scenario,
    ShortTest,
    ShortTests,
    WrappedMocks,
    checks_of,
    layouts_for,
)
from agentic_test.evals.files.source import Source
from agentic_test.evals.files.steps import FileStep, Message, Simulation, SmartAssertion
from agentic_test.evals.files.written import WrittenTest
from agentic_test.files import relative, shown
from agentic_test.project.settings import Project
from agentic_test.tools.nodes import mock_problem
from agentic_test.validation_messages import did_you_mean

# For each file. One mistake may repeat in every row of a dataset.
_MAX_PROBLEMS = 50
_PROMPTFOO_KEYS = {"prompts", "providers", "defaultTest", "redteam"}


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
    needed_calls: dict[str, int] = field(default_factory=dict)
    # The names of all cases in its file.
    names_in_file: Collection[str] = field(default=(), compare=False, repr=False)

    @cached_property
    def steps(self) -> list[FileStep]:
        """What it says to the agent, and what it checks."""
        return self.spec.steps

    @cached_property
    def checks(self) -> list[Check]:
        """The checks under each of its `expect`s, and all that those are made of."""
        return [one for check in checks_of(self.steps) for one in checks_in(check)]

    @property
    def needs_judge(self) -> bool:
        """Whether one of its checks asks the judge in the settings."""
        if any(isinstance(step, SmartAssertion) for step in self.steps):
            return True
        return any(isinstance(c, AsksJudge) and not c.judge for c in self.checks)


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


def _is_from_promptfoo(value: Any) -> bool:
    """Whether a file's value is a configuration of promptfoo, or a list of its tests."""
    tests = value
    if isinstance(value, dict):
        if not _PROMPTFOO_KEYS.isdisjoint(value):
            return True
        tests = value.get("tests")
    if not isinstance(tests, list):
        return isinstance(tests, str) and tests.startswith("file://")
    tests = [test for test in tests if isinstance(test, dict)]
    if isinstance(value, list):
        return any("assert" in test or test.keys() <= {"vars", "description"} for test in tests)
    return any(_is_list_of_assertions(test.get("assert")) for test in tests)


def _is_list_of_assertions(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(one, dict) for one in value)


def _layout(
    source: Source, scenario: type[Scenario]
) -> type[Scenario | DatasetScenario | ShortTests]:
    keys = source.value if isinstance(source.value, dict) else {}
    if _is_from_promptfoo(source.value):
        cause = (
            "this looks like a file of promptfoo, whose layout is not ours. To translate it, see "
            "docs/moving-from-promptfoo-or-deepeval.md."
        )
        raise InputError(source.problem([], cause))
    if "evalSpec" in keys:
        spec = keys["evalSpec"]
        if "dataset" in keys or (isinstance(spec, dict) and "dataset" in spec):
            return DatasetScenario
        return scenario
    if "tests" in keys:
        return ShortTests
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

    def _check_mocks(self, written: Source | WrittenTest, place: Place, mocks: Mocks) -> Mocks:
        for name, mock in mocks.items():
            if problem := mock_problem(name, mock, self.project.settings.nodes):
                self.problems.append(written.problem((*place, name), problem))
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
        document = source.validated(_layout(source, layouts_for(self._checks).scenario))
        file = relative(source.path, self.project.root)
        agent = self._agent_of(source, document.agent)
        cases: dict[str, FileCase] = {}
        problems: dict[tuple[Place, str], None] = {}
        for written, entry in self._entries(source, document, shared):
            test, place = entry.test, written.place
            mocks = shared | self._check_mocks(written, ("nodeMocks",), test.node_mocks)
            spec: EvalSpec | ShortTest
            if isinstance(test, Scenario):
                place, spec = ("evalSpec",), test.eval_spec
                mocks |= self._check_mocks(source, (*place, "nodeMocks"), spec.node_mocks)
            else:
                spec = test
            case = FileCase(
                file,
                test.name,
                test.enabled,
                agent,
                spec,
                mocks,
                document.covers,
                entry.dataset,
                entry.row,
                entry.needed_calls or {},
                cases.keys(),
            )
            problems |= {(place, cause): None for cause in self._lacks(case, cases)}
            cases[case.name] = case
        self.problems += starmap(source.problem, islice(problems, _MAX_PROBLEMS))
        return list(cases.values())

    def _entries(
        self, source: Source, document: Scenario | DatasetScenario | ShortTests, shared: Mocks
    ) -> Iterator[tuple[WrittenTest, Entry]]:
        """Each case with its test. A test that has a dataset gives one for each row."""
        layouts = layouts_for(self._checks)
        if isinstance(document, Scenario):
            yield WrittenTest(source), Entry(document)
        elif isinstance(document, DatasetScenario):
            yield from self._rows(WrittenTest(source), layouts.scenario, shared)
        else:
            for number in range(len(document.tests)):
                written = WrittenTest(source, ("tests", number))
                with self._collecting():
                    if has_rows(written):
                        written.validated(DatasetTest)
                        yield from self._rows(written, layouts.short_test, shared)
                    else:
                        yield written, Entry(written.validated(layouts.short_test))

    def _rows(
        self, written: WrittenTest, model: type[Scenario | ShortTest], shared: Mocks
    ) -> Iterator[tuple[WrittenTest, Entry]]:
        rows = DatasetRows(written, model, shared)
        if rows.path:
            self.datasets.add(rows.path.resolve())
        with self._collecting():
            yield from ((written, entry) for entry in rows)

    def _lacks(self, case: FileCase, earlier: dict[str, FileCase]) -> Iterator[str]:
        settings = self.project.settings
        if case.name in earlier:
            yield f'two tests are named "{case.name}", and would share their takes. Rename one.'
        if not case.enabled:
            return
        if not settings.judge and case.needs_judge:
            yield 'this case needs a judge. Add judge = "provider:model" to [tool.agentic-test].'
        checks, steps = case.checks, case.steps
        if not settings.embedder and any(isinstance(c, Similar) and not c.embedder for c in checks):
            yield 'similar needs embedder = "provider:model" in [tool.agentic-test].'
        needs_reference = any(getattr(check, "needs_reference", False) for check in checks)
        if needs_reference and is_blank(case.spec.reference):
            where = f"{shown(case.dataset)}, row {case.row}," if case.dataset else "this test"
            yield f'{where} has no reference, and a check needs one. Give it a "reference".'
        has_user = any(isinstance(step, Simulation) for step in steps)
        if has_user and not (settings.model or settings.judge):
            yield 'a simulated user needs model = "provider:model" in [tool.agentic-test].'

    def load_each(self, paths: Sequence[Path]) -> list[FileCase]:
        """The cases of these files, without the files that are datasets or attachments."""
        lists = list(filter(is_json_list, paths))
        cases: list[FileCase] = []
        # The problems of each file that has no case.
        unread: dict[Path, list[str]] = {}
        for path in (path for path in paths if path not in lists):
            self.shared_mocks(path)  # Its problems are not the file's.
            start = len(self.problems)
            cases += (found := self.load(path))
            if not found:
                unread[path], self.problems[start:] = self.problems[start:], []
        lists = [path for path in lists if path.resolve() not in self.datasets]
        attached = self._attached(cases, besides=paths) if unread or lists else set()
        for path, problems in unread.items():
            if path.resolve() not in attached:
                self.problems += problems
        for path in lists:
            if not (self.problems or path.resolve() in attached):
                self.load(path)  # It is no eval file, and this says so.
        return cases

    def _attached(self, cases: list[FileCase], besides: Sequence[Path]) -> set[Path]:
        """The files that these cases attach, and those that the project's other eval files do."""
        loader = Loader(self.project)
        others = (path for path in find_files(self.project, (), []) if path not in besides)
        cases = cases + [c for path in others if not is_json_list(path) for c in loader.load(path)]
        return {
            ((self.project.root / case.file).parent / name).resolve()
            for case in cases
            for step in case.steps
            if isinstance(step, Message)
            for name in step.files
        }

    def load_all(self, patterns: Sequence[str] = ()) -> list[FileCase]:
        """The cases of all matching files. Raises InputError with every problem of every file."""
        cases = self.load_each(find_files(self.project, patterns, self.problems))
        self.raise_problems()
        return cases

    def raise_problems(self) -> None:
        """Raise InputError if any problem has been collected."""
        if self.problems:
            raise InputError("\n".join(dict.fromkeys(self.problems)))
