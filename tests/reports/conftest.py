import os
from pathlib import Path

import pytest
from support.browser import CHROMIUM, chromium, serving
from support.desk import desk_model, desk_project


@pytest.fixture(scope="module")
def browser():
    # Playwright runs an event loop in this thread, so it must end before any async test begins.
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab that fails its test after an error in the script or a blocked resource."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    tab, problems = context.new_page(), []
    tab.set_default_timeout(15_000)
    tab.on("pageerror", problems.append)
    tab.on("dialog", problems.append)
    tab.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
    yield tab
    context.close()
    assert problems == []


@pytest.fixture
def looks_right(page):
    """Checks the page's width in each scheme. SCREENSHOTS=folder keeps a picture of each."""

    def check(name):
        for scheme, width in (("light", 1100), ("dark", 360)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 860})
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{name}-{scheme}.png"), full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width

    return check


@pytest.fixture
def desk(server, keys):
    server.answer = desk_model
    desk_project()


@pytest.fixture
def served(desk):
    with serving() as running:
        yield running
