"""Say where and how a cassette file is damaged."""

import json
import re
from pathlib import Path
from typing import Any

from agentic_test.errors import CassetteFormatError
from agentic_test.files import decode_text, shown

_RESTORE = "Restore it from version control, or record it again with AGENTIC_RECORD=1."
_CONFLICT = rb"^(?:<{7}|>{7}|={7})(?: |\r?$)"


def damaged(name: str | Path, line: int, cause: str, remedy: str = _RESTORE) -> CassetteFormatError:
    """The error for a damaged file."""
    return CassetteFormatError(f"{shown(Path(name))}, line {line}: {cause}. {remedy}")


def line_of(data: bytes, pattern: bytes) -> int:
    """The number of the first line that matches a pattern, or 1."""
    found = re.search(pattern, data, re.M)
    return data.count(b"\n", 0, found.start()) + 1 if found else 1


def line_of_exchange(data: bytes, number: int) -> int:
    """The line on which an item of `exchanges` begins, or a line near it."""
    text = decode_text(data, "surrogatepass")
    opening = re.search(r'"exchanges"\s*:\s*\[\s*', text)
    position = opening.end() if opening else 0
    gap = re.compile(r"\s*,?\s*")
    for _ in range(number if opening else 0):
        try:
            end = json.JSONDecoder().raw_decode(text, position)[1]
        except (ValueError, RecursionError):  # The key occurs twice, or an exchange is very deep.
            break
        position = found.end() if (found := gap.match(text, end)) else end
    return text.count("\n", 0, position) + 1


def describe_error(error: Exception) -> str:
    """Reword an error from msgspec, or from one of our own checks, for a user."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    cause, _, place = str(error).partition(" - at `$")
    cause = re.sub(r"Object contains unknown field `(.*)`", r'it has the unknown key "\1"', cause)
    cause = re.sub(r"Object missing required field `(.*)`", r'it lacks "\1"', cause)
    return cause[:1].lower() + cause[1:] + (f" at {place.strip('.`')}" if place else "")


def parse_json_file(data: bytes, name: str | Path) -> Any:
    """The JSON value in a file, which may have a BOM or be UTF-16. Raises CassetteFormatError."""
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise damaged(name, 1, "the file is empty") from None
        if re.search(_CONFLICT, data, re.M):
            line = line_of(data, _CONFLICT)
            remedy = "Keep one side whole, and add the rest with AGENTIC_MODE=update."
            raise damaged(name, line, "the file has an unresolved merge conflict", remedy) from None
        if data.startswith(b"version https://git-lfs"):
            raise damaged(name, 1, "this is a Git LFS pointer", "Run git lfs pull.") from None
        text = error.doc.strip()
        last_line = error.doc.rstrip().count("\n") + 1
        ran_out = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        if text[0] == "{" and (ran_out or (error.lineno >= last_line and text[-1] != "}")):
            raise damaged(name, last_line, "the file is truncated: it ends too early") from None
        raise damaged(name, error.lineno, f"this is not valid JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        cut = error.end >= len(error.object)
        cause = "the file is truncated inside a character" if cut else "this is not UTF-8 text"
        raise damaged(name, data.count(b"\n", 0, error.start) + 1, cause) from None
    except (ValueError, RecursionError):
        raise damaged(name, 1, "a value is nested too deeply or a number is too long") from None
