"""`agentic-test exec` and `agentic-test serve`: for agents and checks in any language."""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from agentic_test.api.cassette import opened
from agentic_test.api.children import note_assignments
from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.lookup import Source
from agentic_test.cassette.options import resolve_options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cli.flags import FILE, mode_option
from agentic_test.cli.output import FAILED, echo, echo_error
from agentic_test.cli.stopping import start_saving
from agentic_test.errors import CassetteError, InputError
from agentic_test.project.settings import find_project
from agentic_test.proxy.server import proxied_environment
from agentic_test.redaction.messages import redact_message

_GRACE_SECONDS = 10
_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)
]


def _run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, int]:
    """The command's exit status, and the number of the signal that told us to stop, or 0.

    Such a signal is passed on to the command, which is killed if it has not ended soon after. So
    it is never left running without us.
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
        start_saving()
        return child.wait(), received[0] if received else 0


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--cassette", "path", type=FILE, required=True, help="The cassette.")
@mode_option
@click.option("--allow-unused", is_flag=True, help="Pass although a recording went unused.")
@click.argument("command", nargs=-1, required=True)
def exec_command(
    path: Path, mode: str | None, allow_unused: bool, command: tuple[str, ...]
) -> None:
    """Run COMMAND with its model calls on a cassette, through a loopback proxy."""
    project, code, stopped_by = find_project(), FAILED, 0
    with whole_run(mode, project), warnings.catch_warnings(record=True) as warned:
        note_assignments(command)
        words = ["agentic-test", "exec", "--mode", "update", "--cassette", str(path), "--"]
        remedy = shlex.join([*words, *map(redact_message, command)])
        options = resolve_options({}, project)._replace(remedy=remedy)
        recorder = opened(
            Recorder(
                Source(path),
                options._replace(tools=(), run_tools=(), mcp=False, subprocesses=False),
            )
        )
        try:
            with proxied_environment(project, replaying=recorder.replay_only) as environment:
                code, stopped_by = _run_to_end(command, environment)
        finally:
            recorder.finish(succeeded=not (code or stopped_by), raise_error=False)
    for warning in warned:
        echo_error(str(warning.message))
    if stopped_by:
        raise SystemExit(128 + stopped_by)
    try:
        if recorder.error:
            raise recorder.error
        if not (code or allow_unused):
            recorder.verify_used()
    except CassetteError as error:
        echo_error(str(error))
        code = code or FAILED
    raise SystemExit(128 - code if code < 0 else code)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8765, help="0 takes a free one.")
@click.option(
    "--token", envvar="AGENTIC_TEST_TOKEN", show_envvar=True, help="By default a new one."
)
@mode_option
def serve(port: int, token: str | None, mode: str | None) -> None:
    """Serve the saved runs and a JSON API for checks, on loopback."""
    try:  # Not at the top: the server is an extra, and `exec` needs none of it.
        import uvicorn

        from agentic_test.evals.execution.libraries import guarding_imports
        from agentic_test.server.app import create_app
    except ModuleNotFoundError as error:
        raise InputError(f'`serve` needs {error.name}. Install the extra "serve".') from None
    project, secret = find_project(), token or secrets.token_urlsafe(24)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(
            f"Port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None
    # asyncio sets this only on sockets that it opens. Without it, a reply can wait for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, whole_run(mode, project), guarding_imports():
        port = listener.getsockname()[1]
        app = create_app(project, secret, port)
        echo(f"Serving on http://127.0.0.1:{port}/?token={'<your token>' if token else secret}")
        # No access log: the link above has the token in it.
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
