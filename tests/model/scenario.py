"""One project's history, and the checks of the promises after each step.

The checks never read a cassette. After each step we replay a clean copy of the project, as CI
would, and compare what the tests got with what they got before, and with what they get live.
"""

import math
from collections import defaultdict

from model import promises
from model.promises import BrokenPromise, promise
from model.workspace import Outcome, Workspace
from model.world import API_KEY, SHOP_TOKEN, BrokenMcpServer


class Scenario:
    """The model of the system is small:

    `good` has, for each unit, the versions of its code for which it has a good recording.
    `recorded_with` has the versions of all the code that the files may have been recorded with.
    `replay` is the last replay of a clean copy, which had the `replayed_files`.
    """

    def __init__(self, root, python, project):
        self.workspace = Workspace(root, python, project)
        self.steps = []
        self.good = defaultdict(set)
        self.recorded_with = set()
        self.replay = Outcome("true", 0, "Nothing has been recorded yet.", [], set(), False, False)
        self.replayed_files = self.workspace.tracked_files()

    @property
    def project(self):
        return self.workspace.project

    @property
    def may_be_stale(self):
        return bool(self.recorded_with - {self.project.edits})

    def take(self, step):
        self.steps.append(step)
        try:
            step.apply(self)
        except Exception as error:
            error.add_note(f"\n{self.script()}\n\nThe project is in {self.workspace.folder}")
            if isinstance(error, BrokenPromise):
                error.parts, error.steps = self.project.parts, self.steps
                for outcome in error.outcomes:
                    error.add_note(f"\n{outcome}")
            raise

    def close(self):
        self.workspace.close()

    def script(self):
        """The scenario as code, to paste into `test_known_stories.py`."""
        lines = [repr(" ".join(sorted(self.project.parts))), *map(repr, self.steps)]
        return "play(\n" + "".join(f"    {line},\n" for line in lines) + ")"

    def run(self, mode, only=None, xdist=False, trouble=None, rerun_tools=False):
        """Run tests in the project's own folder, and check all the promises."""
        before, files = self.replay, self.workspace.tracked_files()
        first_new_sample = len(self.workspace.world.samples)
        is_first = not self.recorded_with
        run = self.workspace.run(mode, only, xdist, trouble, rerun_tools=rerun_tools)
        if "--rerun-tools" in run.output and not (rerun_tools or run.killed):
            # It was stopped before it could mix effects. A user follows the advice.
            self._note_recording(run, mode, only)
            self.check(run)
            return self.run("update", None, False, None, rerun_tools=True)
        units = sorted(self.project.units(only))
        if self.project.evals and run.killed and trouble.signal != "SIGKILL":
            holds = bool(run.report) and run.exit_code != 0
            promise(2, holds, "A run that is stopped fails, and leaves its report.", "", run)
        if run.report and not run.killed:
            self._check_the_report(run)
        if mode == "replay":
            self._check_that_nothing_is_touched(run)
            unchanged = files == self.workspace.tracked_files()
            promise(3, unchanged, "Replay changes no file.", "A file has changed.", run)
        if mode in ("auto", "replay"):
            self._check_that_good_recordings_are_used(run, units, before)
        if mode != "replay":
            # A tool that runs again may give a fixture a new result, which needs all its tests.
            if rerun_tools and only:
                self.recorded_with.add("another result of a tool")
            self._check_that_recording_works(run, mode, units)
            self._note_recording(run, mode, only)
        self.check(run, first_new_sample=first_new_sample)
        if mode != "replay" and not run.killed:
            self._check_that_fresh_recordings_replay(run, units, is_first)
        return None

    def branch(self, way, test):
        """Break a test on purpose, or give it a live model. Either must touch nothing."""
        files = self.workspace.tracked_files()
        run = self.workspace.branch(way, test)
        forbidden = {*self.project.recorded_tools, "mcp", *["model"] * (way == "sweep")}
        touched = forbidden & {*run.tools_run, *run.calls}
        rule = "A branch runs nothing that is recorded, and a sweep calls no model."
        promise(3, not touched, rule, f"It reached {sorted(touched)}.", run)
        unchanged = files == self.workspace.tracked_files()
        promise(5, unchanged, "A branch changes no recording.", "A file has changed.", run)
        is_recorded = self.replay.exit_code == 0 and bool(self.replay.results)
        if is_recorded and way == "sweep" and not self.project.unrecorded_tools:
            promise(1, "rate_limit" in run.output, "A good recording can be swept.", "", run)
        self.check(run)

    def check(self, *outcomes, first_new_sample=None):
        """Check what must hold after every step. `outcomes` are the step's own commands."""
        files = self.workspace.tracked_files()
        changed = files != self.replayed_files
        if changed:
            self.replay, self.replayed_files = self.workspace.run_in_checkout("replay"), files
            self._check_that_nothing_is_touched(self.replay)
        self._check_that_no_secret_is_written(*outcomes, self.replay)
        self._check_that_good_recordings_survive(*outcomes)
        if changed:
            self._check_against_the_live_run(first_new_sample)

    def _note_recording(self, run, mode, only):
        """A unit that got its answers may now have a new recording in place of its old one."""
        for unit, result in run.results.items():
            if self.project.evals and result.wrong:
                self.good[unit].clear()  # A take is saved whether it passed or not.
            elif not result.wrong and any("sorry" not in answer for answer in result.answers):
                self.good[unit] &= {self.project.code_of(unit)}
        if mode != "auto" and not only and not run.troubled and run.exit_code == 0:
            self.recorded_with.clear()
        self.recorded_with.add(self.project.edits)
        # Requests that quote a fixture's apology are stale once the fixture works.
        if any("fixture said sorry" in str(result) for result in run.results.values()):
            self.recorded_with.add("an apology")

    def _check_that_recording_works(self, run, mode, units):
        """Whatever went wrong earlier, a run that meets no trouble passes, as it would live."""
        whole_groups = all(self.project.group_of(unit) <= set(units) for unit in units)
        if run.troubled or (self.may_be_stale and (mode == "auto" or not whole_groups)):
            return
        rule = "A run that may record, and meets no trouble, has the verdict of a live run."
        for unit in units:
            replays_wrong_answer = mode != "record" and run[unit].wrong
            promise(1, run[unit].good or replays_wrong_answer, rule, f"{unit} {run[unit]}", run)
        passes = all(run[unit].passed for unit in units) or self.project.is_lenient
        promise(1, (run.exit_code == 0) == passes, rule, "The exit code is wrong.", run)

    def _check_the_report(self, run):
        outcomes = {one["outcome"] for case in run.report["cases"] for one in case["attempts"]}
        holds = run.exit_code != 0 or outcomes <= {"passed", "failed"}
        rule = "An attempt without a result fails the gate, whatever its bound."
        promise(2, holds, rule, f"The outcomes are {sorted(outcomes)}.", run)
        attempts = [one for case in run.report["cases"] for one in case["attempts"]]
        holds = not any(one["checks"] for one in attempts if one["outcome"] == "stale")
        promise(2, holds, "A stale attempt has no verdicts.", "", run)
        spent = run.report["spent"]
        holds = spent is not None and math.isclose(spent, run.billed, rel_tol=1e-6)
        rule = "A run reports what its live calls cost."
        promise(3, holds or not (spent or run.billed), rule, f"{spent} and {run.billed}", run)

    def _check_that_fresh_recordings_replay(self, run, units, is_first):
        for unit in units:
            live, replayed = run[unit], self.replay[unit]
            details = f"{unit} {live}, and in replay it {replayed}"
            if self._must_be_saved(run, unit, is_first):
                rule = "Replay gives the verdict and the answers of the recording run."
                promise(1, replayed.repeats(live), rule, details, run, self.replay)
            elif run.exit_code == 0 and not self.project.is_lenient:
                rule = "After a recording run that passes, its tests replay."
                promise(1, replayed.good, rule, details, run, self.replay)

    def _must_be_saved(self, run, unit, is_first):
        group = [run[member] for member in self.project.group_of(unit)]
        if run.troubled and isinstance(getattr(self.steps[-1], "trouble", None), BrokenMcpServer):
            return False  # A framework may hide this outage from its caller.
        if is_first:
            return run[unit].answered and all(result.answered for result in group if result.answers)
        if self.project.evals and len(group) == 1:
            return run[unit].answered
        return all(result.good for result in group)

    def _check_that_good_recordings_are_used(self, run, units, before):
        """They replay in any subset, under xdist and after a rename, and are not paid for again."""
        if run.killed:
            return
        rule = "A test with a good recording gets the recorded answers."
        for unit in units:
            if unit in self.project.tests_in() and before[unit].good:
                details = f"{unit} {before[unit]} in replay, and now it {run[unit]}"
                promise(5, run[unit].repeats(before[unit]), rule, details, run)
        if all(before[unit].good for unit in units):
            self._check_that_nothing_is_touched(run)

    def _check_that_good_recordings_survive(self, *outcomes):
        for unit in sorted(self.project.units()):
            code, replayed = self.project.code_of(unit), self.replay[unit]
            if replayed.good:
                self.good[unit].add(code)
            rule = "What replayed with this code before still replays."
            holds = replayed.good or code not in self.good[unit]
            promise(5, holds, rule, f"{unit} {replayed}", *outcomes, self.replay)

    def _check_against_the_live_run(self, first_new_sample):
        """Run live with the samples that replay gave. A request that differs gets a new one."""
        numbers = {}
        if self.project.run_tools and self.may_be_stale:
            return  # The agent gets such a tool's recorded result, whatever it now returns.
        for unit, replayed in self.replay.results.items():
            if not replayed.answered:
                continue
            if first_new_sample is not None and min(replayed.samples) >= first_new_sample:
                numbers[unit] = 1
            elif replayed.passed:
                numbers[unit] = 2
        if promises.SWITCHED_ON.isdisjoint(numbers.values()):
            return
        samples = set().union(*(result.samples for result in self.replay.results.values()))
        live = self.workspace.run_in_checkout("live", repeat=samples)
        rule = "Given the same samples, the live run has the same verdict and answers."
        for unit, number in sorted(numbers.items()):
            details = f"{unit} {self.replay[unit]} in replay, and live it {live[unit]}"
            promise(number, self.replay[unit].repeats(live[unit]), rule, details, self.replay, live)

    def _check_that_nothing_is_touched(self, run):
        recorded = {*self.project.recorded_tools, "mcp"}
        touched = run.tools_run & recorded | set(run.calls) & {"model", *recorded}
        rule = "Replay calls no model, and runs no recorded tool or MCP server."
        promise(3, not touched, rule, f"It reached {sorted(touched)}.", run)
        if any(result.good for result in run.results.values()):
            idle = set(self.project.run_tools) - run.tools_run
            promise(2, not idle, "The tools of run_tools really run.", f"Not {sorted(idle)}.", run)

    def _check_that_no_secret_is_written(self, *outcomes):
        texts = {
            path: data.decode(errors="replace") for path, data in self.workspace.files().items()
        }
        texts |= {f"The output of `{outcome.command}`": outcome.output for outcome in outcomes}
        for place, text in texts.items():
            holds = API_KEY not in text and SHOP_TOKEN not in text
            promise(4, holds, "No file or output holds a secret.", f"{place} has one.", *outcomes)
