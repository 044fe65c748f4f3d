"""New and missing cases, "nothing changed", and links that never lead to an error."""

import html
import json
import re
import shutil
from itertools import product
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import PHONE, cut_off, serious_findings, serving
from support.command import ROOT, command, echo_project, report, short, write

SAME = [short("a"), short("b", passes=False)]
ECHO = "def reply(message): return message"


def saved(tests, *flags, agent=ECHO, **variables):
    echo_project(tests, agent)
    return json.loads(command("run", *flags, **variables).stdout)["id"]


def test_new_and_missing_cases_have_their_verdicts_in_every_format():
    a = saved([short("kept"), short("gone")])
    b = saved([short("kept"), short("good"), short("bad", passes=False)])
    done = command("compare", a, b, "--markdown", "c.md", "--html", "c.html")
    assert done.returncode == 0
    for text in (done.stdout, Path("c.md").read_text(), Path("c.html").read_text()):
        rows = "New cases.*bad FAIL.*good PASS.*Missing.cases.*gone PASS"
        assert re.search(rows, " ".join(re.findall(r"\w+", re.sub("<.*?>", " ", text))))
        assert "2 new cases, of which 1 passed" in text and "nothing changed" not in text
    listed = report("compare", a, b, "--json")["unpaired"]
    assert [(case["kind"], case["before"], case["after"]) for case in listed] == [
        ("new", None, "FAIL"),
        ("missing", "PASS", None),
        ("new", None, "PASS"),
    ]


@pytest.mark.parametrize(
    ("tests", "flags", "agent", "is_same"),
    [
        (SAME, [], ECHO, True),
        (SAME[::-1], [], ECHO, True),
        (SAME, [], "def reply(message): return message + '!'", False),
        (SAME, ["--cleanup"], ECHO, False),
        (SAME, ["--min-pass-rate", "0"], ECHO, False),
        (SAME[:1], [], ECHO, False),
        ([*SAME, short("c")], [], ECHO, False),
        ([SAME[0], short("b")], [], ECHO, False),
        ([SAME[0], short("b", expect={"contains": "other"})], [], ECHO, False),
        ([SAME[0], short("b", passes=False, advisory=True)], [], ECHO, False),
    ],
)
def test_it_says_that_nothing_changed_only_if_that_is_so(tests, flags, agent, is_same):
    runs = saved(SAME), saved(tests, *flags, agent=agent)
    assert ("nothing changed" in command("compare", *runs).stdout) == is_same
    assert report("compare", *runs, "--json")["nothingChanged"] == is_same


def test_previous_passes_over_a_filtered_run_and_fails_the_gate_if_there_is_none():
    whole = saved([short("a"), short("zz")])
    saved([short("a"), short("zz")], "--filter", "zz")
    echo_project([short("a", passes=False), short("zz")])
    run = report("run", "--baseline", "previous", code=1)
    assert run["comparison"]["baselineId"] == whole
    saved(SAME)
    assert report("compare", "previous", run["id"], "--json")["baselineId"] == whole
    echo_project([short("other")])
    done = command("run", "--baseline", "previous", "--fail-on-regression")
    assert done.returncode == 1 and "No earlier run" in done.stderr


@pytest.fixture
def runs():
    """A saved run of each kind."""
    ids = {"first": saved(SAME), "again": saved(SAME), "part": saved(SAME[:1], "--cleanup")}
    ids["other"] = saved([short("<b>x</b>")])
    ids["variants"] = saved(SAME, "--model", "one", "--model", "two")
    ids["no result"] = saved(SAME, agent="def reply(_): raise KeyboardInterrupt")
    write("checks.yaml", "expect: {contains: hello}")
    write(
        "log.json", [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    )
    ids["traces"] = report("score", "log.json", "--checks", "checks.yaml")["id"]
    ids["grown"] = saved([short("a"), short("c", passes=False)])
    for id, text in (("1-damaged", "{\n"), ("2-newer", '{"version": 99}\n'), ("3-old", "")):
        write(f".agentic-test/runs/{id}/run.jsonl", text)
        ids[id] = id
    shutil.copy(ROOT / "tests/frozen/run-1.jsonl", ".agentic-test/runs/3-old/run.jsonl")
    # Its summary still lists it as sound.
    ids["cut"] = saved(SAME)
    write(f".agentic-test/runs/{ids['cut']}/run.jsonl", "{\n")
    Path(".agentic-test/runs", ids["cut"], "report.html").unlink()
    return ids


@pytest.mark.slow
def test_no_link_and_no_pair_of_runs_leads_to_an_error(runs):
    with serving() as served, httpx.Client(base_url=served.url, follow_redirects=True) as client:
        client.get(served.link())
        offered = set(re.findall(r'<option value="([^"]+)"', client.get("/compare").text))
        assert offered == set(runs.values())
        waiting = {"/", *(f"/compare?a={a}&b={b}" for a, b in product(offered, repeat=2))}
        pages = {}
        while waiting:
            response = client.get(address := waiting.pop())
            assert response.status_code == 200, address
            pages[address] = response.text
            links = map(html.unescape, re.findall(r'href="(/[^"#]*)', response.text))
            waiting |= set(links) - pages.keys()
    assert "cannot be read" in pages["/runs/1-damaged"]
    for other, reason in {
        "other": "They ran different cases",
        "variants": "They ran different variants",
        "no result": "The second run has no result at all (2 not run)",
        "traces": "Compare runs of one kind",
        "2-newer": "Upgrade agentic-test",
    }.items():
        assert reason in pages[f"/compare?a={runs['first']}&b={runs[other]}"]


@pytest.mark.slow
def test_a_reader_is_led_from_runs_that_cannot_be_compared_to_a_comparison(runs, page, looks_right):
    def check(name):
        looks_right(name)
        page.set_viewport_size(PHONE)
        assert (serious_findings(page), cut_off(page)) == ([], [])

    with serving() as served:
        page.goto(served.link(f"/compare?a={runs['3-old']}&b={runs['again']}"))
        expect(page.locator("h1")).to_have_text("These runs cannot be compared")
        check("not-compared")
        page.get_by_role("link", name="last comparable run").click()
        expect(page.locator(".verdict")).to_contain_text("nothing changed")
        page.get_by_role("link", name="Choose other runs").click()
        expect(page.locator("#run-a")).to_have_value(runs["first"])
        page.locator("#run-b").select_option(runs["grown"])
        check("choose")
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h3")).to_contain_text(["New cases", "Missing cases"])
        check("new-cases")
        page.goto(f"{served.url}/runs/1-damaged")
        check("unreadable")


def test_the_pickers_show_each_verdict_branch_and_commit():
    from agentic_test.reports.store import Store
    from agentic_test.server.comparison_pages import comparison_page
    from agentic_test.server.run_index import RunIndex

    saved(SAME)
    store = Store(Path.cwd())
    for id, branch in ("8", "main"), ("9", "<fix>"):
        run = store.load().model_copy(update={"id": id, "branch": branch, "commit": "abc1234"})
        with store.journal(run) as journal:
            for case in run.cases:
                journal.add(case, case.attempts[0])
    index = RunIndex(store)
    page = comparison_page(store, index, None, None)
    with index.current() as runs:
        runs.close()
    assert "failed · &lt;fix&gt; · abc1234" in page
    assert "No earlier run on the branch &lt;fix&gt;" in page and "Choose a run" in page
