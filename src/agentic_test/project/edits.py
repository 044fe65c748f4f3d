"""Identify the edits at one place of a request, and write them for a terminal."""

import hashlib
import json
from collections.abc import Sequence

from agentic_test.project.word_diff import Part

_LONGEST_EDIT = 2000
_MARKS = {"removed": "[-{}-]", "added": "{{+{}+}}"}


def digest_of(parts: Sequence[Part]) -> str:
    """A hash of what was removed and added. One edit has the same, whatever stands around it."""
    edits = [part for part in parts if part[0] in _MARKS]
    return hashlib.sha256(json.dumps(edits).encode()).hexdigest()[:12]


def lines_of(path: str, parts: Sequence[Part]) -> list[str]:
    """The path, and then the text with its edits marked as `git diff --word-diff` marks them."""
    pieces = []
    for number, (kind, text) in enumerate(parts):
        if kind == "gap":
            text = "...\n..." if 0 < number < len(parts) - 1 else "..."
        elif (extra := len(text) - _LONGEST_EDIT) > 100:
            half = _LONGEST_EDIT // 2
            text = f"{text[:half]}... ({extra:,} more characters) ...{text[-half:]}"
        pieces.append(_MARKS.get(kind, "{}").format(text))
    return [f"  at {path}:", *(f"  | {line}" for line in "".join(pieces).split("\n"))]
