"""Choose the cases that `agentic-test run` runs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentic_test.cli.reporting import Reporting
from agentic_test.errors import InputError
from agentic_test.evals.execution.variants import Variant
from agentic_test.evals.files.finding import find_files
from agentic_test.evals.files.loading import FileCase, Loader
from agentic_test.project.settings import Project
from agentic_test.reports.run_report import Shard
from agentic_test.trace.nodes import plain
from agentic_test.validation_messages import did_you_mean

Chosen = tuple[FileCase, Variant | None]
_RUNS_SEARCHED = 50


@dataclass(frozen=True)
class Selection:
    """The flags that leave cases out."""

    patterns: Sequence[str]
    wanted: str | None
    tags: Sequence[str]
    sample: int | None
    seed: int
    only_failed: bool
    shard: tuple[int, int] | None

    @property
    def is_partial(self) -> bool:
        """Whether any case may be left out."""
        flags = self.patterns, self.wanted, self.tags, self.sample, self.only_failed, self.shard
        return any(flags)

    def leaving_out(self, project: Project) -> list[str]:
        """The paths and flags that leave cases out. Paths that hold every eval file do not."""
        flags = []
        if self.patterns:
            chosen, every = (find_files(project, given, []) for given in (self.patterns, ()))
            is_whole = set(map(Path.resolve, every)) <= set(map(Path.resolve, chosen))
            flags = [] if is_whole else list(self.patterns)
        flags += [f"--filter={self.wanted}"] if self.wanted else []
        flags += [f"--tag={tag}" for tag in self.tags]
        flags += [f"--sample={self.sample}"] if self.sample else []
        flags += ["--only-failed"] if self.only_failed else []
        return flags + ([f"--shard={self.shard[0]}/{self.shard[1]}"] if self.shard else [])


def _filtered(cases: list[FileCase], wanted: str) -> list[FileCase]:
    if found := [c for c in cases if wanted.casefold() in f"{c.file}\n{c.name}".casefold()]:
        return found
    hint = did_you_mean(wanted, [case.name for case in cases])
    raise InputError(
        f'--filter: no case has "{wanted}" in its file or name.{hint if "?" in hint else ""}'
    )


def _tagged(cases: list[FileCase], tags: Sequence[str]) -> list[FileCase]:
    known = {tag.casefold(): tag for case in cases for tag in case.spec.tags}
    if unknown := [tag for tag in tags if tag.casefold() not in known]:
        hint = did_you_mean(unknown[0], known.values())
        raise InputError(f'--tag: no case has the tag "{unknown[0]}".{hint}')
    wanted = {tag.casefold() for tag in tags}
    return [case for case in cases if wanted.intersection(map(str.casefold, case.spec.tags))]


def _sampled(cases: list[FileCase], size: int, seed: int) -> list[FileCase]:
    """Each case draws its own lot, so the order of the rows does not matter."""

    def lot(case: FileCase) -> bytes:
        return hashlib.sha256(json.dumps([seed, case.file, case.name]).encode()).digest()

    drawn = set(sorted(lot(case) for case in cases if case.enabled)[:size])
    return [case for case in cases if lot(case) in drawn]


def _failed_last_time(reporting: Reporting, chosen: list[Chosen]) -> list[Chosen]:
    """The cases that did not pass when they last ran. The latest run may have left some out."""
    keys = [(case.file, case.name, variant.name if variant else None) for case, variant in chosen]
    wanted = {key for key, (case, _) in zip(keys, chosen, strict=True) if case.enabled}
    passed: dict[tuple[str | None, str, str | None], bool] = {}
    newest = None
    for id in reversed(reporting.store.ids()[-_RUNS_SEARCHED:]):
        run = reporting.store.load(id)
        newest = newest or run
        passed = {(case.file, case.name, case.variant): case.passed for case in run.cases} | passed
        if wanted <= passed.keys():
            break
    if newest is None:
        raise InputError("--only-failed: no run is saved. `agentic-test run` saves one.")
    again = [one for one, key in zip(chosen, keys, strict=True) if not passed.get(key, True)]
    if not again and (wanted.isdisjoint(passed) or not newest.gate.passed):
        flags = f" Its flags: {' '.join(newest.variant_flags)}." if newest.variant_flags else ""
        why = "".join(f"\n- {violation}" for violation in newest.gate.violations)
        raise InputError(
            f"--only-failed: none of these cases has failed, and the run {newest.id} does not show "
            f"that they pass.{flags}{why}"
        )
    return again


def _content(case: FileCase, variant: Variant | None) -> list[object]:
    """All that a case's verdict depends on in the eval files, apart from how they are laid out."""
    spec = case.spec.model_dump(exclude_defaults=True, serialize_as_any=True)
    content = [case.file, case.name, case.enabled, case.agent, plain(spec), plain(case.mocks)]
    return [*content, variant.name] if variant else content


def choose(
    reporting: Reporting, loader: Loader, selection: Selection, variants: Sequence[Variant]
) -> tuple[list[Chosen], Shard | None]:
    """The cases to run. Raises InputError with every problem in the files and the flags."""
    cases = loader.load_all(selection.patterns)
    if problems := reporting.overwritten(sorted(loader.datasets)):
        raise InputError("\n".join(problems))
    cases = _filtered(cases, selection.wanted or "")
    if selection.tags:
        cases = _tagged(cases, selection.tags)
    if not any(case.enabled for case in cases):
        raise InputError(f"No enabled case was found: all {len(cases)} have enabled: false.")
    if selection.sample:
        cases = _sampled(cases, selection.sample, selection.seed)
    each: Sequence[Variant | None] = variants or [None]
    suite = ""
    if selection.shard:
        cases.sort(key=lambda case: (not case.enabled, case.file, case.name))
        contents = [_content(case, variant) for case in cases for variant in each]
        suite = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]
        cases = cases[selection.shard[0] - 1 :: selection.shard[1]]
    # Side by side, a run that stops early has compared what it ran. Variables rule that out.
    if any(variant.environment for variant in variants):
        chosen = [(case, variant) for variant in each for case in cases]
    else:
        chosen = [(case, variant) for case in cases for variant in each]
    if selection.only_failed:
        chosen = _failed_last_time(reporting, chosen)
    shard = selection.shard
    return chosen, Shard(index=shard[0], count=shard[1], suite=suite) if shard else None


def input_paths(selection: Selection, mocks: Path | None) -> list[Path]:
    """The files that the flags name, which no report may overwrite."""
    return [*map(Path, selection.patterns), *filter(None, [mocks])]
