"""The model of a text report, and its writers for a terminal and for Markdown.

A report is a series of blocks that hold plain text. Only the writers escape it, so the text of a
user or a model may go anywhere in a block.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from agentic_test.text import printable, without_workflow_commands

Colour = Literal["red", "green", "yellow", "blue"]

_ANSI = {"red": 31, "green": 32, "yellow": 33, "blue": 34}
_INLINE_SYNTAX = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
# The place before the character that would start a list or a rule.
_BLOCK_SYNTAX = re.compile(r"^(?=[-+])|^\d+(?=[.)])")


class Strong(NamedTuple):
    """Words of our own that stand out in a line."""

    text: str
    colour: Colour | None = None


class Line(NamedTuple):
    """Parts that are joined into one line, even if they hold line breaks."""

    parts: Sequence[str | Strong]


class Heading(NamedTuple):
    """The title of the blocks that follow it."""

    text: str
    level: int = 3


class Detail(NamedTuple):
    """Text that is indented under the line before it."""

    text: str


class Bullets(NamedTuple):
    """A list."""

    items: Sequence[str]


class Table(NamedTuple):
    """A table, which is left out if it has no rows. The title and the header may be empty."""

    title: str
    header: list[str]
    rows: list[list[str]]
    # Markdown shows only the title until the reader opens it.
    folded: bool = False


class Diff(NamedTuple):
    """Lines under a title. Those that begin with "-" were removed, and those with "+" added."""

    title: str
    lines: Sequence[str]


# A plain string is a paragraph, and an empty one is a blank line in a terminal.
Block = str | Line | Heading | Detail | Bullets | Table | Diff


def to_terminal(blocks: Iterable[Block]) -> str:
    """A report as text for a terminal. The only codes in it are those of our colours."""
    lines = (line for block in blocks for line in _terminal_lines(block))
    return without_workflow_commands("\n".join(lines))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _terminal_part(part: str | Strong) -> str:
    if isinstance(part, str):
        return _one_line(part)
    colour = f"\x1b[{_ANSI[part.colour]}m" if part.colour else ""
    return f"{colour}\x1b[1m{_one_line(part.text)}\x1b[0m"


def _terminal_lines(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield printable(block)
        case Line(parts):
            yield "".join(map(_terminal_part, parts))
        case Heading(text):
            yield f"\n{_one_line(text)}:"
        case Detail(text):
            yield textwrap.indent(printable(text), " " * 6)
        case Bullets(items):
            yield from (f"- {printable(item)}" for item in items)
        case Diff(title, lines):
            yield from map(_one_line, (title, *lines))
        case Table(title, header, rows) if rows:
            if title:
                yield from _terminal_lines(Heading(title))
            cells = [list(map(_one_line, row)) for row in (header, *rows) if row]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_markdown(blocks: Iterable[Block]) -> str:
    """A report as GitHub's Markdown. It is also safe to print."""
    paragraphs = (text for block in blocks for text in _markdown_paragraphs(block) if text)
    return without_workflow_commands("\n\n".join(paragraphs)) + "\n"


def _html(text: str) -> str:
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped.replace("\n", "<br>")


def _inline(part: str | Strong) -> str:
    if isinstance(part, Strong):
        return f"**{_inline(part.text)}**"
    return _html(_INLINE_SYNTAX.sub(lambda found: f"\\{found[0]}", printable(part)))


def _paragraph(*parts: str | Strong) -> str:
    text = "".join(map(_inline, parts)).strip()
    return _BLOCK_SYNTAX.sub(lambda found: f"{found[0]}\\", text)


def _markdown_paragraphs(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield _paragraph(block)
        case Line(parts):
            yield _paragraph(*parts)
        case Heading(text, level):
            yield f"{'#' * level} {_inline(text)}"
        case Detail(text):
            yield f"> {_paragraph(text)}"
        case Bullets(items):
            yield "\n".join(f"- {_paragraph(item)}" for item in items)
        case Diff(title, lines):
            body = "\n".join(map(_one_line, lines))
            fence = max(["``", *re.findall("`+", body)], key=len) + "`"
            yield f"### {_inline(title)}"
            if lines:
                yield f"{fence}diff\n{body}\n{fence}"
        case Table(title, header, rows, folded) if rows:
            cells = [list(map(_inline, row)) for row in (header or [""] * len(rows[0]), *rows)]
            cells.insert(1, ["---"] * len(rows[0]))
            table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
            if folded:
                summary = f"<summary>{_html(printable(title))}</summary>"
                yield from (f"<details>{summary}", table, "</details>")
            elif title:
                yield from (f"### {_inline(title)}", table)
            else:
                yield table
