"""The command that records a cassette again."""

import os
import shlex
import sys

from agentic_test.project.modes import ResolvedMode


def record_command(resolved_mode: ResolvedMode, variable: str = "AGENTIC_RECORD=1") -> str:
    """The command that runs the current test or script again, and records it."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        start = f"{variable} pytest"
        if sys.platform == "win32":  # Its shells cannot set a variable for one command.
            start = f"pytest --cassette-mode={'update' if 'update' in variable else 'record'}"
        command = f"{start} {shlex.quote(test.rpartition(' (')[0])}"
    else:
        command = f"{variable} python {shlex.quote(sys.argv[0])}"
    if resolved_mode.source == "mode=":
        return f'{command} (first remove mode="{resolved_mode.mode}", which overrides it)'
    return command
