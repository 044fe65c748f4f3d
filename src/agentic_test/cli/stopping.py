"""Ctrl-C and SIGTERM. Both stop a command's work, and neither stops it from saving that work."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol

# After a signal, another has no effect for this long: while the work stops, and while it is saved.
# The limits leave a way out if an agent catches the interrupt, or a plugin's reporter hangs.
_SECONDS_TO_STOP, _SECONDS_TO_SAVE = 2, 30
_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}

P = ParamSpec("P")


@dataclass
class _Signals:
    """What has come during one command. Handlers belong to the process, so there is one of it."""

    received: list[int] = field(default_factory=list)
    first_at: float = 0
    is_saving: bool = False

    def handle(self, number: int, frame: object) -> None:
        self.received.append(number)
        if len(self.received) == 1:
            self.first_at = time.monotonic()
            may_raise = not self.is_saving
        else:
            limit = _SECONDS_TO_SAVE if self.is_saving else _SECONDS_TO_STOP
            may_raise = time.monotonic() - self.first_at > limit
        if may_raise:
            raise KeyboardInterrupt

    def restore_defaults(self) -> None:
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == self.handle:
                signal.signal(number, default)


_signals = _Signals()
if hasattr(os, "register_at_fork"):  # An agent's own pool of processes ends them with SIGTERM.
    os.register_at_fork(after_in_child=_signals.restore_defaults)


@contextmanager
def handling_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt for both signals. After either, exit with 128 plus its number."""
    _signals.received, _signals.is_saving = [], False
    if threading.current_thread() is threading.main_thread():
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == default:
                signal.signal(number, _signals.handle)
    try:
        yield
    except SystemExit:
        if not _signals.received:
            raise
    finally:
        _signals.restore_defaults()
    if _signals.received:
        raise SystemExit(128 + _signals.received[0])


def start_saving() -> None:
    """From here to the end of the command, a signal only changes the exit code."""
    _signals.is_saving = True


class _Interruptible(Protocol):
    interrupted: bool


@contextmanager
def until_stopped(report: _Interruptible) -> Iterator[None]:
    """Wrap a command's work. A signal ends the block and marks the report. Then saving starts."""
    try:
        yield
        start_saving()
    except KeyboardInterrupt:
        start_saving()
        report.interrupted = True


@contextmanager
def going_on_to_save() -> Iterator[None]:
    """Catch an interrupt that was raised again, after saving had started, to close a cassette."""
    try:
        yield
    except KeyboardInterrupt:
        if not _signals.is_saving:
            raise


def defer_signals(function: Callable[P, None]) -> Callable[P, None]:
    """The same function, but a signal takes effect only after it has returned."""

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        was_saving, _signals.is_saving = _signals.is_saving, True
        earlier = len(_signals.received)
        try:
            function(*args, **kwargs)
        finally:
            _signals.is_saving = was_saving
        if _signals.received and not (earlier or was_saving):
            raise KeyboardInterrupt

    return call
