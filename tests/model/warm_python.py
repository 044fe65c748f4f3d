"""Runs the commands of a scenario, each in a process group of its own."""

import os
import signal
import subprocess
from contextlib import suppress

from support import warm

TIME_LIMIT = 90


class WarmPython:
    """Its processes have imported `modules` already."""

    def __init__(self, modules):
        self._modules = modules

    def run(self, arguments, folder, variables, on_start):
        """Return the exit code and the output, once the process and its workers have ended.

        `on_start` is given the id of their process group.
        """
        environment = warm.plain_environment() | variables
        with subprocess.Popen(
            warm.command(*arguments, environment=environment, modules=self._modules),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as process:
            on_start(process.pid)
            try:
                output, _ = process.communicate(timeout=TIME_LIMIT)
            except BaseException as error:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    error.add_note((error.output or b"").decode(errors="replace"))
                raise
        return process.returncode, output.decode(errors="replace")
