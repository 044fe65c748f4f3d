import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.command import command, copy_shop, replace_in
from support.scripted import shop_model

HOSTILE = "</p><script>document.title = 1</script><img src=x onerror=alert(1)>" + "w" * 300


@pytest.mark.slow
def test_the_page_works_in_a_browser(server, keys, monkeypatch, browser):
    """SCREENSHOTS=folder keeps a picture of each size and colour scheme."""
    Path("shop").mkdir()
    monkeypatch.chdir("shop")
    copy_shop()
    server.answer = shop_model
    command("run"), command("run")
    replace_in("shop/prompt.md", ", and name its carrier.", ".")
    server.answer = lambda r: (
        HOSTILE if b"talk to a person" in r.data and b"501" in r.data else shop_model(r)
    )
    output = command("run", "--mode", "update").stderr
    link = re.search(r"file:\S+", output)[0]
    backgrounds = set()
    for scheme, width in [(s, w) for s in ("light", "dark") for w in (360, 1100)]:
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 860})
        problems = []
        page.on("console", problems.append)
        page.on("request", lambda r, seen=problems: r.url.startswith("file:") or seen.append(r))
        page.goto(link.partition("#")[0])
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{scheme}-{width}.png"))
        expect(page.locator(".gate h2")).to_have_text("Gate: FAIL")
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        expect(page.get_by_text(HOSTILE, exact=True)).to_be_visible()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (page.title().endswith("failed"), problems) == (True, [])
    assert len(backgrounds) == 2

    page.reload()
    page.keyboard.press("Tab"), page.keyboard.press("Enter")  # It skips to the search box.
    page.keyboard.type("rejected invoice")
    case = page.locator(".case:visible")
    expect(case).to_have_count(1)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(case.get_by_text("mocked").first).to_be_visible()
    expect(case.get_by_text("It does what the rubric asks.").first).to_be_visible()
    expect(case.get_by_role("img", name="Score").locator("circle")).to_have_count(3)

    page.goto("about:blank"), page.goto(link)
    expect(page.locator(":target .said.agent").last).to_be_in_viewport()
    page.get_by_label("Failed only").check()
    expect(page.locator(".case:visible")).to_have_count(2)
