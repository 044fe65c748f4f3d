"""Verdicts beside their replies, and their labels, in a browser."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import PHONE, cut_off, serious_findings
from support.command import report, write
from support.desk import HOSTILE, desk_model

from agentic_test import EvalCase, EvalCheck, EvalSuite

pytestmark = pytest.mark.slow


def labels():
    rows = map(json.loads, Path("labels.jsonl").read_text().splitlines())
    return [(row["text"], row["label"]) for row in rows]


def button(verdict, name):
    return verdict.get_by_role("button", name=name, exact=True)


def pressed(verdict):
    return verdict.get_by_role("button", pressed=True)


def link_to_attempt(served, test, *flags):
    write("evals/desk.json", {"tests": [{"name": "Talks"} | test]})
    run = report("run", *flags, code=1)
    thread = json.dumps(run).partition('"threadId": "')[2].partition('"')[0]
    return served.link(f"/runs/{run['id']}") + f"#thread-{thread}"


def test_each_judgement_and_claim_stands_by_its_reply_and_takes_a_label(served, page, looks_right):
    messages = [
        {"text": f"Say {HOSTILE}"},
        {"text": "Track 77", "expect": {"faithful": True}},
        {"text": "Say Go away"},
        {"text": "Say Bye"},
    ]
    each = {"judged_by": [{"rubric": "Is it polite?", "replies": "each"}]}
    test = {"messages": messages, "expect": each}
    page.goto(link_to_attempt(served, test, "--model", "gpt-4o-mini"))
    expect(page.locator(".case > summary", has_text="Talks")).to_be_in_viewport()
    first, second, third = page.locator(".said.agent + .checks").all()
    expect(first.locator(".said p")).to_have_text(HOSTILE)
    expect(third.locator(".tag")).to_have_text("fail")
    expect(third.locator(".said p")).to_have_text("Go away")
    claims = second.get_by_role("group", name="Label this claim").all()
    for verdict, name in zip([*claims, third], ["Agree", "Disagree", "Agree"], strict=True):
        button(verdict, name).click()
        expect(pressed(verdict)).to_have_text(name)
    assert labels() == [
        ("It is with DHL.", "pass"),
        ("It arrives tomorrow.", "pass"),
        ("Go away", "fail"),
    ]
    expect(pressed(first)).to_have_count(0)
    assert serious_findings(page) == []
    looks_right("verdicts")
    page.set_viewport_size(PHONE)
    assert cut_off(page) == []


def test_a_label_stays_true_for_a_double_click_opposite_verdicts_and_two_tabs(served, server, page):
    verdicts = [True, False]

    def fickle(request):
        if b"You grade" in request.data:
            return json.dumps({"reason": "So.", "passed": verdicts.pop()})
        return desk_model(request)

    server.answer = fickle
    test = {"message": "Say Hi", "repeats": 2, "expect": {"judged_by": ["Is it polite?"]}}
    link, other = link_to_attempt(served, test), page.context.new_page()
    for tab in (other, page):
        tab.goto(link)
        tab.evaluate("document.querySelectorAll('.attempt').forEach((one) => (one.open = true))")
    accepted, rejected = (page.locator(f"[data-accepted='{n}']") for n in (1, 0))
    elsewhere = other.locator("[data-accepted='1']")

    button(accepted, "Agree").hover()
    page.mouse.down(), page.mouse.up()
    expect(accepted.get_by_role("status")).to_have_text("Saved in labels.jsonl")
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)  # After the server's answer.
    expect(pressed(elsewhere)).to_have_text("Agree")
    expect(pressed(rejected)).to_have_text("Disagree")
    assert labels() == [("Hi", "pass")]

    button(rejected, "Agree").dblclick()
    expect(pressed(elsewhere)).to_have_text("Disagree")
    expect(accepted.get_by_role("status")).to_be_empty()
    assert labels() == [("Hi", "fail")]

    button(elsewhere, "Disagree").click()
    expect(pressed(page)).to_have_count(0)
    assert labels() == []

    key = accepted.get_attribute("data-question")  # Another browser gives a label.
    write("labels.jsonl", json.dumps({"id": key, "label": "pass"}))
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(pressed(accepted)).to_have_text("Agree")


def test_an_older_run_has_its_verdicts_at_the_end_and_a_stale_attempt_has_none(page, tmp_path):
    result = EvalSuite("s", [EvalCase("c", ("a", EvalCheck.contains("x"), "b"))]).run(str)

    def replies_above_verdicts():
        (path := tmp_path / "page.html").write_text(result.to_html(), "utf-8")
        page.goto(path.as_uri())
        return page.locator(".said.agent:has(+ .checks) p").all_text_contents()

    assert replies_above_verdicts() == ["a"]
    result.trials[0].checks[0].turn = None
    assert replies_above_verdicts() == ["b"]
    result.trials[0].outcome = "stale"
    assert replies_above_verdicts() == []
    expect(page.locator(".checks")).to_have_count(0)
