"""A run as one self-contained page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentic_test.evals.results.markdown import verdict_of
from agentic_test.evals.results.tables import summary_tables
from agentic_test.reports.comparison import tables_of
from agentic_test.reports.journal import Summary
from agentic_test.reports.run_report import RunReport
from agentic_test.text import printable, two_places

# The plot's drawing area, in the units of its viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 28, 272, 8, 68


@dataclass(frozen=True, slots=True)
class Dot:
    """One point of a plot."""

    x: float
    y: float
    label: str


def _dots(history: Sequence[Summary], title: str, figure: str, top: float) -> list[Dot]:
    known = [(run.id, getattr(run.points[title], figure)) for run in history if title in run.points]
    values = [(id, value) for id, value in known if value is not None]
    step = (_RIGHT - _LEFT) / max(len(values) - 1, 1)
    return [
        Dot(
            round(_RIGHT - step * (len(values) - 1 - n), 1),
            round(_BOTTOM - (_BOTTOM - _TOP) * value / top, 1),
            f"{value:.2f} in run {id}",
        )
        for n, (id, value) in enumerate(values)
    ]


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("agentic_test.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    assets = files("agentic_test.reports") / "templates"
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment.filters |= {
        "two": two_places,
        "verdict": verdict_of,
        "pretty": lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    }
    environment.globals |= {
        "style": Markup(style),
        "script": Markup(script),
        # The page may run this script and no other, whatever gets into it.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "dots": _dots,
        "summary_tables": summary_tables,
        "comparison_tables": tables_of,
    }
    return environment


def to_html(run: RunReport, history: Sequence[Summary] = ()) -> str:
    """The page of one run. `history` is for its plots."""
    cases = sorted(run.cases, key=lambda case: case.passed)
    template = _environment().get_template("run.html")
    pieces = template.generate(run=run, cases=cases, history=history)
    # Joined in parts, a large page needs much less memory.
    return "".join(iter(lambda: "".join(islice(pieces, 10_000)), ""))


def index_html(summaries: Sequence[Summary]) -> str:
    """The page that lists the saved runs."""
    return _environment().get_template("index.html").render(runs=summaries)
