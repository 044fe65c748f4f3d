"""What the pytest plugin and the command need to know, without importing any cassette code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentic_test.cassette.cassette import Cassette


@dataclass(frozen=True, slots=True)
class Tally:
    """What one cassette did between opening and closing."""

    path: str
    replayed: int
    recorded: int
    live: int
    tokens_saved: int
    tokens_spent: int


# Each is told of a cassette as it closes, and asks for the tally when it needs it.
listeners: list[Callable[[Callable[[], Tally]], None]] = []
# Cassettes of `cassette_model` and `cassette_function`, which no block closes.
unclosed: list["Cassette"] = []
