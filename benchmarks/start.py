"""What it costs to have the package installed."""

import os
import subprocess
import sys
from pathlib import Path

from timing import ratios, table


def main(folder):
    (one := folder / "one").mkdir()
    (one / "test_nothing.py").write_text("def test_nothing(): pass")
    (used := folder / "used" / ".agentic-test").mkdir(parents=True)
    (used.parent / "test_nothing.py").write_text("def test_nothing(): pass")
    (many := folder / "many").mkdir()
    for module in range(50):
        tests = (f"def test_{number}(): pass\n" for number in range(20))
        (many / f"test_{module}.py").write_text("".join(tests))
    (folder / "empty_plugin.py").write_text("")
    # Bare pytest is the hardest comparison. Both sides load one plugin, because looking for any
    # means reading the metadata of every installed package.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(folder)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["CI"] = "true"  # There the plugin also searches the tests for signs of us.

    def started(project, program, *arguments):
        command = [Path(sys.executable).with_name(program), *arguments]
        return lambda: subprocess.run(
            command, cwd=project, env=environment, capture_output=True, check=True
        )

    def with_and_without(project):
        plugins = "agentic_test.pytest_plugin", "empty_plugin"
        return [started(project, "pytest", "-p", plugin) for plugin in plugins]

    pairs = {
        "pytest with the plugin unused, against an empty one": with_and_without(one),
        "the same with 1,000 empty tests in 50 files": with_and_without(many),
        # The plugin then starts at once, as it does under xdist.
        "one empty test in a project that has used us": with_and_without(used.parent),
        "`agentic-test --help`, against `pytest --version`": (
            started(one, "agentic-test", "--help"),
            started(one, "pytest", "--version"),
        ),
    }
    rows = []
    for name, (ours, theirs) in pairs.items():
        ours()  # It leaves the bytecode.
        base, times = ratios({"theirs": theirs, "ours": ours}, seconds=10)
        rows.append([name, f"{base * 1000:.0f} ms", f"{times['ours']:.2f}"])
    table("Starting", ["command", "the other", "ours, in times the other"], rows)
