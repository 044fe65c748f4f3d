"""Run the command of `agentic-test exec`, and never leave it running without us."""

import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

_GRACE_SECONDS = 10
_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)
]


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, int]:
    """The command's exit status, and the number of the signal that told us to stop, or 0.

    Such a signal is passed on to the command, which is killed if it has not ended soon after.
    """
    received: list[int] = []
    with subprocess.Popen(command, env=environment) as child, ExitStack() as stack:

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            # A terminal sends Ctrl-C to the command too, so that gets a moment to take effect.
            delay = 0.25 if number == signal.SIGINT else 0
            timers = [threading.Timer(_GRACE_SECONDS, child.kill)]
            if sys.platform != "win32" or number != signal.SIGINT:  # There only a console sends it.
                timers.append(threading.Timer(delay, child.send_signal, [number]))
            for timer in timers:
                timer.daemon = True
                timer.start()
                stack.callback(timer.cancel)

        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
        return child.wait(), received[0] if received else 0
