"""How a cassette stores the fingerprints of its tools.

They are facts of one kind. A `ToolRun` names its entry by `code`, so a result stays with the code
that gave it when tests share a file, or when only some of them are recorded again.
"""

from collections.abc import Iterable
from typing import Any, Literal

from agentic_test.cassette.interactions import Contents, ToolRun
from agentic_test.project.sources import Fingerprint

KIND = "tool_code"


def read_lines(entry: object, field: Literal["functions", "renewed"]) -> list[Fingerprint]:
    """An entry's functions, or those of them that were renewed. A damaged entry has none."""
    if isinstance(entry, dict) and isinstance(entry.get(field), list):
        return [Fingerprint.parse(str(line)) for line in entry[field]]
    return []


def to_lines(fingerprints: Iterable[Fingerprint]) -> list[str]:
    """The stored form. A name is no key, or the hash of `get_token` would look like a secret."""
    return [str(one) for one in sorted(fingerprints, key=lambda one: (one.place, one.hash))]


def entries_in_use(contents: Contents) -> dict[str, Any]:
    """The entries that a cassette's recordings name."""
    names = {one.code for one in contents.interactions if isinstance(one, ToolRun)}
    return {name: entry for name, entry in contents.facts.get(KIND, {}).items() if name in names}


def renewals(contents: Contents) -> list[str]:
    """A line for each function whose fingerprint comes from a renewal, and not from a run."""
    entries = entries_in_use(contents).values()
    return sorted({f"{f.place} ({f.hash})" for e in entries for f in read_lines(e, "renewed")})
