"""The pages that are files: a run's, and those of the other commands."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect
from support.browser import show
from support.command import command, echo_project, replace_in, report, short, write
from support.desk import HOSTILE, desk_project

from agentic_test import EvalCase, EvalCheck, EvalSuite

pytestmark = pytest.mark.slow


def open_all(page):
    for _ in range(2):  # A large page builds a case's content once it is open.
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        page.evaluate("new Promise(requestAnimationFrame)")


def case(page, name):
    return page.locator(".case").filter(has=page.locator("> summary", has_text=name))


def test_an_attempt_shows_all_that_was_said_and_how_each_tool_was_answered(desk, page, looks_right):
    for execution in ("ran", "replayed"):
        report("run", "--html", "page.html")
        show(page)
        open_all(page)
        tool = case(page, "Tracks").locator(".node > summary", has_text="get_order")
        expect(tool.locator(".tag")).to_have_text(execution)
    expect(case(page, "Mails").locator(".node .tag")).to_have_text("mocked")
    rows = case(page, "Returns").locator(".said, .node")
    expect(rows).to_contain_text(
        [
            "You answer questions about orders.",
            "Return 78",
            "Let me look that up.",
            "not watched",
            "You know the return rules.",
            "May order 78 be returned?",
            "Within thirty days.",
            "It is with DHL.",
        ]
    )
    expect(page.locator(".sub-agent")).to_have_count(3)
    expect(page.locator(".gate")).to_contain_text("3 cases, 95% interval 0.29 to 1.00")
    looks_right("attempts")


def test_a_stale_page_leads_through_its_command_to_a_green_one(desk, page, looks_right):
    report("run", "--repeats", "2")
    replace_in("prompt.md", "orders", "parcels")
    done = command("run", "--repeats", "2", "--html", "page.html")
    show(page)
    cause = page.locator(".cause")
    expect(cause.locator("h3")).to_have_text(
        "3 cases: the system prompt changed at $.messages[0].content"
    )
    assert page.locator("main").inner_text().count("the system prompt changed") == 1
    expect(cause.locator("del, ins")).to_have_text(["orders", "parcels"])
    expect(case(page, "Tracks").locator("> summary")).to_contain_text(
        "needs 2 of 2 (minPassRate 1)"
    )
    looks_right("stale")
    page.get_by_role("button", name="Copy command").click()
    remedy = page.evaluate("navigator.clipboard.readText()")
    assert f"  update: {remedy}\n" in done.stderr and remedy.endswith(" evals/desk.json")
    assert command(*shlex.split(remedy)[1:]).returncode == 0
    report("run", "--repeats", "2", "--html", "page.html", CI="true")
    page.reload()
    expect(page.locator(".gate h2")).to_have_text("Gate: PASS")
    expect(cause).to_have_count(0)


def test_a_crash_leads_with_its_exception_and_traceback(desk, page, looks_right):
    desk_project({"name": "Breaks", "message": "Crash now", "expect": {"contains": "a"}})
    report("run", "--html", "page.html", code=1)
    show(page)
    for leading in (
        page.locator(".cause pre"),
        page.locator(".attempt[open] > pre").filter(visible=True),
    ):
        expect(leading).to_contain_text(["KeyError: 'Crash now'", 'File "desk.py", line'])
    looks_right("crash")


def test_variants_metrics_tags_and_claims(desk, page, looks_right):
    report("run", "--model", "gpt-4o", "--model", "gpt-4o-mini", "--html", "page.html", code=1)
    show(page)
    expect(page.locator(".grid tr").nth(1).locator("th, td")).to_have_text(
        ["Tracks", "PASS 1/1", "FAIL 0/1"]
    )
    plot = page.get_by_role("img", name="Pass rate against cost")
    dear, cheap = (dot.bounding_box() for dot in plot.locator("circle").all())
    assert dear["x"] > cheap["x"] and dear["y"] < cheap["y"]
    expect(
        page.get_by_role("img", name="Distribution of faithful of gpt-4o-mini: 1 from 0.5 to 0.6")
    ).to_be_visible()
    expect(page.get_by_role("img", name="Distribution of Latency")).to_have_count(2)
    expect(page.get_by_role("region", name="Tags of gpt-4o-mini")).to_contain_text("returns")
    claims = page.locator(".claims")
    expect(claims.locator("mark")).to_have_text("It arrives tomorrow.")
    expect(claims.get_by_text('"carrier": "DHL"')).to_be_visible()
    looks_right("variants")
    page.get_by_label("Tag", exact=True).select_option("returns")
    expect(page.locator(".case:visible")).to_have_count(2)
    page.locator(".grid a").first.click()
    expect(case(page, "Tracks [gpt-4o]").locator(".attempt")).to_be_in_viewport()


@pytest.mark.parametrize("size", [3, 450], ids=["small", "large"])
def test_the_address_holds_the_filter_and_the_open_attempt(size, page):
    echo_project([short(f"c{n}", message=f"yes parcel{n}.") for n in range(size)])
    thread = report("run", "--html", "page.html")["cases"][-1]["attempts"][0]["threadId"]
    show(page)
    visible, search = page.locator(".case:visible"), page.get_by_role("searchbox")
    for our_label in ("attempt", "tokens", "pass", "user", "agent", "copy", "success"):
        search.fill(our_label)
        expect(visible).to_have_count(0)
    search.fill(f"PARCEL{size - 1}.")
    visible.locator("> summary").click()
    assert page.url.endswith(f"#thread-{thread}&q=PARCEL{size - 1}.")
    visible.get_by_role("button", name="Copy link").click()
    link = page.evaluate("navigator.clipboard.readText()")
    assert link == f"page.html#thread-{thread}"

    page.get_by_label("Failed only").check()
    expect(visible).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Failed only")).not_to_be_checked()
    page.goto("about:blank")
    page.go_back()
    expect(search).to_have_value(f"PARCEL{size - 1}.")
    expect(visible).to_have_count(1)

    attempt = page.locator(f"#thread-{thread} .said.agent")
    search.fill("nothing has this")
    page.goto(urljoin(page.url, link))
    expect(attempt).to_be_in_viewport()
    show(page, fragment=f"#thread-{thread}&failed=1")
    expect(attempt).to_be_in_viewport()
    show(page, fragment="#thread-0000%22]")
    expect(page.get_by_text("not on this page")).to_be_visible()
    expect(visible).to_have_count(min(size, 100))


def test_a_large_page_shows_more_on_request_and_holds_a_prompt_once(desk, page, monkeypatch):
    monkeypatch.setattr("agentic_test.evals.results.page.MAX_EAGER", 1)
    desk_project(
        *(
            {"name": f"n{n}", "message": f"Say {HOSTILE}", "expect": {"status": "replied"}}
            for n in range(2)
        )
    )
    report("run", "--html", "page.html")
    assert Path("page.html").read_text().count("You answer questions about orders.") == 1
    show(page)
    open_all(page)
    # Five attempts have it, and so has the evidence of `faithful`.
    expect(page.locator("pre", has_text="You answer questions about orders.")).to_have_count(6)
    expect(page.get_by_text(HOSTILE, exact=True)).to_have_count(2)

    suite = EvalSuite(
        "s", [EvalCase.text(str(n), "a", [EvalCheck.succeeded()]) for n in range(150)]
    )
    write("page.html", suite.run(str.upper).to_html())
    show(page)
    page.get_by_role("button", name="Show more (50 left)").click()
    expect(page.locator(".case:visible")).to_have_count(150)


def test_every_page_keeps_text_as_text(desk, server, page, looks_right):
    hostile = {"name": HOSTILE, "message": f"Say {HOSTILE}", "tags": [HOSTILE]}
    desk_project(hostile | {"expect": {"judge": [HOSTILE], "not_contains": "onerror"}})
    write("prompt.md", HOSTILE)
    report("run", "--html", "run.html", code=1)
    report("run", "--model", "gpt-4o-mini", code=1)
    command("compare", "previous", "latest", "--html", "compare.html")
    takes = sorted(Path("cassettes").glob("*/*/take-1.json"))
    command(
        "drift", *takes, "--model", "gpt-4o-mini", "--fail-on", "action", "--html", "drift.html"
    )
    command("cassette", "diff", takes[-1], takes[-2], "--html", "diff.html")
    write("labels.json", [{"text": HOSTILE, "label": "fail"}, {"text": "Go away", "label": "fail"}])
    command("calibrate", "labels.json", "--rubric", "Polite?", "--html", "calibrate.html")
    write("log.json", [[{"role": role, "content": HOSTILE} for role in ("user", "assistant")]])
    write("checks.yaml", "contains: DHL")
    command("score", "log.json", "--checks", "checks.yaml", "--html", "score.html")
    write("prompt.md", f"{HOSTILE}!")
    command("run", "--html", "stale.html")
    for name, says in {
        "run": "Gate: FAIL",
        "compare": "First differing step",
        "drift": "get_order",
        "diff": "Two cassettes compared",
        "calibrate": "false pass",
        "score": "Gated conversations passed",
        "stale": "Stale takes",
    }.items():
        show(page, f"{name}.html")
        looks_right(f"hostile-{name}")
        open_all(page)
        text = page.locator("main").inner_text()
        assert says in text and "w" * 30 in text, name
        assert name == "stale" or "<script>document.title = 1</script>" in text, name
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0), name


@pytest.mark.parametrize("redirection", ["", "--format text", "2>&1"])
@pytest.mark.skipif(sys.platform == "win32", reason="It needs a POSIX shell")
def test_the_page_is_written_although_the_reader_of_the_output_has_left(redirection):
    echo_project([short(f"c{n}", n > 0) for n in range(300)])
    run = f"{shlex.quote(sys.executable)} -m agentic_test run --html page.html {redirection}"
    done = subprocess.run(["bash", "-c", f"set -o pipefail; {run} | head -1"], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (1, False)
    assert "299/300" in Path("page.html").read_text()
    assert json.loads(command("runs", "list", "--json").stdout)[0]["state"] == "failed"
