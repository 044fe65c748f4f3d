"""The end of `run` and `runs merge`: the gate, the reports and the exit code."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from agentic_test.cli.output import INTERRUPTED, USAGE, echo, echo_error, echo_raw
from agentic_test.cli.stopping import start_saving
from agentic_test.errors import InputError
from agentic_test.evals.files.finding import SUFFIXES, eval_folders
from agentic_test.evals.files.source import Source
from agentic_test.evals.results.gate import Bounds
from agentic_test.evals.results.tables import FIRST_COLUMNS
from agentic_test.files import save_text, shown
from agentic_test.project.settings import Project
from agentic_test.redaction.messages import redact_message
from agentic_test.reports.comparison import compare
from agentic_test.reports.journal import JOURNAL
from agentic_test.reports.reporters import BUILT_IN_FORMATS, registered_reporters, render, to_junit
from agentic_test.reports.run_report import RunReport
from agentic_test.reports.step_summary import add_to_summary
from agentic_test.reports.store import PAGE, Store
from agentic_test.tracebacks import error_location, user_frames
from agentic_test.validation_messages import did_you_mean


def _is_input(project: Project, path: Path) -> bool:
    path = path.resolve()
    if path.name == "pyproject.toml" or path == (project.root / project.settings.labels).resolve():
        return True
    if path.name == JOURNAL:
        return True
    if path.suffix.lower() not in SUFFIXES:
        return False
    # A report in the evals folder would be taken for an eval file by the next run.
    if any(path.is_relative_to(folder.resolve()) for folder in eval_folders(project)):
        return True
    with suppress(InputError):
        value = Source.read(path).value
        return isinstance(value, dict) and not value.keys().isdisjoint(
            ("evalSpec", "tests", "exchanges", "mocks")
        )
    return False


def _is_other_table(path: Path) -> bool:
    """Whether a file is there that is not an earlier report. It may be someone's dataset."""
    with suppress(OSError), path.open("rb") as file:
        header = file.readline(200).replace(b'"', b"").decode("utf-8-sig", "replace")
        return bool(header) and not header.startswith(",".join(FIRST_COLUMNS))
    return False


def check_targets(
    project: Project, given: Mapping[str, Path | None], inputs: list[Path]
) -> list[str]:
    """The problems with writing reports to these paths, which are given by flag."""
    problems, targets = [], {flag: path for flag, path in given.items() if path}
    resolved = [path.resolve() for path in targets.values()]
    for flag, path in targets.items():
        existing = next(parent for parent in path.resolve().parents if parent.exists())
        if path.resolve() in map(Path.resolve, inputs) or _is_input(project, path):
            problems.append(
                f"{flag}: {shown(path)} is, or would be taken for, an eval file or another "
                "input. Choose another path."
            )
        elif resolved.count(path.resolve()) > 1:
            problems.append(f"{flag}: another report goes to {shown(path)} too.")
        elif path.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
            problems.append(f"{flag}: {shown(path)} cannot be written.")
    return problems


