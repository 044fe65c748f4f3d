"""Which cassettes the last pytest run opened. `cassette prune` goes by this."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from agentic_test.files import save_text, state_folder

_NAME = "last-pytest-run"


@dataclass(frozen=True)
class LastPytestRun:
    """`doubt` says why the run proves nothing of the cassettes that it did not open."""

    opened: list[str]
    given: list[str]
    started: float
    doubt: str | None
    version: int = 1

    def save(self, root: Path) -> None:
        if self.opened or (root / ".agentic-test" / _NAME).exists():
            save_text(state_folder(root) / _NAME, json.dumps(asdict(self)))

    @classmethod
    def load(cls, root: Path) -> "LastPytestRun | None":
        try:
            return cls(**json.loads((root / ".agentic-test" / _NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
