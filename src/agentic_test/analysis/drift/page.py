"""The result of `drift` as an HTML page."""

import json
from collections import Counter

from agentic_test.analysis.drift.report import DriftReport, Said
from agentic_test.pages.rendering import MAX_EAGER, render

_ORDER = ("action", "arguments", "error", "text", "same")


def _in_full(said: Said | None) -> str:
    if said is None:
        return ""
    calls = (
        f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False, sort_keys=True)})"
        for call in said.tool_calls
    )
    return "\n".join(filter(None, [said.text, *calls]))


def drift_page(report: DriftReport, violations: list[str] | None) -> str:
    """The page. `violations` are those of the gate, or None if there is no gate."""
    steps = sorted(report.steps, key=lambda step: (step.noise, _ORDER.index(step.kind)))
    examples: dict[str, int] = {}
    for number, step in enumerate(steps):
        for finding in step.findings:
            examples.setdefault(finding, number)
    return render(
        "drift.html",
        report=report,
        violations=violations,
        steps=[(step, _in_full(step.before), _in_full(step.after)) for step in steps],
        examples=examples,
        skipped=Counter(skipped.reason for skipped in report.skipped),
        lazy=len(steps) > MAX_EAGER,
    )
