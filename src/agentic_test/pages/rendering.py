"""Make an HTML page from a template, with its plots and its highlighted differences.

Every page is one file that loads nothing, and runs only our script.
"""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agentic_test.pages.json_text import indented
from agentic_test.text import counted, dollars, figure, printable

if TYPE_CHECKING:
    from jinja2 import Environment

# With more attempts than this, a page builds the content of a case only when it is opened.
MAX_EAGER = 400
# `serve` puts its navigation here.
NAVIGATION_MARK = "<!-- navigation -->"

_TEMPLATES = Path(__file__).parent / "templates"
_SCRIPTS = ("layout.js", "page.js", "served.js", "labels.js")


class Mark(NamedTuple):
    """A value with its description. A mark that stands `apart` is not joined to the others."""

    value: float
    label: str
    link: str = ""
    colour: str = ""
    apart: bool = False


class Dot(NamedTuple):
    """A mark in its place, which is given in percent from the left and from the top."""

    x: float
    y: float
    mark: Mark


def _percent(value: float, top: float) -> float:
    return round(100 * value / top, 1) if top else 0


def dots_over_time(marks: Sequence[Mark], top: float) -> list[Dot]:
    """Marks at equal distances, with the last at the right edge."""
    last = len(marks) - 1
    return [
        Dot(100 - _percent(last - n, last), 100 - _percent(mark.value, top), mark)
        for n, mark in enumerate(marks)
    ]


def scattered_dots(points: Sequence[tuple[float, Mark]], right: float) -> list[Dot]:
    """Marks with a value from 0 to 1, each at its own position from 0 to `right`."""
    return [Dot(_percent(x, right), 100 - _percent(mark.value, 1), mark) for x, mark in points]


@cache
def _script() -> str:
    return "\n".join((_TEMPLATES / name).read_text("utf-8") for name in _SCRIPTS)


@cache
def security_policy() -> str:
    """The Content-Security-Policy. A page runs our script and no other, whatever gets into it."""
    digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
    )


@cache
def templates_hash() -> str:
    """A value that changes with any template. A saved page that has it need not be made again."""
    content = b"".join(path.read_bytes() for path in sorted(_TEMPLATES.iterdir()))
    return hashlib.sha256(content).hexdigest()[:16]


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str and not value.isprintable() else value


def _pretty(value: Any) -> str:
    return value if isinstance(value, str) else indented(value, 2, ensure_ascii=False)


def _seconds(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.2f} s"


@cache
def _environment() -> "Environment":
    # Jinja is slow to import, and a suite that is run from Python seldom needs it.
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from markupsafe import Markup

    from agentic_test.project.word_diff import compared

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # It slows compiling, and our templates have no constants to fold.
    )
    environment.filters |= {
        "two": figure,
        "pretty": _pretty,
        "dollars": dollars,
        "seconds": _seconds,
        "counted": counted,
        "thousands": "{:,}".format,
    }
    environment.globals |= {
        "style": Markup((_TEMPLATES / "page.css").read_text("utf-8")),
        "script": Markup(_script()),
        "security_policy": security_policy(),
        "templates_hash": templates_hash(),
        "navigation_mark": Markup(NAVIGATION_MARK),
        "word_diff": lru_cache(maxsize=4)(compared),  # Many cases have the same two prompts.
        "dots_over_time": dots_over_time,
        "scattered_dots": scattered_dots,
    }
    return environment


def render(template: str, /, **values: Any) -> str:
    """The text of a page."""
    pieces = _environment().get_template(template).generate(**values)
    # Joined in parts, a large page needs much less memory.
    return "".join(iter(lambda: "".join(islice(pieces, 10_000)), ""))
