"""A finished run's page that has lost its server, in a browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import serious_findings
from support.command import report
from support.desk import desk_project

pytestmark = pytest.mark.slow


def test_a_label_that_cannot_reach_the_server_says_so_in_view(served, page):
    scored = {"judge": [{"rubric": "Is it polite?", "min_score": 9}]}
    desk_project({"name": "Rude", "message": "Say Go away", "expect": scored})
    page.set_viewport_size({"width": 390, "height": 500})
    page.goto(served.link(f"/runs/{report('run', code=1)['id']}"))
    note, agree = page.locator("#offline"), page.get_by_role("button", name="Agree", exact=True)

    page.context.set_offline(True)
    agree.first.click()
    expect(note).to_contain_text("labels cannot be saved")
    page.evaluate("scrollTo(0, 0)")
    expect(note).to_be_in_viewport()
    assert not serious_findings(page)
    assert not Path("labels.jsonl").exists()

    page.context.set_offline(False)
    agree.first.click()
    expect(page.get_by_text("Saved in labels.jsonl")).to_be_visible()
    expect(note).to_be_empty()

    # A server that takes the request and then hangs.
    page.clock.install()
    page.route("**/labels", lambda route: None)
    with page.expect_request("**/labels"):
        agree.first.click()
    page.clock.fast_forward(11_000)
    expect(note).to_contain_text("labels cannot be saved")
