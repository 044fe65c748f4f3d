"""A stale run shows the whole change, and offers a command for just its stale takes."""

import json
import re
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import PHONE, cut_off, serious_findings, show
from support.command import command, copy_shop, report, write

pytestmark = pytest.mark.slow

AGENT = """\
from pathlib import Path
from openai import OpenAI

client = OpenAI()

def reply(text):
    more = Path("more.txt").read_text() if "odd" in text else ""
    messages = [{"role": "system", "content": Path("prompt.md").read_text()}]
    messages.append({"role": "user", "content": text + more})
    return client.chat.completions.create(model="m", messages=messages).choices[0].message.content
"""


def project(rows, prompt="Help."):
    write("pyproject.toml", '[tool.agentic-test]\nagent = "app:reply"\n')
    write("app.py", AGENT)
    write("prompt.md", prompt)
    write("more.txt", "")
    tests = [
        {"name": f"it's $(row) {n}", "message": f"{tag} {n}", "tags": [tag]}
        | {"expect": {"contains": "said"}}
        for n in range(rows)
        for tag in [("even", "odd")[n % 2]]
    ]
    write("evals/a.json", {"tests": tests})


def offered(done):
    return re.findall(r"  update: agentic-test (.*)", done.stderr)


def live_calls(server, line):
    server.requests.clear()
    done = command(*shlex.split(line))
    assert done.returncode == 0, done.stderr
    return len(server.requests)


def test_every_edit_of_the_shops_prompt_is_shown_and_nothing_else(page, looks_right):
    copy_shop()
    first, rest = Path("shop/prompt.md").read_text().split(" ", 1)
    write("shop/prompt.md", f"{first} really and truly {rest}Sign as\n<b>Ann</b>.\n")
    done = command("run", "--html", "page.html")
    assert "{+really and truly +}" in done.stderr and "[-" not in done.stderr
    assert "{+Sign as\n  | <b>Ann</b>." in done.stderr
    show(page)
    expect(page.locator(".cause del")).to_have_count(0)
    added = page.locator(".cause ins").all_inner_texts()
    assert added == ["really and truly ", "Sign as\n<b>Ann</b>.\n"]
    assert serious_findings(page) == []
    looks_right("edits")
    page.set_viewport_size(PHONE)
    assert cut_off(page) == []


def test_allowed_stale_takes_have_no_verdicts_and_the_gate_does_not_say_pass(page):
    copy_shop()
    write("shop/prompt.md", "Be brief. " + Path("shop/prompt.md").read_text())
    done = command("run", "--allow-stale", "--html", "page.html")
    assert done.returncode == 0 and "Gate: STALE (10 stale cases allowed" in done.stderr
    attempts = [one for case in json.loads(done.stdout)["cases"] for one in case["attempts"]]
    assert {(one["outcome"], len(one["checks"]), one["score"]) for one in attempts} == {
        ("stale", 0, None)
    }
    show(page)
    expect(page.locator(".gate h2")).to_contain_text("Gate: STALE")
    expect(page.locator(".cause ins")).to_have_text(["Be brief. "])


def test_a_long_difference_is_saved_once_and_redacted(server, keys, page):
    project(6, " ".join(f"old{n}" for n in range(6000)))
    report("run")
    secret = "sk-ant-api03-" + "aB3x" * 20
    write("prompt.md", " ".join(f"new{n}" for n in range(6000)) + f" {secret}")
    done = command("run", "--mode", "replay", "--html", "page.html")
    journal = Path(".agentic-test/runs", json.loads(done.stdout)["id"], "run.jsonl").read_text()
    for text in (done.stdout, journal):
        assert text.count("old3000") == 1 and "aB3x" not in text
    show(page)
    expect(page.locator(".cause del")).to_contain_text("old3000")
    cleaned = report("run", "--mode", "replay", "--cleanup", code=1)["id"]
    assert "old3000" not in Path(".agentic-test/runs", cleaned, "run.jsonl").read_text()


def test_a_run_without_saved_differences_still_shows_its_cause(server, keys, page):
    project(1)
    report("run")
    write("prompt.md", "Assist.")
    old = report("run", "--mode", "replay", code=1)
    del old["cases"][0]["attempts"][0]["differences"], old["selection"]
    write("old.json", old)
    command("runs", "show", "old.json", "--html", "page.html")
    done = command("runs", "show", "old.json")
    assert "1 case: the system prompt changed" in done.stdout and "--case=" in done.stdout
    show(page)
    expect(page.locator(".cause")).to_contain_text('recorded: "Help."')


@pytest.mark.parametrize(
    ("flags", "stale"),
    [
        (["--sample=2", "--seed=5"], 2),
        (["--tag=odd"], 3),
        (["--filter=$(row) 4"], 1),
        (["--shard=2/3"], 2),
        (["--tag=odd", "--repeats=2", "--model=a", "--model=b"], 12),
    ],
)
def test_the_command_keeps_to_the_cases_that_ran(server, keys, flags, stale):
    project(6)
    report("run", *flags)
    write("prompt.md", "Assist.")
    done = command("run", "--mode", "replay", *flags)
    (line,) = offered(done)
    assert f"again: agentic-test {line}\n" in done.stderr
    assert live_calls(server, line) == stale
    report("run", "--mode", "replay", *flags)


def test_the_command_after_only_failed_does_not_depend_on_later_runs(server, keys):
    project(4)
    report("run")
    write("prompt.md", "Assist.")
    report("run", "--mode", "replay", "--tag=odd", code=1)
    (line,) = offered(command("run", "--mode", "replay", "--only-failed"))
    report("run", "--mode", "replay", code=1)
    assert live_calls(server, line) == 2


@pytest.mark.parametrize(("rows", "flag"), [(4, "--case="), (60, "--stale-in=")])
def test_each_cause_has_its_own_short_command(server, keys, page, rows, flag):
    project(rows)
    report("run", "--tag=odd")
    write("more.txt", "!")
    lines = offered(command("run", "--mode", "replay", "--html", "page.html"))
    show(page)
    assert page.locator(".command code").all_inner_texts() == [f"agentic-test {x}" for x in lines]
    assert all(flag in line and len(line) < 200 for line in lines)
    assert [live_calls(server, line) for line in lines] == [rows // 2] * 2
    report("run", "--mode", "replay")


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--case=nothing", 'no case is named "nothing"'),
        ("--stale-in=elsewhere:0123abcd", "Run the evals here"),
        ("--stale-in=latest", "holds no such stale case"),
    ],
)
def test_a_command_that_chooses_no_case_is_refused(server, keys, flag, said):
    project(1)
    report("run")
    done = command("run", "--mode", "update", flag)
    assert done.returncode == 2 and said in done.stderr
