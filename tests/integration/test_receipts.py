"""examples/receipts records, replays and gates."""

import base64
import shutil
from pathlib import Path

import pytest
from support.command import ROOT, command, replace_in, report
from support.receipts import receipt, receipts_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def example():
    ignored = shutil.ignore_patterns(".*")
    shutil.copytree(ROOT / "examples" / "receipts", ".", dirs_exist_ok=True, ignore=ignored)


def sources(run):
    return [attempt["source"] for case in run["cases"] for attempt in case["attempts"]]


def test_its_takes_replay_until_a_photo_changes():
    run = report("run", "--mode", "replay")
    assert (sources(run), len(run["images"])) == (["replayed"] * 4, 3)
    Path("evals/photos/taxi.png").write_bytes(receipt("99.00"))
    done = command("run", "--mode", "replay", "--format", "text")
    assert done.returncode == 1
    assert 'actual:   "(image/png, ' in done.stdout + done.stderr
    assert "attached: taxi.png" in done.stdout and "mask" not in done.stdout + done.stderr


def test_a_sweeps_ready_test_has_the_path_of_each_image():
    replace_in(
        "pyproject.toml", "[tool.agentic-test]", '[tool.agentic-test]\ntools = ["!file_expense"]'
    )
    done = command("faults", "--filter", "large bill")
    assert "- photos/hotel.png" in done.stdout, done.stdout + done.stderr


def test_it_records_each_image_once_and_a_wrong_total_fails_the_gate(server, keys):
    server.answer = receipts_model
    shutil.rmtree("cassettes")
    assert sources(report("run", "--mode", "record")) == ["live"] * 4
    takes = "".join(path.read_text() for path in Path("cassettes").rglob("*.json"))
    for photo in Path("evals/photos").iterdir():
        assert takes.count(base64.b64encode(photo.read_bytes()).decode()) == 1
    assert sources(report("run", "--mode", "replay")) == ["replayed"] * 4
    replace_in("evals/receipts.csv", "31.20", "31.30")
    assert report("run", "--mode", "replay", code=1)["gate"]["gatedFailures"] == 1
