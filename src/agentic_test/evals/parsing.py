"""Parse JSON or YAML into plain values, with limits, and with hints for common mistakes."""

import json
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

MAX_DEPTH = 64
MAX_VALUES = 500_000
CORE = "tag:yaml.org,2002:"
# 007 and 1_000 are not numbers in JSON, and are more often ids than quantities.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,99})?(\.\d*)?([eE][-+]?\d{1,2})?")
_DEEP_FLOW = re.compile(rf"(?:[\[{{]\s*+(?:\"?\w{{0,40}}\"?:\s*+)?){{{MAX_DEPTH + 1}}}")
_JSON_HINTS = (
    (r",\s*[\]}]", "JSON allows no comma before a closing bracket"),
    (r",?\s*(//|/\*|#)", "JSON has no comments; a .yaml file may have them"),
    (r",?\s*['\u201c\u201d\u2018]", 'JSON needs straight double quotes (")'),
)


class Problem(Exception):
    """Something is wrong at a line of the text."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def line_of(node: Node) -> int:
    """The line on which a YAML node starts."""
    return int(node.start_mark.line) + 1


def _scalar(node: ScalarNode) -> Any:
    kind, text = str(node.tag).removeprefix(CORE), str(node.value)
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind in ("int", "float") and _NUMBER.fullmatch(text) and re.search(r"\d", text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    # YAML spells a character beyond U+FFFF as JSON does, in two escapes.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Builder:
    """Builds plain values from YAML nodes. No tag can make it build anything else."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def build(self, node: Node, depth: int = 0) -> Any:
        self._left -= 1
        if depth > MAX_DEPTH or self._left < 0:
            limits = f"{MAX_DEPTH} levels or, with its aliases spelled out, {MAX_VALUES:,} values"
            raise Problem(line_of(node), f"the file has over {limits}.")
        if not str(node.tag).startswith(CORE) or "python" in str(node.tag):
            raise Problem(
                line_of(node), f"the tag {node.tag} is not supported. Put the text in quotes."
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
                raise Problem(
                    line_of(key), "a key must be text. Put text that starts with { in quotes."
                )
            if key.tag == f"{CORE}merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise Problem(line_of(key), "<< takes keys and values.")
                    merged = base | merged
            elif key.value in own:
                raise Problem(line_of(key), f'the key "{key.value}" occurs twice. Keep one.')
            else:
                own[key.value] = value
        return merged | own


def compose(text: str) -> Node:
    """The root node of a text with one YAML document. Raises Problem."""
    try:
        documents = [d for d in YAML(typ="safe", pure=True).compose_all(text) if d.value != ""]
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        if "mapping values are not allowed" in str(error.problem):
            hint = ' Check the indentation, and put a text that holds ": " in quotes.'
        raise Problem(mark.line + 1, f"this is not valid YAML: {error.problem}.{hint}") from None
    except (YAMLError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise Problem(line, f"this is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not documents:
        raise Problem(1, "it is empty.")
    if len(documents) > 1:
        raise Problem(line_of(documents[1]), "it holds several YAML documents. Give each a file.")
    node: Node = documents[0]
    return node


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            _Builder().build(compose(text.replace("\t", " ")))  # It names the key and its line.
            raise Problem(1, "a key occurs twice in one object. Keep one.")
        return value

    def finite(constant: str) -> None:
        raise Problem(text.count("\n", 0, text.find(constant)) + 1, f"JSON has no {constant}.")

    try:
        return json.loads(text, object_pairs_hook=unique, parse_constant=finite)
    except json.JSONDecodeError as error:
        start = len(text[: error.pos].rstrip().removesuffix(","))
        hints = (hint for pattern, hint in _JSON_HINTS if re.match(pattern, text[start:]))
        # Python versions differ on whether a trailing comma is at the comma or at the bracket.
        place = start if re.match(_JSON_HINTS[0][0], text[start:]) else error.pos
        cause = f"this is not valid JSON: {next(hints, error.msg)}."
        raise Problem(text.count("\n", 0, place) + 1, cause) from None
    except ValueError:
        raise Problem(1, "a number is too long.") from None


def is_too_deep(value: Any, depth: int = 0) -> bool:
    """Whether a JSON value has over MAX_DEPTH levels."""
    if not isinstance(value, dict | list):
        return depth > MAX_DEPTH
    inner = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(is_too_deep(item, depth + 1) for item in inner)


def parse(text: str, root: Callable[[], Node], *, is_json: bool) -> Any:
    """The text's value. `root` returns its YAML root node.

    Raises Problem, or RecursionError past MAX_DEPTH.
    """
    if conflict := re.search(r"^<{7} ", text, re.M):
        line = text.count("\n", 0, conflict.start()) + 1
        raise Problem(line, "the file has an unresolved merge conflict.")
    if text.lstrip().startswith("```"):
        raise Problem(1, "it starts with a Markdown fence. Remove the lines with ```.")
    if pasted := re.search(r"^ *\xa0|^[ -]*\"?\w+\"?:\xa0", text, re.M):
        line = text.count("\n", 0, pasted.start()) + 1
        raise Problem(line, "there is a no-break space where a plain space is needed.")
    if not text.strip():
        raise Problem(1, "it is empty.")
    if _DEEP_FLOW.search(text):  # The YAML scanner takes minutes to get to the bottom.
        raise RecursionError
    value = _parse_json(text) if is_json else _Builder().build(root())
    if is_too_deep(value):
        raise RecursionError
    return value
