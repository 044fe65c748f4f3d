"""Which cassettes nobody owns, and whether we can be sure."""

import re
from collections.abc import Sequence
from pathlib import Path

from agentic_test.cassette.storage import upkeep
from agentic_test.cassette.storage.last_pytest_run import Usage
from agentic_test.evals.files.finding import find_files
from agentic_test.evals.files.loading import Loader
from agentic_test.files import shown
from agentic_test.settings import Project


def _doubt(usage: Usage | None, sources: list[Path]) -> str | None:
    tests = [path for path in sources if re.fullmatch(r"test_.*|.*_test", path.stem)]
    if usage is None:
        return "no pytest run is on record" if tests else None
    if usage.doubt:
        return f"the last pytest run proves nothing, since {usage.doubt}"
    if missed := [test for test in tests if not any(map(test.is_relative_to, usage.given))]:
        return f"the last pytest run was partial: it left out {shown(missed[0])}"
    if newer := [path for path in sources if path.stat().st_mtime > usage.started]:
        return f"{shown(newer[0])} has changed since the last pytest run"
    return None


def unowned(project: Project, paths: Sequence[Path]) -> tuple[list[Path], str | None]:
    """The files, and the reason not to trust the list if there is one."""
    root, usage = project.root.resolve(), Usage.load(project.root)
    loader = Loader(project, agent="any:agent")
    cases = [case for path in find_files(project, (), []) for case in loader.load(path)]
    loader.raise_problems()
    takes = {case.takes(project).resolve() for case in cases}
    doubt = _doubt(usage, list(upkeep.files_under([root], (".py",))))
    if usage is None and not cases:
        doubt = "no pytest run is on record"
    opened = set(map(Path, usage.opened if usage else ()))

    def is_ours(path: Path) -> bool:
        """A project inside this one has runs of its own."""
        return (
            next((f for f in path.parents if f == root or (f / "pyproject.toml").exists()), None)
            == root
        )

    found = (path.resolve() for path in upkeep.files_under(paths or [root], (".json",)))
    return [
        path
        for path in found
        if path not in opened
        and path.parent not in takes
        and is_ours(path)
        and upkeep.is_cassette(path)
        # Without a pytest run only takes can be judged, and one recorded since may have an owner.
        and (
            path.stat().st_mtime <= usage.started
            if usage
            else path.name.startswith("take-") or doubt
        )
    ], doubt
