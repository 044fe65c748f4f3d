"""A browser for the tests of the pages, and `agentic-test serve` in another process."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from playwright.sync_api import sync_playwright

from support import warm

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
AXE = Path(__file__).parents[1] / "node" / "node_modules" / "axe-core" / "axe.min.js"
PHONE = {"width": 390, "height": 844}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


def serious_findings(page):
    """What axe-core rates as serious or critical on the page as it is now, as lines of text."""
    if not AXE.exists():
        pytest.skip("axe-core is not installed in tests/node. scripts/setup installs it.")
    # The page's security policy would refuse a script element, but does not apply to `evaluate`.
    if not page.evaluate("'axe' in window"):
        page.evaluate(f"() => {{ {AXE.read_text('utf-8')} }}")
    violations = page.evaluate(
        "axe.run({ resultTypes: ['violations'], preload: false }).then((all) => all.violations)"
    )
    return [
        f"{violation['id']}: {node['html'][:200]}: {node['failureSummary']}"
        for violation in violations
        for node in violation["nodes"]
        if node["impact"] in ("serious", "critical")
    ]


def show(page, name="page.html", fragment=""):
    page.goto("about:blank")
    page.goto(Path(name).resolve().as_uri() + fragment)


def cut_off(page):
    """The visible elements that reach past the left or the right edge of the window."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate(
        """() => [...document.body.querySelectorAll("*")]
          .filter((one) => {
            const { left, right, width } = one.getBoundingClientRect();
            const edge = document.documentElement.clientWidth;
            return width > 1 && (left < -1 || right > edge + 1) && one.checkVisibility();
          })
          .map((one) => one.outerHTML.slice(0, 200))"""
    )


class Served(NamedTuple):
    url: str
    token: str

    def link(self, path="/"):
        return f"{self.url}{path}{'&' if '?' in path else '?'}token={self.token}"


@contextmanager
def serving(folder="."):
    serve = warm.command("-m", "agentic_test", "serve", "--port", "0")
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
        try:
            yield Served(*re.search(r"(http\S+)/\?token=(\S+)", process.stdout.readline()).groups())
        finally:
            process.kill()
