"""Which cassettes the last pytest run opened. `cassette prune` uses this."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from agentic_test.files import save_text, state_folder

_NAME = "last-pytest-run"


@dataclass(frozen=True)
class LastPytestRun:
    """The cassettes that a run `opened`, and the paths that it was `given`.

    `doubt` is set if the run cannot show that other cassettes are unused, and says why.
    """

    opened: list[str]
    given: list[str]
    started: float
    doubt: str | None
    version: int = 1

    def save(self, root: Path) -> None:
        """Write it to the project's state folder."""
        if self.opened or (root / ".agentic-test" / _NAME).exists():
            save_text(state_folder(root) / _NAME, json.dumps(asdict(self)))

    @classmethod
    def load(cls, root: Path) -> "LastPytestRun | None":
        """The last run, or None if there is no readable record of one."""
        try:
            return cls(**json.loads((root / ".agentic-test" / _NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
