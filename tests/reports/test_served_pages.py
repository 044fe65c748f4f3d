"""The pages of `serve`, in a browser."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from support import warm
from support.command import command, echo_project, replace_in, report, short, write
from support.desk import desk_project
from support.loopback import Raw

pytestmark = pytest.mark.slow


def test_two_runs_are_compared_down_to_the_first_differing_step(served, page, looks_right):
    first, _, last = (
        json.loads(command("run", *flags).stdout)["id"]
        for flags in ([], ["--filter", "Mails"], ["--model", "gpt-4o-mini"])
    )
    page.goto(served.link())
    page.get_by_label("Before", exact=False).first.select_option(first)
    page.get_by_role("button", name="Compare").click()
    assert page.url == f"{served.url}/compare?a={first}&b={last}"
    expect(page.locator("h3")).to_contain_text(["Totals", "Changed cases", "Attempts side by side"])
    text = page.locator("main").inner_text()
    assert re.search(rf"Against run {first} \(\d{{4}}-\d\d-\d\d \d\d:\d\d UTC\)", text)
    assert "previous" not in text
    before, after = page.locator(".pair[open]").first.locator(".differs").all()
    expect(before).to_contain_text('"order": "77"')
    expect(after).to_contain_text('"order": "0"')
    assert before.bounding_box()["x"] + 300 < after.bounding_box()["x"]
    looks_right("compare")

    page.get_by_role("link", name=last).click()
    page.get_by_role("link", name="Compare with the one before").click()
    expect(page.locator(".verdict")).to_contain_text("over 3 gated cases,")
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("link", name=f"Compare with the one before: {last}").click()
    expect(page.locator(".verdict")).to_contain_text("over 3 gated cases,")


@pytest.mark.parametrize("way", ["token", "pasted link", "this tab", "another tab"])
def test_a_browser_signs_in_and_goes_on_to_where_it_was_headed(way, served, page):
    run = report("run")
    thread = run["cases"][2]["attempts"][0]["threadId"]
    address = f"{served.url}/runs/{run['id']}#thread-{thread}"
    assert page.goto(address).status == 401
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not this server's token")
    if way in ("token", "pasted link"):
        page.get_by_label("Token").fill(served.token if way == "token" else served.link())
        page.keyboard.press("Enter")
    else:
        (page if way == "this tab" else page.context.new_page()).goto(served.link())
    expect(page.locator(f"#thread-{thread} .said.agent")).to_be_visible()
    assert page.url == address


def test_a_token_in_the_address_and_a_link_on_another_site_both_work(served, server, page):
    id = report("run")["id"]
    path = f"/runs/{id}"
    links = f'<a href="{served.link(path)}#q=Mail">a</a> <a href="{served.url}{path}">b</a>'
    server.answer = lambda _: Raw(links.encode(), "text/html")
    for name, visible in (("a", 1), ("b", 3)):
        page.goto(server.url.replace("127.0.0.1", "localhost"))
        page.get_by_role("link", name=name).click()
        expect(page.locator(".case:visible")).to_have_count(visible)
        assert "token" not in page.url


def test_the_cookie_opens_no_part_of_the_api(served):
    id = report("run")["id"]
    with httpx.Client(base_url=served.url, headers={"accept": "text/html"}) as client:
        redirect = client.get(served.link("//other.invalid/"))
        assert redirect.headers["location"] == "/other.invalid/"
        assert served.token not in redirect.headers["set-cookie"]
        session = {"authorization": f"Bearer {next(iter(client.cookies.values()))}"}
        label = {"thread": "a", "check": 0, "agree": True}
        own, other = {"origin": served.url}, {"origin": "http://127.0.0.1:9"}
        for status, method, path, headers in [
            (401, "GET", "/openapi.json", own),
            (401, "GET", f"/openapi.json?token={served.token}", own),
            (401, "GET", "/agents/a/eval-mock-baseline", session),
            (401, "DELETE", "/test-conversations", own),
            (401, "POST", f"/runs/{id}/labels", {}),
            (403, "POST", f"/runs/{id}/labels", other),
            (403, "POST", f"/runs/{id}/labels", {"origin": "null"}),
            (404, "POST", f"/runs/{id}/labels", own),
        ]:
            answer = client.request(method, path, headers=headers, json=label)
            assert (answer.status_code, "error" in answer.json()) == (status, True), path
        assert client.get(served.link(), headers={"host": "other.invalid"}).status_code == 403


def test_labels_go_to_a_file_that_calibrate_reads(served, page, looks_right):
    scored = {"judge": [{"rubric": "Is it polite?", "min_score": 9}]}
    desk_project({"name": "Rude", "message": "Say Go away", "expect": scored})
    id = report("run", code=1)["id"]
    write("labels.jsonl", '{"text": "Hello", "label": "pass", "rubric": "Polite?"}\r\n')
    page.goto(served.link(f"/runs/{id}"))
    page.get_by_text("Tracks").click()
    rude, tracks = page.get_by_role("group", name="Label this verdict").all()
    for verdict, name in ((rude, "Disagree"), (rude, "Agree"), (tracks, "Disagree")):
        verdict.get_by_role("button", name=name, exact=True).click()
        expect(verdict.get_by_role("button", pressed=True)).to_have_text(name)
    looks_right("labels")
    rows = [json.loads(line) for line in Path("labels.jsonl").read_text().splitlines()]
    assert [(row["text"], row["label"], row.get("min_score")) for row in rows] == [
        ("Hello", "pass", None),
        ("User: Say Go away\n\nAgent: Go away", "fail", 9),
        ("User: Track 77\n\nAgent: It is with DHL.", "fail", None),
    ]
    output = command("calibrate").stdout
    assert "Rows: 3\n" in output and "False passes: 1\n" in output

    page.reload()
    page.get_by_role("button", name="Disagree", pressed=True).click()
    expect(page.get_by_text("Removed from labels.jsonl")).to_be_visible()
    assert len(Path("labels.jsonl").read_text().splitlines()) == 2
    write("labels.jsonl", "<<<<<<< ours\n")
    rude.get_by_role("button", name="Disagree").click()
    expect(rude.get_by_role("status")).to_contain_text("Not saved. labels.jsonl, line 1")
    assert Path("labels.jsonl").read_text() == "<<<<<<< ours\n"


def test_the_list_tells_runs_apart_and_counts_as_their_pages_do(served, page, looks_right):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "a"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    desk_project(short("advice", False, advisory=True))
    for flags in (["evals"], ["--tag", "orders"], ["--model", "gpt-4o-mini"]):
        command("run", *flags)
    replace_in("prompt.md", "orders", "parcels")
    command("run")
    page.goto(served.link())
    expect(page.locator("h1")).to_contain_text(Path.cwd().name)
    rows = page.locator(".runs tr[id]")
    expect(rows.locator("td:nth-child(2)")).to_have_text(
        ["stale", "failed", "passed partial", "passed"]
    )
    colours = rows.locator(".tag:first-child").evaluate_all(
        "all => all.map(t => getComputedStyle(t).color)"
    )
    assert len(set(colours)) == 4
    expect(rows.first).to_contain_text(re.compile(rf"\d{{4}}-\d\d-\d\d.*{commit}", re.S))
    looks_right("list")
    expect(page.locator("svg a")).to_have_count(3)  # The stale run measured nothing.
    for number in range(3):
        listed = rows.nth(3 - number).locator("td:nth-child(3)").inner_text().split()[0]
        page.locator("svg a").nth(number).click()
        expect(page.locator(".figures dd").first).to_have_text(listed)
        page.get_by_role("link", name="All runs").click()


def test_errors_are_pages(served, page):
    Path("evals/desk.json").unlink()
    echo_project([short("a")])
    first = report("run")["id"]
    echo_project([short("b")])
    second = report("run")["id"]
    write(".agentic-test/runs/1-damaged/run.jsonl", "{\n")
    page.goto(served.link())
    expect(page.locator(".runs").get_by_text("unreadable")).to_be_visible()
    for status, path, says in [
        (404, "/nowhere", "no page at this address"),
        (404, "/runs/latest", "no such run"),
        (404, "/?page=2", "only the pages 1 to 1"),
        (404, f"/compare?a=../x&b={first}", "no such run"),
        (200, "/runs/1-damaged", "damaged"),
        (200, f"/compare?a={first}&b={second}", "no case with a result in common"),
    ]:
        assert page.goto(served.url + path).status == status
        expect(page.locator("main")).to_contain_text(says)
        expect(page.get_by_role("link", name="All runs")).to_be_visible()


WAITS = """
import os, time
def reply(message):
    while not os.path.exists(message):
        time.sleep(0.02)
    return "yes"
