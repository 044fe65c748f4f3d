"""Find the cassettes that no test or eval case uses."""

import re
from collections.abc import Sequence
from pathlib import Path

from agentic_test.cassette.storage import upkeep
from agentic_test.cassette.storage.last_pytest_run import LastPytestRun
from agentic_test.evals.files.finding import eval_folders, find_files
from agentic_test.evals.files.loading import Loader
from agentic_test.evals.takes import FileTakes
from agentic_test.files import shown
from agentic_test.project.settings import Project


def _doubt(last_run: LastPytestRun | None, sources: list[Path]) -> str | None:
    tests = [path for path in sources if re.fullmatch(r"test_.*|.*_test", path.stem)]
    if last_run is None:
        return "no pytest run is on record" if tests else None
    if last_run.doubt:
        return f"the last pytest run proves nothing, since {last_run.doubt}"
    if missed := [test for test in tests if not any(map(test.is_relative_to, last_run.given))]:
        return f"the last pytest run was partial: it left out {shown(missed[0])}"
    if newer := [path for path in sources if path.stat().st_mtime > last_run.started]:
        return f"{shown(newer[0])} has changed since the last pytest run"
    return None


def unowned(project: Project, paths: Sequence[Path]) -> tuple[list[Path], str | None]:
    """The unused cassettes, and the reason why the list cannot be trusted, if there is one."""
    root, last_run = project.root.resolve(), LastPytestRun.load(project.root)
    loader = Loader(project, agent="any:agent")
    cases = loader.load_each(find_files(project, (), []))
    loader.raise_problems()
    takes = FileTakes(project, eval_folders(project)).owned_folders(cases)
    doubt = _doubt(last_run, list(upkeep.files_under([root], (".py",))))
    if last_run is None and not cases:
        doubt = "no pytest run is on record"
    opened = set(map(Path, last_run.opened if last_run else ()))
    opened |= {(root / project.settings.shared).resolve()} if project.settings.shared else set()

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
        and takes.isdisjoint(path.parents[:2])  # A model's or a variant's are one folder down.
        and is_ours(path)
        and upkeep.is_cassette(path)
        # Without a pytest run only takes can be judged, and one recorded since may have an owner.
        and (
            path.stat().st_mtime <= last_run.started
            if last_run
            else path.name.startswith("take-") or doubt
        )
    ], doubt
