"""Try a proposal on the whole suite, in a copy of the project."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agentic_test.authoring.improve import Proposal
from agentic_test.errors import InputError
from agentic_test.files import save_text
from agentic_test.project.settings import Project
from agentic_test.reports.journal import read_run
from agentic_test.reports.run_report import RunReport

_NOT_COPIED = (".git", ".agentic-test", "__pycache__", ".mypy_cache", ".pytest_cache", ".tox")


def _copy(root: Path, target: Path) -> None:
    linked: list[Path] = []

    def left_out(folder: str, names: list[str]) -> list[str]:
        large = [n for n in names if n == "node_modules" or Path(folder, n, "pyvenv.cfg").exists()]
        linked.extend(Path(folder, name) for name in large)
        special = [n for n in names if not (Path(folder, n).is_file() or Path(folder, n).is_dir())]
        return [*large, *special, *_NOT_COPIED]

    # Links are followed, so that nothing written in the copy can reach the original.
    shutil.copytree(root, target, ignore=left_out)
    for path in linked:
        with suppress(OSError):  # On Windows it needs a privilege, and most agents need neither.
            (target / path.relative_to(root)).symlink_to(path, target_is_directory=True)


def try_out(project: Project, proposal: Proposal | None, flags: Sequence[str]) -> RunReport:
    """Run the whole suite in a temporary copy of the project, with the proposal applied."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, project.root.name or "project")
        _copy(project.root, copy)
        if proposal:
            save_text(copy / proposal.file, proposal.new_text)
        # An editable install would import the original, and read the original's prompt.
        own = [
            copy / Path(p).relative_to(project.root)
            for p in sys.path
            if Path(p).is_relative_to(project.root)
        ]
        paths = [
            *map(str, (p for p in own if "site-packages" not in p.parts)),
            os.environ.get("PYTHONPATH", ""),
        ]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "GITHUB_STEP_SUMMARY": "",
        }
        report = Path(folder, "report.json")
        command = [
            sys.executable,
            "-m",
            "agentic_test",
            "run",
            "--trying-out",
            "--json",
            str(report),
        ]
        done = subprocess.run(
            [*command, *flags], cwd=copy, env=environment, capture_output=True, errors="replace"
        )
        if not report.exists():
            raise InputError(f"The suite did not run in the copy:\n{done.stderr.strip()[-2000:]}")
        return read_run(report)


def fixed_and_broken(before: RunReport, after: RunReport) -> tuple[list[str], list[str]]:
    """The titles of the cases that now pass, and of those that now fail."""
    passed = {case.title: case.passed for case in before.cases}
    changed = [case for case in after.cases if case.passed != passed.get(case.title, case.passed)]
    return [c.title for c in changed if c.passed], [c.title for c in changed if not c.passed]
