"""A project on disk, and what a user can do there: run the tests, the command and git."""

import datetime
import itertools
import json
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from model.world import (
    API_KEY,
    CHAT_PRICE,
    SHOP_TOKEN,
    WRONG,
    BrokenMcpServer,
    Kill,
    OutOfMoney,
    World,
    samples_in,
)
from support.warm import plain_environment

(PLUGIN,) = {entry.module for entry in entry_points(group="pytest11", name="agentic_test")}
# Sources are written from the project's description, so git has only the recordings to merge.
GIT_IGNORES = ".agentic-test/\n*.py\n*.yaml\n*.csv\n*.gif\n*.toml\n"


@dataclass(frozen=True)
class Result:
    """How a unit ended, and the answers that its code got."""

    passed: bool = False
    answers: frozenset = frozenset()

    @property
    def answered(self):
        """It got its answers, and no error in place of one."""
        return bool(self.answers) and not any("sorry" in answer for answer in self.answers)

    @property
    def wrong(self):
        return any(WRONG in answer for answer in self.answers)

    @property
    def good(self):
        return self.passed and self.answered

    @property
    def samples(self):
        return samples_in(" ".join(self.answers))

    def repeats(self, other):
        """Each xdist worker has its own teardown, so `other` may have got more answers."""
        return self.passed == other.passed and self.answered and self.answers <= other.answers

    def __str__(self):
        return f"{['failed', 'passed'][self.passed]} with {sorted(self.answers)}"


@dataclass
class Outcome:
    """What one command did."""

    command: str
    exit_code: int
    output: str
    calls: list
    tools_run: set
    troubled: bool
    killed: bool
    results: dict = field(default_factory=dict)
    # For a run of evals: its JSON report, and what the model's calls really cost.
    report: dict | None = None
    billed: float = 0.0

    def __getitem__(self, unit):
        return self.results.get(unit, Result())

    def __str__(self):
        # The frames of the SDKs would hide the messages.
        output = re.sub(r"(?m)^\S*site-packages\S+ in .*\n(    .*\n)*", "", self.output)
        return f"$ {self.command}  # exit code {self.exit_code}\n{output}"


