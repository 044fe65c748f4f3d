"""Installed as users install it, into an environment that has only our own dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.command import ROOT

SCRIPT = """
import os, pkgutil, httpx, agentic_test
for module in pkgutil.walk_packages(agentic_test.__path__, "agentic_test."):
    if not any(part in module.name for part in (".adapters.", "__main__", "_test.server.")):
        __import__(module.name)  # None may need a package that we do not depend on.
assert "site-packages" in agentic_test.__file__
with agentic_test.use_cassette("a.json"):
    url = os.environ["OPENAI_BASE_URL"] + "/responses"
    answer = httpx.post(url, json={"model": "m", "input": "a"}).json()
    print(answer["output"][0]["content"][0]["text"])
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_records_and_replays_outside_the_checkout(source, server):
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
            cwd=ROOT,
            check=True,
        )
        (package,) = Path().glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "fresh")
    run("fresh/bin/pip", "install", "--quiet", package)
    assert [run("fresh/bin/python", "-c", SCRIPT) for _ in range(2)] == ["You said: a\n"] * 2
    assert len(server.requests) == 1
    run("fresh/bin/agentic-test", "init")
    assert "Gate: PASS" in run("fresh/bin/agentic-test", "run", "--format", "text")
