"""Keep the answers that a run paid for and could not save, for the next run that records."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agentic_test.cassette.interactions import (
    Contents,
    Durations,
    HttpExchange,
    Interaction,
    is_shareable,
)
from agentic_test.cassette.storage import file_format, writing
from agentic_test.cassette.transaction import KEPT_FOR_SECONDS
from agentic_test.errors import CassetteError
from agentic_test.files import STATE_FOLDER, digest_of, save_text, state_folder


def is_reusable(interaction: Interaction) -> bool:
    """Whether it is a model's answer. A tool or an upload must really run again."""
    if not isinstance(interaction, HttpExchange) or interaction.request.is_service_call:
        return False
    if interaction.response.cut or interaction.response.status >= 400:
        return False
    return interaction.request.route.generates or is_shareable(interaction.request)


class Stage:
    """The staged answers for one file and one test. They lie in the state folder, outside git."""

    def __init__(self, root: Path, target: Path, name: str) -> None:
        self._root = root
        self.path = root / STATE_FOLDER / "staged" / f"{digest_of(target, name)}.json"

    def load(self) -> Contents:
        """What is staged. A damaged or old file counts as empty, which costs only new calls."""
        with suppress(OSError, CassetteError):
            if time.time() - self.path.stat().st_mtime < KEPT_FOR_SECONDS:
                return file_format.read(self.path.read_bytes(), self.path)
        return Contents([])

    def save(self, interactions: Sequence[Interaction], durations: Durations | None) -> None:
        """Stage the reusable ones of these redacted interactions."""
        if reusable := list(filter(is_reusable, interactions)):
            with suppress(OSError):  # The run's own error matters more.
                state_folder(self._root)
                save_text(self.path, writing.write(Contents(reusable, durations=durations)))

    def clear(self) -> None:
        """Forget what is staged."""
        with suppress(OSError):
            self.path.unlink()
