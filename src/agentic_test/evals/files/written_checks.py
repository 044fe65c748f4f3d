"""Find the checks of a test as it is written, before a row's cells are in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from agentic_test.evals.checks.nodes import allows_none
from agentic_test.evals.datasets.examples import Use
from agentic_test.evals.datasets.templates import Place

OPTIONS = ("weight", "required", "ran", "replies")
_BANS = ("not_contains", "no_tools", "did_not_call_tool", "only_tools")
_ON_TEXT = ("contains", "not_contains", "answer_contains", "answer_equals")
_ON_TOOLS = (
    *("tools", "no_tools", "called_tool", "did_not_call_tool", "tool_sequence", "only_tools"),
    *("waits_for", "nodeAssertion"),
)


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

    @property
    def looks_for(self) -> Use:
        """What it takes a whole cell for, outside a tool's arguments."""
        if self.key in _ON_TEXT:
            return "text"
        return "names" if self.key in _ON_TOOLS else "value"

    def has_option_at(self, place: Place) -> bool:
        """Whether a place in it says how it counts or where it looks, and not what for."""
        return place[:-1] == self.place and place[-1] in OPTIONS and not self.takes_a_mapping

    def has_pattern_at(self, place: Place) -> bool:
        """Whether the text at a place in it is a regular expression."""
        if self.key == "nodeAssertion" and place[-1] == "value":
            return bool(self.value.get("operator") == "matches")
        return self.key == "answer_matches"

    @property
    def _forbids(self) -> bool:
        if self.key in _BANS:
            return True
        if self.takes_a_mapping or not isinstance(self.value, dict):
            return False
        if "count" in self.value:
            return allows_none(self.value.get("operator", "eq"), self.value["count"])
        return self.value.get("times") == 0 or self.value.get("operator") == "neq"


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


def expects_in(test: dict[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Every `expect` of a test: its own, that of the defaults, and those of its steps."""
    for place, holder in [((), test), (("defaults",), test.get("defaults", {})), *steps_in(test)]:
        if "expect" in holder:
            yield (*place, "expect"), holder["expect"]


def entries_under(
    expect: Any, above: Place = (), *, is_negated: bool = False
) -> Iterator[WrittenCheck]:
    """Each entry of one `expect`, also under `not` and `any_of`."""
    for key, value in expect.items() if isinstance(expect, dict) else ():
        place = (*above, key)
        if key == "not":
            yield from entries_under(value, place, is_negated=not is_negated)
        elif key == "any_of":
            if isinstance(value, dict):
                place, value = (*place, "checks"), value.get("checks")
            for number, one in enumerate(value if isinstance(value, list) else ()):
                yield from entries_under(one, (*place, number), is_negated=is_negated)
        else:
            yield WrittenCheck(place, key, value, is_negated)


def entries_in(test: dict[str, Any]) -> Iterator[WrittenCheck]:
    """Every entry of every `expect`, also under `not` and `any_of`."""
    for place, expect in expects_in(test):
        yield from entries_under(expect, place)


def checks_in_test(test: dict[str, Any]) -> Iterator[WrittenCheck]:
    """Every check of a test."""
    for entry in entries_in(test):
        for place, one in _each(entry.place, entry.value):
            yield entry._replace(place=place, value=one)
    for place, step in steps_in(test):
        if step.get("type", "user") not in ("user", "simulatedUser"):
            yield WrittenCheck(place, str(step["type"]), step)