class Workspace:
    def __init__(self, root, python, project):
        self.root, self.folder = root, root / "project"
        self.world = World()
        self._python = python
        self._days = itertools.count()
        self._sources = {}
        self.write(project)

    def close(self):
        self.world.close()

    def write(self, project):
        """Make the sources those of `project`. Files that stay the same are not touched."""
        sources = project.files() | {".gitignore": GIT_IGNORES}
        for name in self._sources.keys() - sources.keys():
            (self.folder / name).unlink()
        for name, text in sources.items() - self._sources.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.project, self._sources = project, sources

    def files(self):
        """The bytes of every file outside `.git`, by path."""
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return {
            path: (self.folder / path).read_bytes() for path in paths if ".git" not in path.parts
        }

    def tracked_files(self):
        """The files that a colleague or CI would get."""
        return {
            path: data for path, data in self.files().items() if ".agentic-test" not in path.parts
        }

    def run_in_checkout(self, mode, repeat=()):
        """Run all tests in a new copy of the project, so that the run leaves no trace."""
        checkout = self.root / "checkout"
        shutil.rmtree(checkout, ignore_errors=True)
        shutil.copytree(
            self.folder, checkout, ignore=shutil.ignore_patterns(".git", ".agentic-test")
        )
        return self.run(mode, repeat=repeat, folder=checkout)

    def run(
        self, mode, only=None, xdist=False, trouble=None, repeat=(), folder=None, rerun_tools=False
    ):
        report = self.root / "report.json"
        report.unlink(missing_ok=True)
        if self.project.evals:
            arguments = ["agentic_test", "run", "--mode", mode, "--json", str(report)]
            arguments += ["--format", "text", "--concurrency", str(1 + xdist)]
            arguments += ["--suite-min-pass-rate", "0"] * ("lenient" in self.project.parts)
            if isinstance(trouble, OutOfMoney):
                arguments += ["--max-cost", f"{(trouble.calls - 0.5) * CHAT_PRICE:.9f}"]
            by_name = "--filter"
        else:
            arguments = ["pytest", f"--cassette-mode={mode}", "-q", "--tb=short", "--assert=plain"]
            arguments += ["-p", "no:cacheprovider", "-p", "journal", *["-n", "2"] * xdist]
            by_name = "-k"
        arguments += ["--rerun-tools"] * rerun_tools
        if only in self.project.tests_in():
            arguments += [by_name, only]
        elif only and self.project.evals:
            arguments.append(self.project.path_of(only))
        elif only:
            arguments.append(f"tests/{only}")
        outcome, events = self._execute(arguments, folder or self.folder, trouble, repeat)
        if report.exists():
            outcome.report, outcome.billed = json.loads(report.read_text()), self.world.billed
            events += _verdicts_of_cases(outcome.report)
        if self.project.evals and isinstance(trouble, OutOfMoney):
            outcome.troubled = self.world.billed >= (trouble.calls - 0.5) * CHAT_PRICE
        outcome.results = _results(events, self.project)
        return outcome

    def branch(self, way, test):
        """The branches of `inject` are not saved, so that every way must leave the files alone."""
        if not self.project.evals:
            arguments = ["pytest", "--cassette-faults", "-q", "-p", "no:cacheprovider", "-k", test]
            return self._execute(arguments, self.folder)[0]
        arguments = {
            "sweep": ["faults"],
            "frozen": ["run", "--frozen-tools"],
            "inject": ["inject", "--sample", "2", "--mode", "live"],
        }
        return self.command(*arguments[way], "--filter", test)

    def command(self, *arguments):
        return self._execute(["agentic_test", *arguments], self.folder)[0]

    def git(self, *arguments, check=True):
        """Whether it succeeded."""
        author = ["-c", "user.name=Ann", "-c", "user.email=ann@shop.example"]
        done = subprocess.run(
            ["git", *author, *arguments],
            cwd=self.folder,
            env=plain_environment() | {"GIT_CONFIG_NOSYSTEM": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.returncode == 0

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", "Save the recordings")

    def _execute(self, arguments, folder, trouble=None, repeat=()):
        journal = self.root / "journal.jsonl"
        journal.write_text("")
        broken = isinstance(trouble, BrokenMcpServer)
        variables = {
            "OPENAI_BASE_URL": f"{self.world.url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "SERVICE_URL": f"{self.world.url}/service",
            "SHOP_TOKEN": SHOP_TOKEN,
            "JOURNAL": str(journal),
            "MCP_SERVER": ["working", "broken"][broken],
            "TODAY": str(datetime.date(2030, 1, 1) + datetime.timedelta(next(self._days))),
            # Looking through all installed packages for plugins would double the time of a run.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": f"{PLUGIN},xdist.plugin",
            "PYTEST_DEBUG_TEMPROOT": str(self.root),
        }
        self.world.begin_run(trouble, repeat)
        code, output = self._python.run(["-m", *arguments], folder, variables, self.world.watch)
        events = [json.loads(line) for line in journal.read_text().splitlines()]
        tools_run = {event["ran"] for event in events if "ran" in event}
        outcome = Outcome(
            command=f"cd {folder}; python -m {' '.join(arguments)}",
            exit_code=code,
            output=output,
            calls=self.world.calls,
            tools_run=tools_run,
            troubled=self.world.trouble_came or (broken and "mcp" in tools_run),
            killed=self.world.trouble_came and isinstance(trouble, Kill),
        )
        return outcome, events


def _verdicts_of_cases(report):
    return [
        {
            "test": case["name"].split("_")[0],
            "phase": "call",
            "passed": attempt["outcome"] == "passed",
        }
        for case in report["cases"]
        for attempt in case["attempts"]
    ]


def _results(events, project):
    answers = defaultdict(set)
    for event in events:
        if "topic" in event:
            answers[event["topic"].partition("/")[0]].add(f"{event['topic']}: {event['answer']}")
    results = {}
    for fixture in answers.keys() - project.tests_in():
        got = frozenset(answers[fixture])
        results[fixture] = Result(Result(answers=got).answered, got)
    # pytest blames the teardown of a shared fixture on whichever test came last.
    blame_is_unclear = not all(result.passed for result in results.values())
    for test in project.tests_in():
        phases = [event for event in events if event.get("test") == test]
        if blame_is_unclear:
            phases = [event for event in phases if event["phase"] != "teardown"]
        called = any(event["phase"] == "call" for event in phases)
        passed = called and all(event["passed"] for event in phases)
        results[test] = Result(passed, frozenset(answers[test]))
    return results
