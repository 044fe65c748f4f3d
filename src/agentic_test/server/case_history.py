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
            facts.append("partial run")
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

    `unknown_before` counts the runs with no verdict between `other` and `first`, and
    `unknown_after` those after `last`.
    """

    first: Point
    last: Point
    length: int
    other: Point | None
    unknown_before: int
    unknown_after: int


def streak_of(results: Sequence[Result], runs: Mapping[str, Summary]) -> Streak | None:
    """The streak in one branch's results, which are newest first. None if it has no verdict."""
    places: list[int] = []
    other, end = None, len(results)
    for place, result in enumerate(results):
        if not _counts(result, runs[result.run]):
            continue
        if places and result.status != results[places[0]].status:
            other, end = Point(result, runs[result.run]), place
            break
        places.append(place)
    if not places:
        return None
    first, last = (Point(results[n], runs[results[n].run]) for n in (places[-1], places[0]))
    return Streak(first, last, len(places), other, end - places[-1] - 1, places[0])


class Branch(NamedTuple):
    """What a page shows of one branch. `points` are newest first, and `size` counts all."""

    key: str
    streak: Streak | None
    points: list[Point]
    size: int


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
    branches = [
        Branch(
            key,
            streak_of(groups[key], summaries),
            [Point(one, summaries[one.run]) for one in groups[key][(page - 1) * size :][:size]],
            len(groups[key]),
        )
        for key in shown
    ]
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
