"""A run's page and its summaries lead with what went wrong, and do not round it away."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from support.browser import PHONE, cut_off, serious_findings, show
from support.command import command, echo_project, short

from agentic_test import CaseResult, EvalReport, Trial
from agentic_test.evals.results.records import TurnRecord
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.reports.run_report import RunReport
from agentic_test.text import figure


def case(name, outcome="passed", *, tags=(), advisory=False, variant=None, **more):
    turns = [TurnRecord(message="Hello", reply="Hi", status="success")]
    thread = f"{name}-{variant}"
    attempt = Trial(
        attempt=1, outcome=outcome, source="live", thread_id=thread, turns=turns, **more
    )
    return CaseResult(name=name, tags=tags, advisory=advisory, variant=variant, attempts=[attempt])


def show_cases(page, cases):
    Path("page.html").write_text(EvalReport(name="Shop", cases=cases).to_html(), "utf-8")
    show(page)


def listed(page):
    return page.locator(".case:visible > summary .name")


@given(st.integers(1, 10**7), st.integers(1, 10**7), st.sampled_from([".2f", "+.2f", ".0%"]))
def test_some_never_reads_as_none_or_all(passed, failed, form):
    for share in (passed / (passed + failed), -passed / (passed + failed)):
        text = figure(share, form)
        shown = float(text.removesuffix("%")) / (100 if "%" in form else 1)
        assert 0 < abs(shown) < 1
        assert shown == pytest.approx(share, abs=0.00501)


def test_a_figure_has_no_more_digits_than_it_needs():
    numbers = (209 / 210, 1 / 300, 2 / 3, 0, 1, sum([0.1] * 10), 7.999, None)
    assert " ".join(map(figure, numbers)) == "0.995 0.003 0.67 0.00 1.00 1.00 8.00 -"
    assert figure(209 / 210, ".0%") == "99.5%"


def test_the_terminal_and_markdown_list_the_worst_tag_first():
    tests = [short("one", tags=["able", "half"]), short("two", False, tags=["half", "zero"])]
    echo_project(tests)
    done = command("run", GITHUB_STEP_SUMMARY="summary.md")
    for text in (done.stderr, Path("summary.md").read_text("utf-8")):
        assert re.findall(r"(?m)^(?:\| )?(able|half|zero) ", text) == ["zero", "half", "able"]


@pytest.mark.slow
def test_a_tag_leads_to_its_failing_cases_under_its_variant(page):
    odd = 'z&q=<b>"#1"'
    cases = [
        one
        for variant in ("big", "big-mini")
        for one in (
            case("fine", tags=["able", odd], variant=variant),
            case("wrong", "failed", tags=[odd], variant=variant),
            case("down", "error", tags=["out"], variant=variant),
        )
    ]
    show_cases(page, cases)
    links = page.locator("h3:text-is('Tags of big') + * a")
    expect(links).to_have_text(["out", odd, "able"])
    for link, name in zip(links.all(), ("down", "wrong", "fine"), strict=True):
        link.click()
        expect(listed(page)).to_contain_text([f"{name} [big]"])
        expect(listed(page)).to_have_count(1)
        expect(listed(page)).to_be_in_viewport()


@pytest.mark.slow
def test_the_card_names_what_the_gate_does_not_count(page, looks_right):
    cases = [case(f"fine{n}", tags=["orders"]) for n in range(209)]
    cases += [case("wrong", "failed", tags=["orders", "refunds"])]
    cases += [case("tone", "failed", advisory=True), case("style", advisory=True)]
    cases += [case(f"down{n}", "error", error="503 from the provider") for n in range(7)]
    show_cases(page, cases)
    card = page.locator(".gate")
    expect(card).to_contain_text("Pass rate0.995")
    expect(card.get_by_role("link")).to_have_text(
        ["tone", *(f"down{n}" for n in range(5)), "2 more"]
    )
    card.get_by_role("link", name="tone").click()
    expect(page.locator("#thread-tone-None")).to_be_in_viewport()
    card.get_by_role("link", name="2 more").click()
    expect(listed(page)).to_contain_text([f"down{n}" for n in range(7)])
    expect(listed(page)).to_have_count(7)
    assert serious_findings(page) == []
    looks_right("card")
    page.set_viewport_size(PHONE)
    assert cut_off(page) == []


@pytest.mark.slow
def test_search_finds_checks_and_errors(page):
    held = CheckResult(description="the refund is polite", passed=True, reason="it held")
    broke = CheckResult(description="no promise", passed=False, reason="it names a Tuesday")
    cases = [case("a", checks=[held]), case("b", "failed", checks=[broke])]
    cases += [case("c", "error", error="503 overloaded"), case("d", "failed", error="timed out")]
    cases += [case("e", "stale", cause="the tools changed", error="Record it again")]
    show_cases(page, cases)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("searchbox")).to_be_focused()
    wanted = {"polite": "a", "promise": "b", "tuesday": "b", "503": "c", "timed out": "d"}
    for words, names in (wanted | {"tools changed": "e", "held": "", "record": ""}).items():
        page.get_by_role("searchbox").fill(words)
        expect(listed(page)).to_have_text(list(names))


@pytest.mark.slow
def test_histograms_side_by_side_share_both_axes(page, looks_right):
    cases = [case(f"c{n}", variant="quick", latency_ms=100) for n in range(4)]
    cases += [case(f"c{n}", variant="slow", latency_ms=500 + 500 * (n % 2)) for n in range(4)]
    show_cases(page, cases)
    quick, slow = page.get_by_role("img", name="Distribution of Latency").all()
    for plot in (quick, slow):
        expect(plot.locator("text")).to_have_text(["4", "0", "0 ms", "1.00 s"])
    tall, half = (plot.locator("rect").first.bounding_box()["height"] for plot in (quick, slow))
    assert tall == pytest.approx(2 * half, abs=1)
    looks_right("histograms")


@pytest.mark.slow
def test_a_large_grid_is_one_tab_stop_before_the_search_box(page):
    show_cases(page, [case(f"c{n}", variant=v, tags=[f"t{n}"]) for v in "ab" for n in range(50)])
    for _ in range(8):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "filter":
            break
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_the_heading_names_the_branch():
    run = RunReport(name="Shop", cases=[case("a")], branch="fix/<b>", commit="abc1234")
    assert "branch fix/&lt;b&gt; · commit abc1234" in run.to_html()


def test_the_card_is_not_green_when_stale_takes_were_allowed():
    run = RunReport(name="Shop", cases=[case("a", "stale", stale_allowed=True), case("b")])
    assert run.gate.passed
    assert 'class="gate stale"' in run.to_html()
