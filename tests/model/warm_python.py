"""Runs Python commands without paying for the imports each time."""

import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from model.fork_client import Process
from support.environment import OFFLINE, base_urls

HERE = Path(__file__).parent
TIME_LIMIT = 90
ALWAYS_IMPORTED = [
    *("pytest", "_pytest.*", "xdist.*", "pdb", "readline", "unittest.mock"),
    *("httpx", "httpcore", "httpcore2", "truststore", "anyio._backends._asyncio", "jiter"),
    *("openai.resources.chat.*", "openai.resources.embeddings", "mcp.client.stdio"),
    *("genai_prices.data", "genai_prices.data_units", "agentic_test.*"),
]


def plain_environment():
    """No key, mode or proxy from outside. Nothing listens on port 9."""
    kept = ("PATH", "LANG", "TMPDIR", "SSL_CERT_FILE")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    return environment | OFFLINE | base_urls("http://127.0.0.1:9")


class WarmPython:
    """One fork server, which has imported `modules`."""

    def __init__(self, modules):
        # pytest's own temporary folders can be too long for the address of a socket.
        self._folder = tempfile.TemporaryDirectory()
        self._launcher = Path(self._folder.name, "python")
        client = shlex.join([sys.executable, "-IS", str(HERE / "fork_client.py")])
        self._launcher.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        self._launcher.chmod(0o700)
        server = [sys.executable, "-PBu", HERE / "fork_server.py", f"{self._launcher}.socket"]
        self._server = subprocess.Popen(
            [*server, *ALWAYS_IMPORTED, *modules],
            cwd=self._folder.name,
            env=plain_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the test, which then closes the server.
        )
        assert self._server.stdout.readline() == b"ready\n", "The fork server did not start."

    def run(self, arguments, folder, variables, on_start):
        """Return the exit code and the output, once the process and its workers have ended.

        `on_start` is given the id of their process group.
        """
        environment = plain_environment() | variables | {"WARM_PYTHON": str(self._launcher)}
        reading, writing = os.pipe()
        with open(os.devnull) as nothing, open(writing, "wb"):
            process = Process(arguments, folder, environment, [nothing.fileno(), writing, writing])
        on_start(process.id)
        try:
            output = _read_to_the_end(reading)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.id, signal.SIGKILL)
            raise
        return process.wait(), output

    def close(self):
        self._server.communicate()
        self._folder.cleanup()


def _read_to_the_end(descriptor):
    output, deadline = b"", time.monotonic() + TIME_LIMIT
    with open(descriptor, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (chunk := pipe.read(65536)):
                return output.decode(errors="replace")
            output += chunk
    raise TimeoutError(f"The run hangs after this output:\n{output.decode(errors='replace')}")
