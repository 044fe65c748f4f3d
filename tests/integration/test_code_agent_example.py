"""`examples/code_agent` replays, records and gates."""

import shutil
from pathlib import Path

import pytest
from support.code_model import code_model
from support.command import ROOT, command

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def example():
    shutil.copytree(ROOT / "examples" / "code_agent", ".", dirs_exist_ok=True)


def test_the_committed_takes_replay_and_show_the_refund():
    done = command("run", "--mode", "replay", "--format", "text")
    assert done.returncode == 0, done.stdout + done.stderr
    (take,) = Path("cassettes").glob("*/a-delivered*/*.json")
    shown = command("cassette", "show", take).stdout
    assert 'tool issue_refund({"amount": 25, "order": "1043"})' in shown
    assert "2 steps, 2 tool calls" in shown


@pytest.mark.usefixtures("keys")
def test_a_model_that_refunds_unasked_fails_the_gate_live_and_in_replay(server):
    refund = "issue_refund('1043', 25)\nfinal_answer('Order"
    server.answer = lambda request: code_model(request).replace("final_answer('Order", refund)
    shutil.rmtree("cassettes")
    for mode in ("record", "replay"):
        done = command("run", "--mode", mode, "--format", "text")
        assert done.returncode == 1, done.stdout + done.stderr
        assert "expected that issue_refund is not called" in done.stdout
    assert len(server.requests) == 6
