"""Reporters, which turn a finished run into the text of a file: JUnit's, and those of plugins."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from agentic_test.evals.results.gate import Bounds
from agentic_test.evals.results.records import with_variant
from agentic_test.evals.results.statuses import status_of
from agentic_test.reports.run_report import RunReport
from agentic_test.text import printable

Reporter = Callable[[RunReport], str]

# Each of these formats has its own flag.
BUILT_IN_FORMATS = ("json", "junit", "markdown", "html")

_reporters: dict[str, Reporter] = {}


def _origin(reporter: Reporter) -> tuple[object, object]:
    return getattr(reporter, "__module__", None), getattr(reporter, "__qualname__", id(reporter))


def register_reporter(name: str, reporter: Reporter) -> None:
    """Add a report format, which `agentic-test run --report NAME=FILE` then writes.

    Call it when a module named in the setting `plugins` is imported. `reporter` takes the
    `RunReport` and returns the file's text. It cannot change whether the run passes.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
        raise ValueError(
            f'A reporter\'s name may hold only letters, digits, "_", "." and "-": {name!r}'
        )
    if not callable(reporter):
        raise TypeError(f'The reporter "{name}" must be a function from a RunReport to text.')
    # The same function may register again, as it does when its module is imported again.
    earlier = _reporters.get(name)
    if name in BUILT_IN_FORMATS or (earlier and _origin(earlier) != _origin(reporter)):
        raise ValueError(f'The reporter name "{name}" is taken. Choose another.')
    _reporters[name] = reporter


def registered_reporters() -> dict[str, Reporter]:
    """The reporters that plugins have added, by name."""
    return dict(_reporters)


def render(name: str, run: RunReport) -> str:
    """Run a registered reporter. Raises whatever the reporter raises.

    The reporter gets a copy of the run as it is saved. That copy is redacted and has no traces, and
    changing it affects neither the gate nor the other reports.
    """
    text = _reporters[name](RunReport.model_validate(run.model_dump(by_alias=True)))
    if not isinstance(text, str):
        raise TypeError(f"it returned {type(text).__name__}, and must return the file's text")
    return text


def to_junit(run: RunReport) -> str:
    """The run as JUnit XML, with one test for each case."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(run.name))

    def add(file: str | None, name: str, mark: str, why: str, milliseconds: float = 0) -> None:
        names = {"classname": printable(file or run.name), "name": printable(name)}
        test = SubElement(suite, "testcase", names, time=f"{milliseconds / 1000:.3f}")
        if mark:
            SubElement(test, mark, message=printable(why.partition("\n")[0])).text = printable(why)

    for case in run.cases:
        mark, why = "failure", case.reason or ""
        if case.passed:
            mark = ""
        elif case.advisory:  # It must not turn a build red.
            mark, why = "skipped", f"advisory failure: {why}"
        elif case.excused:
            mark = "skipped"
        elif case.stale or status_of(case) == "ERROR":
            mark = "error"
        add(case.file, with_variant(case.name, case), mark, why, case.duration_ms)
    for case in run.skipped:
        add(case.file, case.name, "skipped", "not enabled")
    gate = run.gate
    # Or the file would look green, or not say which variant missed a bound.
    names_variant = run.bounds_in_force != Bounds() and any(case.variant for case in run.cases)
    if not gate.passed and (names_variant or not gate.gated_failures):
        add(None, "gate", "failure", "\n".join(gate.violations))
    paths = {"tests": "*", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in paths.items()}
        element.set("time", f"{run.duration_ms / 1000:.3f}")
    del root.attrib["skipped"]  # Jenkins' schema allows it only on a suite.
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
