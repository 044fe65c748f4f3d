"""Starts scenarios, plays a list of steps, and shortens a list that fails."""

from contextlib import closing
from dataclasses import replace

from model.project import FRAMEWORKS, Project
from model.promises import BrokenPromise
from model.scenario import Scenario
from model.steps import Run
from model.warm_python import WarmPython


class Player:
    """`new_folder()` gives an empty folder. A framework's fork server starts on first use."""

    def __init__(self, new_folder):
        self._new_folder = new_folder

    def start(self, parts):
        project = Project(frozenset(parts))
        python = WarmPython(FRAMEWORKS[project.framework][1])
        return Scenario(self._new_folder(), python, project)

    def play(self, parts, steps):
        with closing(self.start(parts)) as scenario:
            for step in steps:
                scenario.take(step)
        return scenario

    def shorten(self, broken):
        """The same failure, from a scenario that has no part or step that it does not need.

        hypothesis's own shrinking would need hundreds of scenarios, and each takes seconds.
        """
        place = 0
        while place < len(candidates := list(_simpler(broken.parts, broken.steps))):
            try:
                self.play(*candidates[place])
            except BrokenPromise as again:
                if again.rule == broken.rule:
                    broken = again
                    continue
            place += 1
        return broken


def _simpler(parts, steps):
    for place in range(len(steps)):
        yield parts, steps[:place] + steps[place + 1 :]
    for part in sorted(parts):
        yield parts - {part}, steps
    for place, step in enumerate(steps):
        if isinstance(step, Run):
            for plain in ({"xdist": False}, {"only": None}, {"trouble": None}):
                if (simpler := replace(step, **plain)) != step:
                    yield parts, [*steps[:place], simpler, *steps[place + 1 :]]