@dataclass
class Reporting:
    """The flags for the gate and the reports, and the work that they ask for."""

    project: Project
    suite_min_pass_rate: float | None
    max_failures: int | None
    baseline: str | None
    fail_on_regression: bool
    json_to: str | None
    junit: Path | None
    markdown: Path | None
    csv: Path | None
    html: Path | None
    reports: list[tuple[str, Path]]
    form: str | None
    fail_exit_code: int

    def __post_init__(self) -> None:
        self.store = Store(self.project.root)
        self.bounds = Bounds(
            suite_min_pass_rate=self.suite_min_pass_rate, max_failures=self.max_failures
        )
        piped = self.form is None and not sys.stdout.isatty()
        self.prints_json = piped or self.form == "json" or self.json_to == "-"
        self._before: RunReport | None = None
        json_file = Path(self.json_to) if self.json_to and self.json_to != "-" else None
        paths = {"--json": json_file, "--junit": self.junit, "--markdown": self.markdown}
        paths |= {"--csv": self.csv, "--html": self.html}
        self._targets = {flag: path for flag, path in paths.items() if path}

    def overwritten(self, inputs: list[Path]) -> list[str]:
        """The problems with the paths of the reports, given the files that the run reads."""
        named = {f"--report {name}={shown(path)}": path for name, path in self.reports}
        return check_targets(self.project, self._targets | named, inputs)

    def problems(self, inputs: list[Path]) -> list[str]:
        """The problems with these flags that can be found before anything runs."""
        self.project.load_plugins()
        problems = self.overwritten(inputs)
        known = registered_reporters()
        for name, path in self.reports:
            if name in BUILT_IN_FORMATS:
                problems.append(f"--report: {name} has its own flag. Write --{name} {shown(path)}.")
            elif name not in known:
                hint = did_you_mean(name, known) or " Add its module to the setting plugins."
                problems.append(f'--report: no reporter is named "{name}".{hint}')
        if self.csv and _is_other_table(self.csv):
            problems.append(f"--csv: {shown(self.csv)} holds other data. Choose another path.")
        if self.json_to not in (None, "-") and not str(self.json_to).lower().endswith(".json"):
            problems.append("--json: the file's name must end in .json.")
        if self.fail_on_regression and not self.baseline:
            problems.append("--fail-on-regression needs --baseline RUN.")
        try:
            if self.baseline == "previous":  # Which run that is depends on this one's cases.
                self.store.find("latest")
            elif self.baseline:
                self._before = self.store.load(self.baseline)
        except InputError as error:
            problems.append(f"--baseline: {error}")
        return problems

    def echo_raw(self, text: str) -> None:
        """Print escaped text for a person: to standard error if JSON has standard output."""
        echo_raw(text, err=self.prints_json)

    def link(self, run: RunReport) -> str:
        """The address of the run's HTML page."""
        return (self.html or self.store.folder / run.id / PAGE).resolve().as_uri()

    def compare(self, run: RunReport) -> None:
        """Add the comparison with `--baseline` to the run, and fail its gate if asked to."""
        if not self.baseline:
            return
        try:
            self._before = self._before or self.store.previous_run(run)
            run.comparison = compare(self._before, run, self.baseline)
        except InputError as error:
            echo(str(error), err=self.prints_json)
        if self.fail_on_regression:
            run.fail_on_regression()
            if self._before:
                fixed: set[str] = set()
                if self.baseline == "previous":
                    fixed = self.store.passed_between(self._before, run)
                run.allow_known_failures(self._before, fixed)

    def finish(self, run: RunReport, *, keep_page: bool = True, stopped: bool = False) -> int:
        """Write the reports, and return the exit code. `stopped` means by a signal."""
        start_saving()

        @cache
        def page() -> str:
            return run.to_html(baseline=self._before, history=self.store.history(run))

        if keep_page:
            save_text(self.store.folder / run.id / PAGE, page())
        writers: dict[str, Callable[[], str]] = {
            "--json": lambda: run.to_json() + "\n",
            "--junit": lambda: to_junit(run),
            "--markdown": run.to_markdown,
            "--csv": run.to_csv,
            "--html": page,
        }
        for flag, path in self._targets.items():
            save_text(path, writers[flag]())
        summary = os.environ.get("GITHUB_STEP_SUMMARY")
        if summary and not add_to_summary(Path(summary), run):
            echo_error("The step's summary is full, so it lacks this run. Give it its own step.")
        if self.prints_json:
            echo_raw(run.to_json())
        all_written = self._write_plugin_reports(run)
        if not run.gate.passed:
            return INTERRUPTED if stopped else self.fail_exit_code
        return 0 if all_written else USAGE

    def _write_plugin_reports(self, run: RunReport) -> bool:
        """Write every report that can be written. False if a reporter failed."""
        all_written = True
        for name, path in self.reports:
            try:
                save_text(path, render(name, run))
            except (Exception, SystemExit) as error:  # A reporter must not decide the exit code.
                where = f" (at {error_location(error)})" if user_frames(error) else ""
                cause = redact_message(f"{type(error).__name__}: {error}{where}")
                echo_error(
                    f'The reporter "{name}" failed, so {shown(path)} was not written. {cause}'
                )
                all_written = False
        return all_written
