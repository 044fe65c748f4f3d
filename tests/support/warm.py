"""Starts Python without paying for the imports each time, by forking a process that has them.

A forked child has `IMPORTED` already, and shares its hash seed with every second child. A test of
imports, start-up or installation needs a new process: see the fixture `new_processes`.
"""

import atexit
import functools
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from support.environment import OFFLINE, base_urls

HERE = Path(__file__).parent
ENABLED = hasattr(os, "fork")
IMPORTED = (
    *("pytest", "_pytest.*", "xdist.*", "execnet", "pdb", "readline", "unittest.mock"),
    *("httpx", "httpcore", "httpcore2", "truststore", "anyio._backends._asyncio", "jiter"),
    *("openai.resources.chat.*", "openai.resources.embeddings", "mcp.client.stdio"),
    *("genai_prices.data", "genai_prices.data_units", "agentic_test.*"),
)


def plain_environment():
    """No key, mode or proxy from outside. Nothing listens on port 9."""
    kept = ("PATH", "LANG", "TMPDIR", "SSL_CERT_FILE")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    return environment | OFFLINE | base_urls("http://127.0.0.1:9") | _AT_START


def _read_at_start(environment):
    return {
        name: value
        for name, value in environment.items()
        if name in ("LANG", "TZ") or (name.startswith(("PYTHON", "LC_")) and name != "PYTHONPATH")
    }


_AT_START = _read_at_start(os.environ)
_ENVIRONMENT = plain_environment()
_turns = itertools.cycle(range(2))


@functools.cache
def _launcher(modules, turn):
    """A program that stands in for `python`. Its server, which imports `modules`, ends with us."""
    # pytest's own temporary folders can be too long for the address of a socket.
    folder = tempfile.TemporaryDirectory()
    program = Path(folder.name, "python")
    client = [sys.executable, "-IS", str(HERE / "fork_client.py"), f"{program}.socket"]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
    program.chmod(0o700)
    server = subprocess.Popen(
        [sys.executable, "-PBu", HERE / "fork_server.py", program, *IMPORTED, *modules],
        cwd=folder.name,
        env=_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,  # Ctrl-C is for the tests and the children.
    )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    said = b""
    while not said.endswith(b"ready\n"):
        said += (line := server.stdout.readline())
        assert line, f"The fork server did not start:\n{said.decode()}"
    return str(program)


def command(*arguments, environment=os.environ, modules=()):
    """What to give `subprocess` for `python ARGUMENT...`. It is forked if that can be done.

    Two servers take turns, so that a recording and its replay have different hash seeds.
    """
    arguments = [str(argument) for argument in arguments]
    plain = arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")
    if plain or not ENABLED or _read_at_start(environment) != _AT_START:
        return [sys.executable, *arguments]
    return [_launcher(tuple(modules), 0 if modules else next(_turns)), *arguments]
