"""What it costs to have the package installed."""

import os
import subprocess
import sys
from pathlib import Path

from timing import ratios, table


def main(folder):
    (folder / "test_nothing.py").write_text("def test_nothing(): pass")
    (folder / "empty_plugin.py").write_text("")
    # Bare pytest is the hardest comparison. Both sides load one plugin, because looking for any
    # means reading the metadata of every installed package.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(folder)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def started(program, *arguments):
        command = [Path(sys.executable).with_name(program), *arguments]
        return lambda: subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, check=True
        )

    pairs = {
        "pytest with the plugin, against an empty one": (
            started("pytest", "-p", "agentic_test.pytest_plugin"),
            started("pytest", "-p", "empty_plugin"),
        ),
        "`agentic-test --help`, against `pytest --version`": (
            started("agentic-test", "--help"),
            started("pytest", "--version"),
        ),
    }
    rows = []
    for name, (ours, theirs) in pairs.items():
        base, times = ratios({"theirs": theirs, "ours": ours}, seconds=120)
        rows.append([name, f"{base * 1000:.0f} ms", f"{times['ours']:.2f}"])
    table("Starting", ["command", "the other", "ours, in times the other"], rows)
