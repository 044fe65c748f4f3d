"""Files as each format version wrote them. They are never rewritten, and must always open."""

import asyncio
import runpy
import shutil
from decimal import Decimal
from pathlib import Path

import httpx
import msgspec
import pytest
from support import frozen_agent
from support.command import ROOT, command, copy_shop, report, write
from support.frozen_agent import Ticket, bill, whole_agent

from agentic_test import (
    CassetteMismatchError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    Judgement,
    cassette_function,
    load_trace,
    use_cassette,
)
from agentic_test.analysis.labels import LabelFile
from agentic_test.api.reading import is_cassette, read_file
from agentic_test.cassette.interactions import FunctionCall, Note
from agentic_test.cassette.storage import file_format, writing
from agentic_test.project.settings import find_project
from agentic_test.reports.journal import read_run

FROZEN = ROOT / "tests" / "frozen"


@pytest.mark.parametrize("name", ["cassette-1.json", "cassette-3.json"])
def test_a_cassette(name):
    trace = load_trace(FROZEN / name)
    assert [call.text for call in trace.calls] == [
        "",
        "Order 1042 has shipped with DHL.",
        *["Hi."] * 3,
    ]
    assert trace.tool_calls[0].result["carrier"] == "DHL"
    kinds = [e.response.body.kind for e in read_file(FROZEN / name).exchanges]
    assert kinds == ["json", "json", "sse", "aws_events", "ndjson"]


def test_a_saved_run_and_its_json_report():
    journal, written = (read_run(FROZEN / name) for name in ("run-1.jsonl", "report-1.json"))
    assert journal.to_dict() == written.to_dict()
    assert (journal.state, journal.score) == ("passed", 8)
    assert journal.trials[0].turns[0].nodes[1].output["result"]["items"][0]["title"] == "Teapot"


def test_eval_files():
    copy_shop()
    shutil.copytree(FROZEN / "evals-1", "frozen")
    assert command("validate", "frozen").stdout == "Valid: 8 cases in 2 files.\n"
    assert report("run", "evals/report.yaml", "--baseline", FROZEN / "report-1.json")["comparison"]


def test_function_calls_replay():
    path = FROZEN / "functions-1.json"
    model = cassette_function(path, live=pytest.fail, mode="replay")
    assert (model("a"), asyncio.run(model("b", n=2))) == (("a", None), {"said": "b"})
    assert [type(item) for item in read_file(path).interactions] == [FunctionCall] * 2


def test_the_notes_of_a_take_replay():
    Path("takes/notes").mkdir(parents=True)
    shutil.copy(FROZEN / "notes-1.json", "takes/notes/take-1.json")
    steps = ["quick", EvalCheck.max_duration(60), "slow", EvalCheck.succeeded()]
    suite = EvalSuite("s", [EvalCase("notes", steps)])
    (trial,) = suite.run(str.upper, cassettes="takes", mode="replay").trials
    assert trial.error.endswith("it timed out when this take was recorded")
    assert [type(item) for item in read_file(FROZEN / "notes-1.json").interactions] == [Note] * 2


@pytest.mark.parametrize(
    "file", sorted(filter(is_cassette, FROZEN.glob("*.json"))), ids=lambda file: file.name
)
def test_a_cassette_loses_nothing_when_it_is_written_as_version_3(file):
    def fields(contents):
        return list(map(msgspec.structs.asdict, contents.interactions)), contents.durations

    text = writing.write(read_file(file))
    assert '"version": 3' in text
    assert repr_of(fields(file_format.read(text.encode(), file))) == repr_of(
        fields(read_file(file))
    )


def repr_of(value):
    return msgspec.json.encode(value, enc_hook=list)


def test_a_cassette_of_version_2_replays():
    with use_cassette(FROZEN / "cassette-2.json", mode="replay", include="*/issues") as cassette:
        answer = httpx.get("http://127.0.0.1:9/issues?key=SHOP-1")
        guardrail = {"x-amzn-bedrock-guardrailidentifier": "g1"}
        httpx.post("http://127.0.0.1:9/model/amazon.titan-embed/invoke", json={}, headers=guardrail)
    cassette.verify_exhausted()
    assert (answer.text, answer.links["next"]["url"]) == ('{"total": 19.90}', "/issues?page=2")


