"""The report pages: one very large run, and very many saved runs."""

import shutil
import statistics
import subprocess
import sys
import time

import httpx
from replay import prose
from support.browser import chromium, serving
from timing import ratios, reported_ratios, table

from agentic_test import (
    CaseResult,
    CheckResult,
    NodeRecord,
    RunReport,
    StepRecord,
    Trial,
    TurnRecord,
)
from agentic_test.reports.store import PAGE, Store

PROMPT = prose("prompt", 300)
HISTORY = "/history?case=case+7"
# From the key to the next frame that is painted.
TYPE = """async (text) => {
  const filter = document.getElementById("filter"), began = performance.now();
  filter.value = text;
  filter.dispatchEvent(new Event("input"));
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return performance.now() - began;
}"""


def attempt(case, number):
    passed, name = bool((case + number) % 20), f"{case}-{number}"
    node = NodeRecord(id="search", type="tool", status="ok", input={"q": name})
    node.output = prose(f"found {name}", 60)
    steps = [StepRecord(text="Let me look.", prompt=0, nodes=[0]), StepRecord(prompt=0)]
    message, reply = f"Where is parcel{case}?", prose(f"reply {name}", 40)
    return Trial(
        attempt=number + 1,
        outcome="passed" if passed else "failed",
        source="replayed",
        thread_id=f"{case:08x}{number:04x}",
        latency_ms=case % 900,
        checks=[CheckResult(description="it is right", passed=passed, reason="it is not")] * 3,
        turns=[
            TurnRecord(message=message, reply=reply, status="replied", nodes=[node], steps=steps)
        ],
        system_prompts=[PROMPT],
    )


def save(folder, cases, repeats):
    """Save a run with its page. Returns the page's path."""
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text("[tool.agentic-test]\n")
    run = RunReport(
        name="large", cases=[CaseResult(name=f"case {n}", repeats=repeats) for n in range(cases)]
    )
    with Store(folder).journal(run) as journal:
        for number, case in enumerate(run.cases):
            for trial in (attempt(number, n) for n in range(repeats)):
                case.attempts.append(trial)
                journal.add(case, trial)
    (journal.folder / PAGE).write_text(run.to_html(), "utf-8")
    return journal.folder / PAGE


def in_browser(browser, address):
    """The time until a first search has been answered, and that of the slowest search."""
    page, began = browser.new_page(), time.perf_counter()
    page.goto(address)
    searches = [page.evaluate(TYPE, "parcel77")]
    usable = time.perf_counter() - began
    assert page.locator(".case:visible").count() > 0
    searches += [page.evaluate(TYPE, text) for text in ("p", "nothing has this", "parcel1", "")]
    page.close()
    return usable, max(searches)


def large_run(folder):
    rows = []
    with chromium() as browser:
        for cases, repeats in ((10_000, 1), (1_000, 10)):
            path = save(folder / str(cases), cases, repeats)
            with serving(folder / str(cases)) as served:
                for where, address in (
                    ("file", path.as_uri()),
                    ("serve", served.link(f"/runs/{path.parent.name}")),
                ):
                    usable, search = map(
                        statistics.median,
                        zip(*(in_browser(browser, address) for _ in range(5)), strict=True),
                    )
                    size = f"{path.stat().st_size / 2**20:.0f} MB"
                    rows.append(
                        [
                            f"{cases:,} x {repeats}",
                            size,
                            where,
                            f"{usable:.1f} s",
                            f"{search:.0f} ms",
                        ]
                    )
    table(
        "A run of 10,000 attempts",
        ["Cases x attempts", "Size", "From", "Usable", "Slowest search"],
        rows,
    )


def get(client, served, path):
    headers = {"authorization": f"Bearer {served.token}"}
    return client.get(served.url + path, headers=headers).raise_for_status()


def first_history(folder, client):
    """The seconds that a case's history takes as the first request to a new server."""
    with serving(folder) as served:
        get(client, served, "/openapi.json")  # It is listening. This reads no run and no template.
        began = time.perf_counter()
        get(client, served, HISTORY)
        return time.perf_counter() - began


def many_runs(folder):
    """Copies of one run of 100 attempts. The page and `runs show` take the oldest."""
    ids = {}
    for count in (10, 1000):
        first = save(folder / f"runs-{count}", 20, 5).parent
        ids[count] = first.name
        for number in range(count - 1):
            shutil.copytree(first, first.with_name(f"{first.name}{number:04}"))
    with (
        serving(folder / "runs-10") as few,
        serving(folder / "runs-1000") as many,
        httpx.Client() as client,
    ):
        servers = {10: few, 1000: many}
        assert "1,000 runs with this case" in get(client, many, HISTORY).text

        def show(count):
            show = [sys.executable, "-m", "agentic_test", "runs", "show", ids[count]]
            subprocess.run(show, cwd=folder / f"runs-{count}", check=True, capture_output=True)

        timings = {}
        for name, work in {
            "`runs show ID`": show,
            "The list": lambda count: get(client, servers[count], "/"),
            "A run's page": lambda count: get(client, servers[count], f"/runs/{ids[count]}"),
            "A case's history": lambda count: get(client, servers[count], HISTORY),
        }.items():
            timings[name] = ratios({n: lambda n=n, work=work: work(n) for n in ids}, seconds=3)
        timings["A case's history, first after the start"] = reported_ratios(
            {n: lambda n=n: first_history(folder / f"runs-{n}", client) for n in ids}, seconds=0
        )
    rows = [
        [name, f"{base * 1000:.0f} ms", f"{ratio[1000]:.1f}"]
        for name, (base, ratio) in timings.items()
    ]
    table("Saved runs", ["", "With 10 runs", "With 1,000, in times that"], rows)


def main(folder):
    large_run(folder)
    many_runs(folder)
