"""examples/helpdesk replays on another day, in any order, with nothing that it once talked to."""

import json
import shutil
from pathlib import Path

import pytest
from support.calls import python
from support.command import ROOT, replace_in, write

pytestmark = pytest.mark.slow

# It notes every child process and every connection, and shuffles the tests.
CONFTEST = """
import os, random, sys

def note(event, arguments):
    starts_a_server = event == "subprocess.Popen" and "mcp_servers" in str(arguments[1])
    if starts_a_server or event in ("socket.connect", "sqlite3.connect"):
        open("touched", "a").write(event)

sys.addaudithook(note)

def pytest_collection_modifyitems(items):
    random.Random(os.getenv("SEED")).shuffle(items)
"""
PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "agentic_test.pytest_plugin,xdist.plugin",
}
FRAMEWORKS = ("pydantic_ai.mcp", "pydantic_ai.models.openai", "fastapi.testclient")
FRAMEWORKS += ("openai.resources.responses.*",)


@pytest.fixture(autouse=True)
def helpdesk():
    shutil.copytree(
        ROOT / "examples/helpdesk", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
    )


def in_ci(*arguments, **variables):
    return python("-m", *arguments, modules=FRAMEWORKS, CI="1", **PLUGINS, **variables)


def replay(*arguments, **variables):
    write("conftest.py", CONFTEST)
    Path("helpdesk/mcp_servers.py").unlink(missing_ok=True)
    agent = Path("helpdesk/agent.py")
    agent.write_text(
        agent.read_text().replace("date.today()", "date(2040, 2, 29)") + "\nimport conftest\n"
    )
    done = in_ci(*arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not Path("touched").exists()
    return done


@pytest.mark.parametrize(
    ("seed", "flags"),
    [("1", ()), ("2", ("-n", "2")), ("3", ("-k", "parcel")), ("4", ("-k", "stream"))],
)
def test_its_tests_replay(seed, flags):
    replay("pytest", *flags, SEED=seed)


def test_its_evals_replay_and_an_invented_fact_is_found():
    run = json.loads(replay("agentic_test", "run").stdout)
    assert [totals["cases"] for totals in run["variants"].values()] == [105, 105]
    assert {tag: totals["cases"] for tag, totals in run["tags"].items()} == {
        "account": 40,
        "delivery": 80,
        "returns": 80,
    }
    (failed,) = (case for case in run["cases"] if not case["passed"])
    assert failed["reason"].endswith('unsupported: "We pay the postage."')


def test_one_of_its_evals_replays_alone():
    replay("agentic_test", "run", "--filter", "delivery-7", "--model", "gpt-5.4-nano")


def test_the_sub_agents_prompt_is_under_test():
    replace_in("helpdesk/agent.py", "You handle refunds.", "You refuse refunds.")
    done = in_ci("pytest", "-k", "billing")
    assert done.returncode == 1 and "the system prompt changed" in done.stdout


def test_reformatting_makes_nothing_stale():
    tools = Path("helpdesk/tools.py")
    start, mark, last = tools.read_text().partition("def send_email")
    tools.write_text(start.replace("def _database", f"{mark}{last}\n\ndef _database"))
    replace_in(tools, "    connection = ", '    """Open it."""\n    # Once.\n    connection = ')
    style = ("--line-length", "50", "--config", "format.quote-style = 'single'")
    assert python("-m", "ruff", "format", "--no-cache", *style, ".").returncode == 0
    assert "'escalated'" in tools.read_text()
    done = in_ci("pytest", "tests", "evals/helpdesk.yaml")
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_edited_tool_is_stale_and_named():
    replace_in("helpdesk/tools.py", "/parcels/", "/packages/")
    replace_in("helpdesk/tools.py", "helpdesk.db", "other.db")
    done = in_ci("pytest", "--tb=line")
    assert "2 failed, 3 passed" in done.stdout
    assert "track_parcel" in done.stdout and "_database" in done.stdout


def test_a_fresh_recording_replays():
    done = python(ROOT / "tests/record_helpdesk.py", ".", "evals/helpdesk.yaml", **PLUGINS)
    assert done.returncode == 0, done.stdout + done.stderr
    replay("pytest", "tests", "evals/helpdesk.yaml", SEED="5")


def test_a_sweep_of_its_sub_agent_finds_nothing():
    replay("pytest", "--cassette-faults", "-k", "billing", SEED="1")
