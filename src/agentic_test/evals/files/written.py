"""`WrittenTest`: a test as its file has it, with the file's `defaults` applied."""

from dataclasses import dataclass
from typing import Any

from agentic_test.errors import InputError
from agentic_test.evals.datasets.templates import Place
from agentic_test.evals.files.source import M, Source

_MESSAGES = ("message", "messages")


@dataclass(frozen=True, slots=True)
class WrittenTest:
    """The short test at a place in a file. Without a place, it is the file's scenario."""

    source: Source
    place: Place = ()

    @property
    def _own(self) -> dict[str, Any]:
        own = self.source.value
        for step in self.place:
            own = own[step]
        return dict(own)

    @property
    def defaults(self) -> dict[str, Any]:
        """The file's defaults, without those that the test replaces."""
        own = self._own
        if not self.place:
            return {}
        defaults = {}
        for key, value in self.source.value.get("defaults", {}).items():
            if key == "expect":
                defaults[key] = value
            elif isinstance(value, dict) and isinstance(own.get(key), dict) and key != "message":
                defaults[key] = {name: v for name, v in value.items() if name not in own[key]}
            elif own.keys().isdisjoint(_MESSAGES if key in _MESSAGES else [key]):
                defaults[key] = value
        return defaults

    @property
    def value(self) -> dict[str, Any]:
        """Its keys and the defaults. Their `expect` stays under `defaults`, beside its own."""
        test = self._own
        if self.place and "defaults" in test:
            cause = '"defaults" goes at the top of the file, beside "tests".'
            raise InputError(self.source.problem((*self.place, "defaults"), cause))
        for key, value in self.defaults.items():
            if key == "expect":
                test["defaults"] = {key: value}
            elif key in test:
                test[key] = value | test[key]
            else:
                test[key] = value
        return test

    def origin(self, place: Place) -> Place:
        """Where in the file a place in `value` is written."""
        defaults = self.defaults
        if defaults and place[:1] == ("defaults",):
            return place
        key = str(place[0]) if place else ""
        if key == "expect" or key not in defaults:
            return (*self.place, *place)
        if key not in self._own or (place[1:] and place[1] in defaults[key]):
            return ("defaults", *place)
        return (*self.place, *place)

    def problem(self, place: Place, cause: str) -> str:
        """A message that starts with the file and the line at which a place is written."""
        return self.source.problem(self.origin(place), cause)

    def validated(self, model: type[M]) -> M:
        """The test as this model. Raises InputError with one line for each problem."""
        return self.source.validated(model, lambda: self.value, self.origin)