@pytest.mark.parametrize("name", ["whole-agent-2.json", "whole-agent-3.json"])
def test_tools_mcp_and_a_websocket_replay(name):
    options = {"mode": "replay", "tools": "support.frozen_agent:file_claim", "mcp": True}
    with use_cassette(FROZEN / name, **options) as cassette:
        results = whole_agent(port=9)
    cassette.verify_exhausted()
    ticket = Ticket("lost", Decimal("19.90"), b"\xff\xd8")
    assert results == [ticket, "no subject", "counted", "Hello."]


def test_a_fingerprint_still_fits_its_function_and_no_other(monkeypatch):
    def claim():
        tools = "support.frozen_agent:file_claim"
        with use_cassette(FROZEN / "fingerprints-3.json", mode="replay", tools=tools):
            return frozen_agent.file_claim("lost").subject

    assert claim() == "lost"
    write("edited.py", "def file_claim(subject): return None")
    monkeypatch.setattr(frozen_agent, "file_claim", runpy.run_path("edited.py")["file_claim"])
    with pytest.raises(CassetteMismatchError, match="stale"):
        claim()


def test_a_take_replays_with_its_durations():
    Path("takes/s/case").mkdir(parents=True)
    shutil.copy(FROZEN / "take-2.json", "takes/s/case/take-1.json")
    suite = EvalSuite("s", [EvalCase("case", ["a", EvalCheck.succeeded()])])
    (trial,) = suite.run(str.upper, cassettes="takes", mode="replay").trials
    assert trial.passed and trial.latency_ms == read_file(FROZEN / "take-2.json").durations.agent_ms
    assert trial.latency_ms >= 250


def test_labels_are_found_by_their_question_and_calibrate_reads_them():
    write("pyproject.toml", '[tool.agentic-test]\njudge = "bot:judge"')
    write("bot.py", "def judge(rubric, text): return 9 if 'DHL' in text else 2")
    shutil.copy(FROZEN / "labels-1.jsonl", "labels.jsonl")
    asked = Judgement(rubric="Is it polite?", text="Go away.", accepted=True, min_score=7)
    assert LabelFile(find_project()).by_key()[asked.key] is False
    assert "Accuracy: 1.00" in command("calibrate").stdout


def bill_with_mocks(mode, invoice="Ä-7"):
    write(
        "pyproject.toml",
        """
        [tool.agentic-test.nodes]
        bills = {type = "webhook", url = "*/bills"}
        rate = {type = "function", target = "support.frozen_agent:rate"}
        """,
    )
    mocks = {
        "rate": [{"output": {"rate": 1.5, "sources": ["it's", None, True]}}, {"error": "down"}],
        "bills": [{"status": 200, "body": {"invoice": invoice}}, {"noResponse": True}],
    }
    case = EvalCase.text("case", "a", [EvalCheck.answer_contains("Ä-7")], mocks=mocks)
    options = {"cassettes": "takes", "tools": "support.frozen_agent:bill", "mode": mode}
    return EvalSuite("s", [case]).run(lambda text: bill(10), **options).trials[0]


def test_a_take_with_mocked_nodes_inside_a_recorded_tool_replays_until_a_mock_changes():
    Path("takes/s/case").mkdir(parents=True)
    shutil.copy(FROZEN / "mocked-node-2.json", "takes/s/case/take-1.json")
    assert bill_with_mocks("replay").outcome == "passed"
    assert bill_with_mocks("replay", invoice="B-8").outcome == "stale"


def test_references_to_a_file_and_the_calls_inside_a_tool():
    path = FROZEN / "files-and-inner-calls-3.json"
    first, second, tool = (one.request.body.value for one in read_file(path).interactions)
    image = first["messages"][0]["content"][1]
    assert second["messages"][0]["content"][1] == image
    assert image["image_url"]["url"].endswith(tool["image"].replace("-", "+").replace("_", "/"))
    calls = [(call.name, call.result) for call in load_trace(path).tool_calls]
    assert calls == [("file_receipt", "filed"), ("pay", "paid")]


def test_a_saved_run_with_an_image_a_history_and_a_pause():
    (trial,) = read_run(FROZEN / "run-1-with-images.jsonl").trials
    assert trial.attachments[0].data.startswith(b"\x89PNG")
    assert (trial.history[0].content, trial.turns[0].waits_for) == ("Hello.", ["refund"])
    assert trial.checks[0].required
