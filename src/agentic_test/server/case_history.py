"""The history of one case over all saved runs: on each branch, since when it fails or passes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from starlette.exceptions import HTTPException

from agentic_test.pages.rendering import Mark, render
from agentic_test.reports.store import Summary
from agentic_test.server.ancestry import Ancestry, hash_of, is_dirty
from agentic_test.server.run_index import Result, Runs, storable

# A page shares these among its branches, so that it is as quick for many runs as for a few.
_POINTS_A_PAGE = 40
_BRANCHES_A_PAGE = 5
# How an address names the runs that have no branch. Git allows no such name.
NO_BRANCH = "~"


def branch_key(run: Summary) -> str:
    """A run's branch, as an address names it."""
    return storable(run.branch) if run.branch else NO_BRANCH


def history_address(title: str, **fields: str | int) -> str:
    """The address of a case's history."""
    return "/history?" + urlencode({"case": storable(title), **fields})


def page_number(given: str, pages: int) -> int:
    """The number of the page that an address asks for. Raises HTTPException if there is none."""
    if given not in map(str, range(1, pages + 1)):
        raise HTTPException(404, f"The list has only the pages 1 to {pages}.")
    return int(given)


class Point(NamedTuple):
    """A case's result, with the run that it is from."""

    result: Result
    run: Summary

    @property
    def link(self) -> str:
        """The address of the case on the run's page."""
        return f"/runs/{self.run.id}#case-{self.result.number}"

    @property
    def facts(self) -> str:
        """Its attempts, and what sets its run apart."""
        result, run = self.result, self.run
        facts = [f"{result.passes}/{result.decided} passed" if result.decided else "no result"]
        if run.state == "running":
            facts.append("still running")
        elif run.is_partial:
            facts.append(f"{'partial' if run.selection else run.verdict} run")
        return ", ".join(facts)

    @property
    def mark(self) -> Mark:
        """Its point in the plot. One with no result lies halfway, so it looks like no verdict."""
        result, run = self.result, self.run
        commit = f", commit {run.commit}" if run.commit else ""
        label = f"{run.date or run.id}{commit}: {result.status}, {self.facts}"
        rate = result.passes / result.decided if result.decided else 0.5
        colour = result.status.lower().replace(" ", "-")
        return Mark(rate, label, self.link, colour, not _counts(result, run))


def _counts(result: Result, run: Summary) -> bool:
    """Whether it is a verdict. A stale take or an outage says nothing about the agent."""
    return result.status in ("PASS", "FAIL") and run.state != "running"


@dataclass
class Streak:
    """The latest runs of a branch in which a case had one verdict, and the other one before them.

    `unknown_after` counts the runs with no verdict after `last`.
    """

    first: Point
    last: Point
    length: int
    other: Point | None
    unknown_after: int


def streak_of(results: Sequence[Result], runs: Mapping[str, Summary]) -> Streak | None:
    """The streak in one branch's results, which are newest first. None if it has no verdict."""
    places: list[int] = []
    other = None
    for place, result in enumerate(results):
        if not _counts(result, runs[result.run]):
            continue
        if places and result.status != results[places[0]].status:
            other = Point(result, runs[result.run])
            break
        places.append(place)
    if not places:
        return None
    first, last = (Point(results[n], runs[results[n].run]) for n in (places[-1], places[0]))
    return Streak(first, last, len(places), other, places[0])


def _narrow(streak: Streak, detached: Sequence[Point], ancestry: Ancestry) -> None:
    """Move the two sides of the change together, by detached runs of the commits between them."""
    for point in detached:
        if streak.other and ancestry.lies_between(
            point.run.id, streak.other.run.id, streak.first.run.id
        ):
            if point.result.status == streak.first.result.status:
                streak.first = point
                streak.length += 1
            else:
                streak.other = point


class Suspects(NamedTuple):
    """The commits on both sides of a change. `is_line` is false if `new` is known not to follow."""

    old: str | None
    new: str | None
    is_line: bool
    dirty: list[Point]

    @classmethod
    def of(cls, old: Point, new: Point, ancestry: Ancestry) -> "Suspects":
        """The suspects for a change between these two results."""
        is_line = ancestry.descends(new.run.id, old.run.id) is not False
        dirty = [point for point in (old, new) if is_dirty(point.run)]
        return cls(hash_of(old.run), hash_of(new.run), is_line, dirty)


class Branch(NamedTuple):
    """What a page shows of one branch. `points` are newest first, and `size` counts all."""

    key: str
    streak: Streak | None
    suspects: Suspects | None
    points: list[Point]
    size: int
    is_reordered: bool


def _branch(runs: Runs, results: list[Result], detached: list[Result], part: slice) -> Branch:
    """One branch's `results` in the order of their commits, with the points in this `part`."""
    summaries, ancestry = runs.summaries, runs.ancestry()
    newest = summaries[results[0].run]
    places = ancestry.places(newest.branch)
    ordered = sorted(results, key=lambda result: places[result.run])
    streak, suspects = streak_of(ordered, summaries), None
    if streak and streak.other:
        if newest.branch:
            others = (Point(one, summaries[one.run]) for one in detached)
            sure = [one for one in others if _counts(*one) and not is_dirty(one.run)]
            _narrow(streak, sure, ancestry)
        suspects = Suspects.of(streak.other, streak.first, ancestry)
    points = [Point(one, summaries[one.run]) for one in ordered[part]]
    return Branch(branch_key(newest), streak, suspects, points, len(results), ordered != results)


def history_page(runs: Runs, title: str, query: Mapping[str, str]) -> str:
    """A case's history. The query may name the only `branch` and its `page`, or the `first`."""
    summaries, only = runs.summaries, query.get("branch")
    by_name: dict[str | None, list[Result]] = defaultdict(list)
    for result in runs.results(title):
        by_name[summaries[result.run].branch].append(result)
    groups = {branch_key(summaries[results[0].run]): results for results in by_name.values()}
    keys = sorted(groups, key=lambda key: key != query.get("first"))
    shown = [key for key in keys if not only or key == only][:_BRANCHES_A_PAGE]
    size = _POINTS_A_PAGE // max(len(shown), 1)
    pages = math.ceil(len(groups[only]) / size) if only and shown else 1
    page = page_number(query.get("page", "1"), pages)
    part = slice((page - 1) * size, page * size)
    branches = [_branch(runs, groups[key], groups.get(NO_BRANCH, []), part) for key in shown]
    return render(
        "history.html",
        title=title,
        branches=branches,
        others=[key for key in keys if key not in shown],
        only=only,
        page=page,
        pages=pages,
        address=history_address,
        no_branch=NO_BRANCH,
    )
