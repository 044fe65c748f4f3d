"""Find the checks of a test as it is written, before a row's cells are in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from agentic_test.evals.checks.nodes import allows_none
from agentic_test.evals.datasets.templates import Place

# The entries of `expect` that hold further entries.
NESTING = ("not", "any_of")
_BANS = ("not_contains", "no_tools", "did_not_call_tool", "only_tools")


class WrittenCheck(NamedTuple):
    """An entry of an `expect`, an item of such an entry's list, or a scenario's assertion."""

    place: Place
    # The entry's key, or the assertion's type.
    key: str
    value: Any
    is_negated: bool = False

    @property
    def is_ban(self) -> bool:
        """Whether it passes when something is absent."""
        return self._forbids != self.is_negated

    @property
    def takes_a_mapping(self) -> bool:
        """Whether the keys in its value are the user's data, and not its options."""
        return self.key in ("answer_has", "answer_is")

    def has_pattern_at(self, place: Place) -> bool:
        """Whether the text at a place in it is a regular expression."""
        if self.key == "nodeAssertion" and place[-1] == "value":
            return bool(self.value.get("operator") == "matches")
        return self.key == "answer_matches"

    @property
    def _forbids(self) -> bool:
        if self.key in _BANS or not isinstance(self.value, dict) or self.takes_a_mapping:
            return self.key in _BANS
        if "count" in self.value:
            return allows_none(self.value.get("operator", "eq"), self.value["count"])
        return self.value.get("times") == 0 or self.value.get("operator") == "neq"


class WrittenExpect(NamedTuple):
    """An `expect`, or the entries under a `not` or an `any_of`. It may be of any type so far."""

    place: Place
    value: Any
    is_negated: bool = False


def _each(place: Place, written: Any) -> Iterator[tuple[Place, Any]]:
    """The items of a list, in which a single item may be written without the brackets."""
    if isinstance(written, list):
        yield from (((*place, number), item) for number, item in enumerate(written))
    else:
        yield place, written


def steps_in(test: dict[str, Any]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """A scenario's steps, or those of a short test's messages that are mappings."""
    steps = [*_each(("evalSpec", "steps"), test.get("evalSpec", {}).get("steps"))]
    for key in ("message", "messages"):
        steps += _each((key,), test.get(key))
    return ((place, step) for place, step in steps if isinstance(step, dict))


def _with_nested(expect: WrittenExpect) -> Iterator[WrittenExpect]:
    yield expect
    for key in NESTING:
        if isinstance(expect.value, dict) and key in expect.value:
            is_negated = expect.is_negated != (key == "not")
            at, nested = (*expect.place, key), expect.value[key]
            if isinstance(nested, dict) and "checks" in nested:
                at, nested = (*at, "checks"), nested["checks"]
            for place, inner in _each(at, nested):
                yield from _with_nested(WrittenExpect(place, inner, is_negated))


def expects_in(test: dict[str, Any]) -> Iterator[WrittenExpect]:
    """Every `expect` of a test, at any depth."""
    for place, holder in [((), test), (("defaults",), test.get("defaults", {})), *steps_in(test)]:
        if "expect" in holder:
            yield from _with_nested(WrittenExpect((*place, "expect"), holder["expect"]))


def checks_written(test: dict[str, Any]) -> Iterator[WrittenCheck]:
    """Every check of a test, at any depth."""
    for place, entries, is_negated in expects_in(test):
        for key, written in entries.items() if isinstance(entries, dict) else ():
            if key not in NESTING:
                for at, one in _each((*place, key), written):
                    yield WrittenCheck(at, key, one, is_negated)
    for place, step in steps_in(test):
        if step.get("type", "user") not in ("user", "simulatedUser"):
            yield WrittenCheck(place, str(step["type"]), step)
