"""Fill a template. Every page is one file that loads nothing, and runs only our script."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentic_test.pages import plots
from agentic_test.pages.highlight import highlighted
from agentic_test.text import counted, dollar_digits, printable, two_places

# With more attempts than this, a page builds the content of a case only when it is opened.
MAX_EAGER = 400
# `serve` puts its navigation here.
NAVIGATION_MARK = "<!-- navigation -->"

_TEMPLATES = files("agentic_test.pages") / "templates"
_SCRIPTS = ("page.js", "served.js")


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
    entries = sorted(_TEMPLATES.iterdir(), key=lambda entry: entry.name)
    return hashlib.sha256(b"".join(entry.read_bytes() for entry in entries)).hexdigest()[:16]


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str and not value.isprintable() else value


def _pretty(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def _dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${dollar_digits(amount)}"


def _seconds(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.2f} s"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("agentic_test.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "two": two_places,
        "pretty": _pretty,
        "dollars": _dollars,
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
        "highlighted": highlighted,
        "plots": plots,
    }
    return environment


def render(template: str, /, **values: Any) -> str:
    """The text of a page."""
    pieces = _environment().get_template(template).generate(**values)
    # Joined in parts, a large page needs much less memory.
    return "".join(iter(lambda: "".join(islice(pieces, 10_000)), ""))
