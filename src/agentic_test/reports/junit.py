"""A run as JUnit XML. An advisory failure is a skip, since it must not turn a build red."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from agentic_test.reports.run_report import RunReport
from agentic_test.text import printable


def _add(suite: Element, file: str, name: str, seconds: float, mark: str | None, why: str) -> None:
    case = SubElement(suite, "testcase", classname=printable(file), name=printable(name))
    case.set("time", f"{seconds:.3f}")
    if mark:
        SubElement(case, mark, message=printable(why.partition("\n")[0])).text = printable(why)


def to_junit(run: RunReport) -> str:
    """The run as JUnit XML, with one test for each case."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(run.name))
    for case in run.cases:
        mark = "error" if case.stale else "failure"
        if case.advisory or case.excused:
            mark = "skipped"
        why = "advisory failure: " * case.advisory + (case.reason or "")
        _add(
            suite,
            case.file or run.name,
            case.name if case.variant is None else f"{case.name} [{case.variant}]",
            case.duration_ms / 1000,
            None if case.passed else mark,
            why,
        )
    for case in run.skipped:
        _add(suite, case.file or run.name, case.name, 0, "skipped", "not enabled")
    gate = run.gate
    if not gate.passed and not gate.gated_failures:  # Or the file would look green.
        _add(suite, run.name, "gate", 0, "failure", "\n".join(gate.violations))
    counts = {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
        element.set("time", f"{run.duration_ms / 1000:.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
