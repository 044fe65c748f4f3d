"""A stale take or an outage is not shown as a failure, and leads to no comparison."""

from click import unstyle
from starlette.testclient import TestClient
from support.command import command, replace_in, report, short
from support.desk import desk_project

from agentic_test import CaseResult, RunReport, Trial
from agentic_test.project.settings import find_project
from agentic_test.reports import terminal
from agentic_test.server.app import create_app


def test_a_stale_run_prints_its_mismatch_once_and_offers_no_comparison(desk):
    desk_project(short("advice", advisory=True))
    command("run")
    fresh = report("run")["id"]
    replace_in("prompt.md", "orders", "parcels")
    stale = RunReport.model_validate(report("run", "--mode", "replay", code=1))

    text = unstyle(terminal.whole(stale))
    assert "STALE  " in text and "FAIL  " not in text
    assert text.count("First difference at") == 1
    assert "Advisory: 1 total, 0 failed, 1 with no result" in text

    app = create_app(find_project(), "token", 1)
    client = TestClient(app, "http://127.0.0.1:1", headers={"authorization": "Bearer token"})
    assert 'href="/compare?a=' in client.get(f"/runs/{fresh}").text
    page = client.get(f"/runs/{stale.id}").text
    assert 'href="/compare' not in page and "has a result to compare" in page


def test_the_outages_of_advisory_cases_are_counted_apart():
    outage = Trial(attempt=1, outcome="error", source="live", thread_id="t")
    cases = [CaseResult(name=name, attempts=[outage], advisory=name == "c") for name in "abc"]
    run = RunReport(name="r", cases=cases)
    text = unstyle(terminal.whole(run))
    assert text.startswith("ERROR  a") and "(2 outages)" in text
    for shown in text, run.to_html():
        assert "2 outages, and 1 outage in advisory cases" in shown
