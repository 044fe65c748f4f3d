"""Read a literal of JSON, Python or JavaScript that stands inside a text."""

import re
from typing import Any, Self

_TOKEN = re.compile(
    r"""\s*+(?:b?(?P<quote>["'])(?P<text>(?:(?!(?P=quote))[^\\\n]|\\.)*+)(?P=quote)"""
    r"|(?P<open>[\w.]*+\(|[\[{])|(?P<close>[)\]}])|(?P<name>[:=])|,|(?P<word>[\w.+-]++|<[^<>\n]*>))"
)
_MAX_DEPTH = 8


class Quoted(str):
    """What stands between two quotes, with its escapes. `start` is its place in the whole text."""

    start: int

    @classmethod
    def at(cls, text: str, start: int) -> Self:
        """The text, which begins at `start`."""
        quoted = cls(text)
        quoted.start = start
        return quoted


def read_literal(text: str, start: int) -> Any:
    """The value that begins at `start`, as far as it can be read.

    Its strings are `Quoted`, and numbers and variables are None. A call counts as its arguments.
    """
    # For each open bracket: the name that it stands under, and its items with their names.
    stack: list[tuple[str | None, list[tuple[str | None, Any]]]] = []
    name, last = None, ""
    while len(stack) < _MAX_DEPTH and (token := _TOKEN.match(text, start)):
        start, value = token.end(), None
        if token["open"]:
            stack.append((name, []))
            name = None
            continue
        if token["name"] and stack and stack[-1][1]:
            stack[-1][1].pop()
            name = last
            continue
        if token["close"] and stack:
            name, items = stack.pop()
            value = _collection(items)
        elif token["quote"]:
            value = last = Quoted.at(token["text"], token.start("text"))
        elif token["word"]:
            last = token["word"]
        elif stack:
            continue
        if not stack:
            return value
        stack[-1][1].append((name, value))
        name = None
    while len(stack) > 1:  # The text was cut, or goes on with an expression.
        name, items = stack.pop()
        stack[-1][1].append((name, _collection(items)))
    return _collection(stack[0][1]) if stack else None


def _collection(items: list[tuple[str | None, Any]]) -> Any:
    if named := {name: value for name, value in items if name is not None}:
        return named
    return [value for _, value in items]
