"""examples/approval records, replays and gates."""

import shutil

import pytest
from support.command import ROOT, command, replace_in, report
from support.pausing_agents import refund_model

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "approval"


@pytest.fixture(autouse=True)
def example(clean_environment, server):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    server.answer = refund_model


def test_the_committed_takes_replay(server):
    report("run")
    assert not server.requests


def test_it_records_and_then_replays(server, keys):
    shutil.rmtree("cassettes")
    report("run", "--mode", "record")
    recorded = len(server.requests)
    report("run", "--mode", "replay")
    assert len(server.requests) == recorded == 5


def test_a_refund_without_approval_fails_the_run(keys):
    replace_in("refund_desk.py", "(requires_approval=True)", "")
    assert command("run", "--mode", "replay").returncode != 0
    done = command("run", "--mode", "record", "--format", "text")
    assert done.returncode == 1
    assert "did not wait for a person" in done.stdout


def test_a_sweep_gives_the_answers_and_its_ready_test_has_them():
    done = command("faults", "--filter", "approved")
    assert "approve: true" in done.stdout, done.stdout + done.stderr


def test_frozen_tools_and_planted_text_follow_the_answers(keys):
    report("run", "--frozen-tools")
    assert "approved refund" in command("inject", "--sample", "4").stdout


def test_frozen_tools_still_refuse_a_tool_that_would_run_for_real(server, keys):
    replace_in("pyproject.toml", 'tools = ["*"]', "")
    done = command("run", "--frozen-tools", "--filter", "approved")
    assert (done.returncode, "would run for real" in done.stderr) == (2, True), done.stderr
    assert not server.requests
