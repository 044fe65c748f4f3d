"""A browser for the tests of the pages, and `agentic-test serve` in another process."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from playwright.sync_api import sync_playwright

from support import warm

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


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
