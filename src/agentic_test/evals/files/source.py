"""A JSON or YAML file as plain values that remember their lines."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from agentic_test.errors import InputError
from agentic_test.files import shown
from agentic_test.problems import cause_of

MAX_SIZE = 2**22
MAX_DEPTH = 64
MAX_VALUES = 500_000

M = TypeVar("M", bound=BaseModel)
Place = Iterable[str | int]

_CORE = "tag:yaml.org,2002:"
# 007 and 1_000 are no numbers in JSON, and are more often an id than a quantity.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,99})?(\.\d*)?([eE][-+]?\d{1,2})?")
_DEEP_FLOW = re.compile(rf"(?:[\[{{]\s*+(?:\"?\w{{0,40}}\"?:\s*+)?){{{MAX_DEPTH + 1}}}")
_MENDABLE = ("string_type", "int_type", "float_type")
_JSON_HINTS = (
    (r",\s*[\]}]", "JSON allows no comma before a closing bracket"),
    (r",?\s*(//|/\*|#)", "JSON has no comments; a .yaml file may have them"),
    (r",?\s*['\u201c\u201d\u2018]", 'JSON needs straight double quotes (")'),
)


class _Problem(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _scalar(node: ScalarNode) -> Any:
    kind, text = str(node.tag).removeprefix(_CORE), str(node.value)
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind in ("int", "float") and _NUMBER.fullmatch(text) and re.search(r"\d", text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    # YAML spells a character beyond U+FFFF as JSON does, in two escapes.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Builder:
    """Plain values from YAML nodes. No tag can make it build anything else."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def build(self, node: Node, depth: int = 0) -> Any:
        self._left -= 1
        if depth > MAX_DEPTH or self._left < 0:
            limits = f"{MAX_DEPTH} levels or, with its aliases spelled out, {MAX_VALUES:,} values"
            raise _Problem(_line(node), f"the file has over {limits}.")
        if not str(node.tag).startswith(_CORE) or "python" in str(node.tag):
            raise _Problem(
                _line(node), f"the tag {node.tag} is not supported. Put the text in quotes."
            )
        if isinstance(node, ScalarNode):
            return _scalar(node)
        if isinstance(node, SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, inner in node.value:
            value = self.build(inner, depth + 1)
            if not isinstance(key, ScalarNode):
                raise _Problem(
                    _line(key), "a key must be text. Put text that starts with { in quotes."
                )
            if key.tag == f"{_CORE}merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise _Problem(_line(key), "<< takes keys and values.")
                    merged = base | merged
            elif key.value in own:
                raise _Problem(_line(key), f'the key "{key.value}" stands twice. Keep one.')
            else:
                own[key.value] = value
        return merged | own


def _compose(text: str) -> Node:
    try:
        documents = [d for d in YAML(typ="safe", pure=True).compose_all(text) if d.value != ""]
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        if "mapping values are not allowed" in str(error.problem):
            hint = ' Check the indentation, and put a text that holds ": " in quotes.'
        raise _Problem(mark.line + 1, f"this is not valid YAML: {error.problem}.{hint}") from None
    except (YAMLError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise _Problem(line, f"this is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) != 1:
        cause = (
            "it holds several YAML documents. Give each a file." if documents else "it is empty."
        )
        raise _Problem(_line(documents[1]) if documents else 1, cause)
    node: Node = documents[0]
    return node


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            _Builder().build(_compose(text.replace("\t", " ")))  # It names the key and its line.
            raise _Problem(1, "a key stands twice in one object. Keep one.")
        return value

    def finite(constant: str) -> None:
        raise _Problem(text.count("\n", 0, text.find(constant)) + 1, f"JSON has no {constant}.")

    try:
        return json.loads(text, object_pairs_hook=unique, parse_constant=finite)
    except json.JSONDecodeError as error:
        start = len(text[: error.pos].rstrip().removesuffix(","))
        hints = (hint for pattern, hint in _JSON_HINTS if re.match(pattern, text[start:]))
        # Python versions differ on whether a trailing comma is at the comma or at the bracket.
        place = start if re.match(_JSON_HINTS[0][0], text[start:]) else error.pos
        cause = f"this is not valid JSON: {next(hints, error.msg)}."
        raise _Problem(text.count("\n", 0, place) + 1, cause) from None
    except ValueError:
        raise _Problem(1, "a number is too long.") from None


def _too_deep(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_DEPTH or any(_too_deep(item, depth + 1) for item in inner)


@dataclass
class Source:
    path: Path
    text: str
    value: Any = None

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            if path.stat().st_size > MAX_SIZE:
                raise _Problem(
                    1, f"the file is over the limit of {MAX_SIZE // 2**20} MB. Split it."
                )
            data = path.read_bytes()
            source = cls(path, data.decode(json.detect_encoding(data)))
            source._parse()
            return source
        except OSError as error:
            line, cause = 1, f"cannot read it: {error.strerror}."
        except UnicodeDecodeError as error:
            line, cause = (
                data.count(b"\n", 0, error.start) + 1,
                "this is not UTF-8. Save it as UTF-8.",
            )
        except RecursionError:
            line, cause = 1, f"the file has over {MAX_DEPTH} levels."
        except _Problem as problem:
            line, cause = problem.line, problem.cause
        raise InputError(f"{shown(path)}:{line}: {cause}")

    @property
    def _is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    def _parse(self) -> None:
        if conflict := re.search(r"^<{7} ", self.text, re.M):
            line = self.text.count("\n", 0, conflict.start()) + 1
            raise _Problem(line, "the file has an unresolved merge conflict.")
        if self.text.lstrip().startswith("```"):
            raise _Problem(1, "it starts with a Markdown fence. Remove the lines with ```.")
        if pasted := re.search(r"^ *\xa0|^[ -]*\"?\w+\"?:\xa0", self.text, re.M):
            line = self.text.count("\n", 0, pasted.start()) + 1
            raise _Problem(line, "a no-break space stands where a plain space is needed.")
        if not self.text.strip():
            raise _Problem(1, "it is empty.")
        if _DEEP_FLOW.search(self.text):  # The YAML scanner takes minutes to get to the bottom.
            raise RecursionError
        self.value = _parse_json(self.text) if self._is_json else _Builder().build(self._root)
        if _too_deep(self.value):
            raise RecursionError

    @cached_property
    def _root(self) -> Node:
        return _compose(self.text.replace("\t", " ") if self._is_json else self.text)

    def _find(self, place: Place) -> tuple[int, Node | None, list[str | int]]:
        """The line, node and real path of a place. Steps that only pydantic has are passed over."""
        try:
            node = self._root
        except _Problem:  # A few JSON texts are no YAML.
            return 1, None, []
        line, steps = _line(node), list[str | int]()
        for step in place:
            if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = _line(node)
                steps.append(step)
            elif isinstance(node, MappingNode) and (pair := _entry(node, step)):
                line, node = _line(pair[0]), pair[1]
                steps.append(step)
        return line, node, steps

    def problem(self, place: Place, cause: str) -> str:
        return f"{shown(self.path)}:{self._find(place)[0]}: {cause}"

    def _mend(self, place: Place, needed: str) -> bool:
        """Read a value as the type that its place needs, where only one reading is possible.

        1.10 or `true` is then the text that the user typed, and 2.0 or "2" the number 2.
        """
        _, node, steps = self._find(place)
        if not (isinstance(node, ScalarNode) and node.value and steps):
            return False
        holder = self.value
        for step in steps[:-1]:
            holder = holder[step]
        before, after = holder[steps[-1]], node.value
        if needed != "string_type":
            number = re.fullmatch(r"(\d{1,15})(\.0*|(\.\d+))?", after)
            after = before if not number else float(after) if number[3] else int(number[1])
        if type(before) is type(after) or (before is None and self._is_json):
            return False
        holder[steps[-1]] = after
        return True

    def validated(self, model: type[M]) -> M:
        while True:
            try:
                return model.model_validate(self.value)
            except ValidationError as error:
                errors = error.errors()
            if not sum(self._mend(e["loc"], e["type"]) for e in errors if e["type"] in _MENDABLE):
                schema = model.model_json_schema()
                lines = {self.problem(e["loc"], cause_of(e, schema)): None for e in errors}
                raise InputError("\n".join(lines))


def _entry(node: MappingNode, name: str | int) -> tuple[Node, Node] | None:
    for key, value in node.value:
        if key.value == name:
            return key, value
    merges = [value for key, value in node.value if key.tag == f"{_CORE}merge"]
    bases = [b for m in merges for b in (m.value if isinstance(m, SequenceNode) else [m])]
    return next(filter(None, (_entry(base, name) for base in bases)), None)
