"""`Source`: a JSON or YAML file whose errors can be reported with their lines."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from agentic_test.errors import InputError
from agentic_test.evals.datasets.templates import Place
from agentic_test.evals.parsing import CORE, MAX_DEPTH, Problem, compose, line_of, parse
from agentic_test.files import decode_text, shown
from agentic_test.text import printable
from agentic_test.validation_messages import cause_of

MAX_SIZE = 2**22

M = TypeVar("M", bound=BaseModel)

_COERCIBLE = ("string_type", "int_type", "float_type")


def _problem(path: Path, line: int, cause: str) -> str:
    """One line, whatever text of the user's it quotes."""
    return printable(f"{shown(path)}:{line}: {cause}").replace("\n", "\\n")


@dataclass
class Source:
    """A file's path, its text, and the value parsed from it."""

    path: Path
    text: str
    value: Any = None

    @classmethod
    def read(cls, path: Path) -> "Source":
        """Read and parse a file. Raises InputError."""
        try:
            if path.stat().st_size > MAX_SIZE:
                raise Problem(1, f"the file is over the limit of {MAX_SIZE // 2**20} MB. Split it.")
            data = path.read_bytes()
            source = cls(path, decode_text(data))
            source.value = parse(source.text, lambda: source._root, is_json=source._is_json)
            return source
        except OSError as error:
            line, cause = 1, f"cannot read it: {error.strerror}."
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            cause = "this is not UTF-8. Save it as UTF-8."
        except RecursionError:
            line, cause = 1, f"the file has over {MAX_DEPTH} levels."
        except Problem as problem:
            line, cause = problem.line, problem.cause
        raise InputError(_problem(path, line, cause))

    @property
    def _is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    @cached_property
    def _root(self) -> Node:
        return compose(self.text.replace("\t", " ") if self._is_json else self.text)

    def _find(self, place: Iterable[str | int]) -> tuple[int, Node | None, list[str | int]]:
        """The line, node and written path of a place. Steps that only pydantic has are skipped."""
        try:
            node = self._root
        except Problem:  # A few JSON texts are not valid YAML.
            return 1, None, []
        line, steps = line_of(node), list[str | int]()
        for step in place:
            if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = line_of(node)
                steps.append(step)
            elif isinstance(node, MappingNode) and (pair := _entry(node, step)):
                line, node = line_of(pair[0]), pair[1]
                steps.append(step)
        return line, node, steps

    def problem(self, place: Iterable[str | int], cause: str) -> str:
        """A message that starts with the file and the line of a place in the value."""
        return _problem(self.path, self._find(place)[0], cause)

    def coerce(self, place: Iterable[str | int], needed: str) -> bool:
        """Read a value as the type that its place needs, where only one reading is possible.

        1.10 or `true` is then the text that the user typed, and 2.0 or "2" the number 2.
        """
        _, node, steps = self._find(place)
        if not (needed in _COERCIBLE and isinstance(node, ScalarNode) and node.value and steps):
            return False
        holder = self.value
        for step in steps[:-1]:
            holder = holder[step]
        before, after = holder[steps[-1]], node.value
        if needed != "string_type":
            number = re.fullmatch(r"(\d{1,15})(\.0*|(\.\d+))?", after)
            if not number:
                return False
            after = float(after) if number[3] else int(number[1])
        if type(before) is type(after) or (before is None and self._is_json):
            return False
        holder[steps[-1]] = after
        return True

    def validated(
        self,
        model: type[M],
        part: Callable[[], Any] | None = None,
        origin: Callable[[Place], Place] = tuple,
    ) -> M:
        """The value as this model. Raises InputError with one line for each problem.

        `part` makes the value to check from the file's, and `origin` says where in the file a
        place in it is written. Validators get the file's folder as their context.
        """
        while True:
            try:
                value = part() if part else self.value
                return model.model_validate(value, context=self.path.parent)
            except ValidationError as error:
                errors = [(origin(e["loc"]), e) for e in error.errors()]
            if not sum(self.coerce(place, e["type"]) for place, e in errors):
                schema = model.model_json_schema()
                causes = ((at, cause_of(e, schema, self._find(at)[2])) for at, e in errors)
                raise InputError("\n".join({self.problem(*cause): None for cause in causes}))


def _entry(node: MappingNode, name: str | int) -> tuple[Node, Node] | None:
    for key, value in node.value:
        if key.value == name:
            return key, value
    bases: list[MappingNode] = []
    for key, value in node.value:
        if key.tag == f"{CORE}merge":
            bases += value.value if isinstance(value, SequenceNode) else [value]
    return next(filter(None, (_entry(base, name) for base in bases)), None)
