"""What a command prints, and its exit codes."""

import os
import sys
from collections.abc import Iterable

import click

from agentic_test.errors import InputError
from agentic_test.pages.document import Block, to_markdown, to_terminal
from agentic_test.text import for_terminal

FAILED, USAGE, INTERRUPTED = 1, 2, 130


def echo_raw(text: str, *, err: bool = False) -> None:
    """Print text that is already escaped. It may have our colours."""
    try:
        click.echo(text, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except BrokenPipeError:
        # The reader has left, as `head` does. The files and the exit code are still wanted.
        with open(os.devnull, "w", encoding="utf-8") as nowhere:
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


def echo(text: str, *, err: bool = False) -> None:
    """Print any text, escaped so that a terminal does not obey it."""
    echo_raw(for_terminal(text), err=err)


def echo_error(text: str) -> None:
    """Like `echo`, to standard error."""
    echo(text, err=True)


def echo_report(blocks: Iterable[Block], *, markdown: bool = False) -> None:
    """Print a report, as text or as Markdown."""
    write = to_markdown if markdown else to_terminal
    echo_raw(write(blocks).removesuffix("\n"))


def raise_problems(problems: list[str]) -> None:
    """Stop the command if there are any problems with its input, and list them all."""
    if problems:
        raise InputError("\n".join(problems))
