"""Escape, shorten and compare text, and write numbers."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeVar

_Text = TypeVar("_Text", str, list[str])

# Control codes, lone surrogates, non-characters, and the marks that reverse or break a line.
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u2028-\u202e\u2066-\u2069]"
# GitHub's runner obeys "::" at the start of a line, and "##[" anywhere in one.
_WORKFLOW_COMMAND = r"(?m)^(\s*:)(?=:)|(#)(?=#\[)"
# A sum of floats may miss 0 or 1 by this much.
_FLOAT_NOISE = 1e-9


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey or that XML would refuse."""
    text = text.replace("\r\n", "\n")
    return re.sub(_UNPRINTABLE, lambda found: found[0].encode("unicode_escape").decode(), text)


def without_workflow_commands(text: str) -> str:
    """Escape what GitHub's runner would take as a command."""
    return re.sub(_WORKFLOW_COMMAND, lambda found: f"{found[0]}\\", text)


def for_terminal(text: str) -> str:
    """Text that neither a terminal nor GitHub's runner takes as a command."""
    return without_workflow_commands(printable(text))


def figure(number: float | None, form: str = ".2f") -> str:
    """A number in a format such as ".2f", "+.2f" or ".0%", or "-" for None.

    A fraction gets more digits where it would read as none or all: 209 of 210 is 0.995.
    """
    if number is None:
        return "-"
    text = format(number, form)
    if not _FLOAT_NOISE < abs(number) < 1 - _FLOAT_NOISE:
        return text
    flags, _, precision = form.partition(".")
    digits, kind = int(precision[:-1]), precision[-1]
    while abs(float(text.removesuffix("%"))) in (0, 100 if kind == "%" else 1):
        digits += 1
        text = format(number, f"{flags}.{digits}{kind}")
    return text


def dollar_digits(amount: float) -> str:
    """A cost with four decimal places, or with six if four would make it look free."""
    return f"{amount:.6f}" if 0 < amount < 0.00005 else f"{amount:.4f}"


def dollars(amount: float | None) -> str:
    """A cost with its sign, or "unknown"."""
    if amount is None:
        return "unknown"
    return f"${dollar_digits(amount)}"


def first_few(names: Sequence[str], limit: int = 20, more: str = "") -> str:
    """The first names, and how many others there are. `more` is a noun for those."""
    text = ", ".join(names[:limit])
    if (others := len(names) - limit) <= 0:
        return text
    if more:
        return f"{text} and {counted(others, f'more {more}')}"
    return f"{text} and {others:,} more"


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 step" or "2 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def window(text: str, width: int, start: int = 0) -> str:
    """At most `width` characters of a text, with dots where some are left out."""
    part = text[start : start + width]
    if start:
        part = f"...{part}"
    if len(text) > start + width:
        part += "..."
    return part


def shared_length(one: _Text, other: _Text) -> int:
    """How many characters, words or lines two texts have in common at their start."""
    # Comparing slices is much faster than a loop over items.
    sizes = range(1, min(len(one), len(other)) + 1)
    return bisect_left(sizes, True, key=lambda size: one[:size] != other[:size])


def start_of_window(old: str, new: str, width: int) -> int:
    """Where to start a `window` on two texts, so that it shows their first difference."""
    if max(len(old), len(new)) <= width:
        return 0
    return max(shared_length(old, new) - 40, 0)


def sorted_json(value: object) -> str:
    """A value as one line of JSON with sorted keys, so that equal values read the same."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
