"""Read a literal of JSON, Python or JavaScript that stands inside a text."""

import re
from typing import Any, NamedTuple, Self

_TOKEN = re.compile(
    r"""\s*+(?:b?(?P<quote>["'])(?P<text>(?:(?!(?P=quote))[^\\\n]|\\.)*+)(?P=quote)"""
    r"|(?P<open>[\w.]*+\(|[\[{])|(?P<close>[)\]}])|(?P<name>[:=])|,|(?P<word>[\w.+-]++|<[^<>\n]*>))"
)
_MAKES_A_VALUE = re.compile(r"(?:(?:^|\.)(?:[A-Z]\w*|dict|basic)|_auth)\($")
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


class _Bracket(NamedTuple):
    """An open bracket: the name that it stands under, its opening, and its items with names."""

    name: str | None
    opening: str
    items: list[tuple[str | None, Any]]

    def value(self) -> Any:
        if self.opening[0].isalpha() and not _MAKES_A_VALUE.search(self.opening):
            return None
        if named := {name: value for name, value in self.items if name is not None}:
            return named
        return [value for _, value in self.items]


def read_literal(text: str, start: int) -> Any:
    """The value that begins at `start`, as far as it can be read.

    Its strings are `Quoted`. Numbers, variables and the calls of functions are None. The call of a
    class counts as its arguments.
    """
    stack: list[_Bracket] = []
    name, last = None, ""
    while len(stack) < _MAX_DEPTH and (token := _TOKEN.match(text, start)):
        start, value = token.end(), None
        if token["open"]:
            stack.append(_Bracket(name, token["open"], []))
            name = None
            continue
        if token["name"] and stack and stack[-1].items:
            stack[-1].items.pop()
            name = last
            continue
        if token["close"] and stack:
            name, value = stack[-1].name, stack.pop().value()
        elif token["quote"]:
            value = last = Quoted.at(token["text"], token.start("text"))
        elif token["word"]:
            last = token["word"]
        elif stack:
            continue
        if not stack:
            return value
        stack[-1].items.append((name, value))
        name = None
    value = None
    while stack:  # The text was cut, or goes on with an expression.
        name, value = stack[-1].name, stack.pop().value()
        if stack:
            stack[-1].items.append((name, value))
    return value
