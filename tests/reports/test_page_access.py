"""Every page on a phone and with a keyboard, and the links that readers share."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import warm
from support.browser import PHONE, cut_off, serious_findings, show
from support.command import command, echo_project, replace_in, report, short, write
from support.desk import desk_project

pytestmark = pytest.mark.slow

DESKTOP = {"width": 1200, "height": 844}
LONG = "A customer asks twice about an order that was sent to an old address " + "x" * 60
OPEN_ALL = """async () => {
  for (const _ of [1, 2]) {
    for (const one of document.querySelectorAll("details")) one.open = true;
    await new Promise(requestAnimationFrame);
  }
}"""


def focused(page):
    return page.locator(":focus")


def faults_of(page, name):
    """What is wrong with the open page, light on a desktop and dark on a phone."""
    page.evaluate(OPEN_ALL)
    faults = []
    for scheme, size in (("light", DESKTOP), ("dark", PHONE)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(size)
        faults += [f"{name}, {scheme}: cut off: {one}" for one in cut_off(page)]
        faults += [f"{name}, {scheme}: {one}" for one in serious_findings(page)]
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True)
    return faults


def test_the_checkers_find_a_bad_page(page):
    page.set_content('<button></button><p style="width: 600px; color: #eee">Pale</p>')
    found = "\n".join(faults_of(page, "bad"))
    assert "button-name" in found and "color-contrast" in found and "dark: cut off" in found


def test_no_page_has_a_serious_finding_or_is_cut_off(served, page):
    rude = {"name": LONG, "message": "Say Go away", "tags": [LONG], "expect": {"judge": "Polite?"}}
    crashes = {"name": "Breaks", "message": "Crash now", "expect": {"contains": "a"}}
    desk_project(rude, crashes, short("advice", False, advisory=True))
    replace_in("desk.py", '"DHL"', '"DHL, who left it at the front door."')  # Text to plant in.
    first = report("run", "--html", "run.html", code=1)["id"]
    command("faults", "--filter", "Tracks", "--html", "faults.html")
    command("inject", "--filter", "Tracks", "--sample", "2", "--html", "inject.html")
    assert 'id="branch-1"' in Path("inject.html").read_text()
    takes = sorted(Path("cassettes").glob("*/*/take-1.json"))
    command("drift", *takes, "--model", "gpt-4o-mini", "--html", "drift.html")
    command("cassette", "diff", takes[-1], takes[-2], "--html", "diff.html")
    write("labels.json", [{"text": LONG, "label": "fail"}, {"text": "Go away", "label": "fail"}])
    command("calibrate", "labels.json", "--rubric", "Polite?", "--html", "calibration.html")
    second = report("run", "--model", "gpt-4o-mini", code=1)["id"]
    command("run", "--model", "gpt-4o", "--model", "gpt-4o-mini", "--html", "variants.html")
    replace_in("prompt.md", "orders", "parcels.\nBe brief")
    command("run", "--html", "stale.html")

    faults = []
    for name in ("run", "variants", "stale", "drift", "faults", "inject", "calibration", "diff"):
        show(page, f"{name}.html")
        faults += faults_of(page, name)
    assert page.goto(served.url).status == 401
    faults += faults_of(page, "sign-in")
    page.goto(served.link())
    for name, path, status in [
        ("list", "/", 200),
        ("pickers", "/compare", 200),
        ("comparison", f"/compare?a={first}&b={second}", 200),
        ("history", f"/runs/{second}/cases/0/history", 200),
        ("error", "/nowhere", 404),
        ("served", f"/runs/{second}", 200),
    ]:
        assert page.goto(served.url + path).status == status, name
        faults += faults_of(page, name)
    assert faults == []


def test_a_table_that_does_not_fit_names_the_column_of_each_value(served, page):
    report("run")
    page.set_viewport_size(PHONE)
    page.goto(served.link())
    names = page.locator("table th").all_text_contents()
    cells = page.locator("table tr[id] td")
    labels = cells.evaluate_all("all => all.map(one => getComputedStyle(one, ':before').content)")
    assert labels[1:] == [f'"{name}"' for name in names[1:]]
    assert cut_off(page) == []
    page.set_viewport_size(DESKTOP)
    expect(page.get_by_role("columnheader", name="Verdict")).to_be_visible()
    assert cut_off(page) == []


def test_a_phone_shows_the_whole_choice_of_a_picker(served, page):
    first, _ = (report("run")["id"] for _ in range(2))
    page.set_viewport_size(PHONE)
    page.goto(served.link("/compare"))
    picker = page.locator("select[name=b]")
    picker.select_option(first)
    shown = picker.evaluate("one => getComputedStyle(one.parentElement, ':after').content")
    assert first in shown


def test_a_grid_is_one_tab_stop_and_the_search_box_is_near(desk, page):
    command("run", "--model", "gpt-4o", "--model", "gpt-4o-mini", "--html", "page.html")
    show(page)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Skip to the search box")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("searchbox")).to_be_focused()

    show(page)
    stops = []
    while "filter" not in stops:
        page.keyboard.press("Tab")
        stops.append(focused(page).evaluate("one => one.closest('.grid') ? 'grid' : one.id"))
        assert len(stops) < 10
    assert stops.count("grid") == 1

    links = page.locator(".grid a")
    links.first.focus()
    for key, number in [
        ("ArrowUp", 0),
        ("ArrowRight", 1),
        ("ArrowDown", 3),
        ("End", 5),
        ("ArrowUp", 3),
        ("Home", 0),
        ("ArrowDown", 2),
        ("ArrowLeft", 1),
    ]:
        page.keyboard.press(key)
        expect(links.nth(number)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator(".grid :focus")).to_have_count(0)
    page.keyboard.press("Shift+Tab")
    expect(links.nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(focused(page)).to_contain_text("Tracks [gpt-4o-mini]")


def test_a_plot_is_one_tab_stop_and_shows_the_label_of_its_point(served, page):
    for _ in range(3):
        report("run", "--filter", "Mails")
    page.goto(served.link())
    points = page.locator("svg a")
    points.first.focus()
    page.keyboard.press("ArrowRight")
    expect(points.nth(1)).to_be_focused()
    shown = page.locator("figure").evaluate("one => getComputedStyle(one, ':after').content")
    assert shown == f'"{points.nth(1).get_attribute("aria-label")}"'
    page.keyboard.press("Tab")
    expect(page.locator("svg :focus")).to_have_count(0)


def test_focus_follows_show_more(page):
    echo_project([short(f"c{n:03}") for n in range(205)])
    report("run", "--html", "page.html")
    show(page)
    for first in ("c100", "c200"):
        page.get_by_role("button", name="Show more").press("Enter")
        expect(focused(page)).to_contain_text(first)
        expect(focused(page)).to_be_in_viewport()


@pytest.mark.parametrize("eager", [400, 0])
def test_a_link_from_a_file_opens_its_attempt_in_a_copy_elsewhere(page, monkeypatch, eager):
    monkeypatch.setattr("agentic_test.evals.results.page.MAX_EAGER", eager)
    echo_project([short(f"case {n}", message="yes\n" * 30 + "#a-1", repeats=6) for n in range(3)])
    thread = report("run", "--html", "page.html")["cases"][1]["attempts"][4]["threadId"]
    attempt, name = page.locator(f"#thread-{thread}"), page.locator("#case-1 > summary")
    page.set_viewport_size(PHONE)
    show(page, fragment=f"#thread-{thread}")
    attempt.get_by_role("button", name="Copy link").click()
    expect(attempt.get_by_role("button")).to_contain_text("paste it into the page")
    link = page.evaluate("navigator.clipboard.readText()")
    assert link == f"page.html#thread-{thread}"

    Path("downloads").mkdir()
    shutil.move("page.html", "downloads/page (1).html")
    search = page.get_by_role("searchbox")
    for paste in (
        lambda: page.keyboard.press("ControlOrMeta+v"),
        lambda: search.press("ControlOrMeta+v"),
        lambda: search.fill(f"See {link}, please"),
    ):
        show(page, "downloads/page (1).html", "#failed=1")
        paste()
        expect(attempt.locator("> summary")).to_be_focused()
        expect(name).to_be_in_viewport(ratio=0.99)
        above, below = name.bounding_box(), attempt.bounding_box()
        assert -1 < below["y"] - above["y"] - above["height"] < 10
        expect(search).to_have_value("")
    search.fill("page.html#thread-0123456789ab")
    expect(page.get_by_role("alert")).to_contain_text("not on this page")
    search.fill("#a-1")
    expect(search).to_have_value("#a-1")
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("tags", [[], ["orders"]])
def test_an_unknown_tag_in_the_address_says_so(page, tags):
    echo_project([short("a", tags=tags), short("b")])
    report("run", "--html", "page.html")
    show(page, fragment="#tag=<b>odrers")
    expect(page.get_by_role("alert")).to_contain_text('has the tag "<b>odrers"')
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator(".case:visible")).to_have_count(2)
    page.evaluate("fragment => location.hash = fragment", "tag=orders" if tags else "q=yes")
    expect(page.get_by_role("alert")).to_have_count(0)


WAITS = """
import os, time
def reply(message):
    while not os.path.exists(message):
        time.sleep(0.02)
    return "yes"
"""


def test_a_watched_run_sorts_itself_when_it_ends_and_keeps_the_readers_place(served, page):
    late = [short(f"late {n}", n < 29, message="end") for n in range(30)]
    echo_project([short("early", message="evals"), *late], WAITS)
    Path("evals/desk.json").unlink()
    run = warm.command("-m", "agentic_test", "run", "--concurrency", "1")
    with subprocess.Popen(run, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr.readline().startswith(b"PASS")
            page.goto(served.link())
            page.locator("table a").first.click()
            read = page.locator("#case-20")
            read.locator("> summary").click()
            read.evaluate("one => scrollBy(0, one.getBoundingClientRect().top - 300)")
            top = read.bounding_box()["y"]
            write("end", "")
            process.communicate()
        finally:
            process.kill()
    expect(page.locator(".case > summary").first).to_contain_text(re.compile(r"FAIL\s+late 29"))
    expect(read.locator("> summary")).to_be_focused()
    expect(read.locator(".said.agent")).to_be_visible()
    assert abs(read.bounding_box()["y"] - top) < 5
