"""Installed as users install it, into an environment that has only our own dependencies."""

import os
import subprocess
import sys
from pathlib import Path

import certifi
import pytest
from support.command import ROOT

# Read at import, before the tests replace it with a file of one certificate. pip needs them all.
ALL_CERTIFICATES = os.environ.get("SSL_CERT_FILE") or certifi.where()
SCRIPT = """
import os, pkgutil, httpx, agentic_test
need_more = (".adapters.", ".mcp.session", "__main__", "_test.server.")
for module in pkgutil.walk_packages(agentic_test.__path__, "agentic_test."):
    if not any(part in module.name for part in need_more):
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


def packages():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True)
    yield from Path.cwd().glob("*.whl")
    if (ROOT / ".git").exists():
        yield f"git+{ROOT.as_uri()}"


@pytest.mark.slow
def test_it_installs_from_a_wheel_and_from_git_then_records_and_replays(server, monkeypatch):
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    scripts = Path("fresh/bin").resolve()
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", scripts / "python"]
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for number, package in enumerate(list(packages())):
        if number:
            run(*pip, "uninstall", "--yes", "agentic-cassette")
        with monkeypatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", ALL_CERTIFICATES)
            run(*pip, "install", "--no-compile", package)
        Path(f"project{number}").mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(f"project{number}")
            assert [run(scripts / "python", "-c", SCRIPT) for _ in range(2)] == [
                "You said: a\n"
            ] * 2
            assert len(server.requests) == number + 1
            run(scripts / "agentic-test", "init")
            assert "Gate: PASS" in run(scripts / "agentic-test", "run", "--format", "text")
    assert server.requests, "no package was built"
