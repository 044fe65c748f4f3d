"""`AgentClock`: the time that an agent has used, without that of checks, judges and retries."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class AgentClock:
    """Runs during the agent's turns, unless one of its calls waits to be sent again."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.is_agents_turn = False
        self._pauses = 0
        self._spent = 0.0
        self._since: float | None = None
        self._lock = threading.Lock()

    @property
    def elapsed(self) -> float:
        """The seconds so far."""
        spent, since = self._spent, self._since
        return spent if since is None else spent + time.perf_counter() - since

    def time_left(self) -> float:
        """The seconds until the timeout."""
        return (self.timeout or 0) - self.elapsed

    def start(self) -> None:
        """The agent's turn begins."""
        self._change(is_agents_turn=True)

    def stop(self) -> None:
        """The agent's turn is over."""
        if self.is_agents_turn:
            self._change(is_agents_turn=False)

    def add(self, seconds: float) -> None:
        """Count time that has not really passed."""
        self._spent += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block whose time does not count."""
        self._change(pauses=1)
        try:
            yield
        finally:
            self._change(pauses=-1)

    def _change(self, *, is_agents_turn: bool | None = None, pauses: int = 0) -> None:
        with self._lock:
            # In this order, another thread never reads more time than has passed.
            elapsed, self._since = self.elapsed, None
            self._spent, self._pauses = elapsed, self._pauses + pauses
            if is_agents_turn is not None:
                self.is_agents_turn = is_agents_turn
            if self.is_agents_turn and not self._pauses:
                self._since = time.perf_counter()