"""


def test_live_updates_keep_the_readers_place_and_stop_with_the_run(served, page):
    tests = [short(f"step {n}", message=f"go{n}") for n in range(4)]
    echo_project([*tests, short("other", message="go3")], WAITS)
    Path("evals/desk.json").unlink()
    write("go0", "")
    run = warm.command("-m", "agentic_test", "run", "--concurrency", "1")
    with subprocess.Popen(run, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr.readline().startswith(b"PASS")
            assert "WAITING  evals/a.json › step 1" in command("runs", "show").stdout
            page.goto(served.link())
            page.locator(".runs a").first.click()
            page.get_by_role("searchbox").fill("step")
            tags = page.locator(".case:visible > summary .tag")
            expect(tags).to_have_text([*["WAITING"] * 3, "PASS"])
            expect(page.locator(".gate")).not_to_contain_text(re.compile("fail", re.I))
            page.get_by_text("step 1").click()
            write("go1", "")
            expect(page.locator("#case-1 .said.agent")).to_be_visible()
            expect(page.locator("#case-1 > summary")).to_be_focused()
            expect(tags).to_have_text(["PASS", "WAITING", "WAITING", "PASS"])
        finally:
            process.kill()
    expect(tags).to_have_text(["NOT RUN", "NOT RUN", "PASS", "PASS"])
    expect(page.locator(".gate li")).to_have_text(
        ["the run was interrupted", "3 of 5 gated cases did not run"]
    )
    expect(page.get_by_role("searchbox")).to_have_value("step")
    assert "Test Suites: 2 passed, 0 failed, 3 not run, 5 total" in command("runs", "show").stdout
    requests = []
    page.on("request", requests.append)
    page.wait_for_timeout(2500)
    assert requests == []
