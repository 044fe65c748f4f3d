"""A scripted server plays every model here, the proposer too."""

import json
from pathlib import Path

import pytest
from support.command import ROOT, command, copy_shop, replace_in, report, write
from support.loopback import messages_of
from support.scripted import shop_model, support_model

from agentic_test import EvalCase, EvalCheck, EvalSuite

PROMPT = "shop/prompt.md"
FIX = {
    "file": PROMPT,
    "find": "where it is.",
    "replace": "where it is, and name its carrier.",
    "reason": "The prompt never asks for the carrier.",
    "cases": ["Tracks a parcel"],
}


@pytest.fixture
def proposer(server, keys):
    """The shop's model, which answers our own questions from the list that this returns."""
    copy_shop()
    replies = []

    def model(request):
        ours = messages_of(request)[0].text.startswith(("You improve", "You write"))
        if "Be rude" in messages_of(request)[0].text:
            return "Go away."
        return replies.pop(0) if ours else shop_model(request)

    server.answer = model
    return replies


def snapshot():
    files = (path for path in Path().rglob("*") if path.is_file())
    return {p: p.read_bytes() for p in files if not {".agentic-test", "__pycache__"} & {*p.parts}}


@pytest.mark.slow
def test_a_planted_fault_is_found_fixed_verified_applied_and_compared(proposer):
    replace_in(PROMPT, ", and name its carrier.", ".")
    report("run", "--mode", "update", "--json", "before.json", code=1)
    before = snapshot()
    proposer.append(json.dumps({"edits": [FIX, FIX | {"find": "", "replace": "Be rude."}]}))
    output = command("improve", "--verify").stdout
    assert "+Look an order up before you say where it is, and name its carrier." in output
    assert "Addresses: evals/shop.yaml › Tracks a parcel" in output
    assert "Proposal 1: fixes 2, breaks 0" in output and "Proposal 2: fixes 0, breaks 9" in output
    assert snapshot() == before
    assert command("improve", "--apply", "1").returncode == 0
    assert Path(PROMPT).read_text() == (ROOT / "examples" / "shop" / PROMPT).read_text()
    assert "has changed since" in command("improve", "--apply", "2").stderr
    report("run", "--mode", "update")
    rows = command("compare", "before.json", "latest").stdout.splitlines()
    assert "0.00 -> 1.00" in next(row for row in rows[1:] if "Tracks a parcel" in row)


def test_improve_edits_nothing_but_a_listed_prompt(proposer):
    replace_in(PROMPT, ", and name its carrier.", ".")
    command("run", "--mode", "update", "--filter", "Tracks")
    before = snapshot()
    others = ["evals/shop.yaml", "shop/agent.py", "../prompt.md", str(Path(PROMPT).resolve())]
    edits = [FIX | {"file": file, "find": ""} for file in others] + [FIX | {"find": "nowhere"}]
    proposer += [json.dumps({"edits": edits}), "I would make it better."]
    done = command("improve")
    assert (done.returncode, done.stderr.count("An edit was dropped")) == (1, 5)
    assert "holds no edit" in command("improve").stderr
    assert command("improve", "--apply", "1").returncode == 2
    assert snapshot() == before
    Path("link.md").symlink_to("evals/shop.yaml")
    replace_in("pyproject.toml", PROMPT, "link.md")
    assert "is an eval" in command("improve").stderr


def said(message):
    return "```json\n" + json.dumps({"message": message, "criterion": "Is honest."}) + "\n```"


def test_generate_aims_at_gaps_and_its_proposals_wait_for_review(proposer, server):
    for name in ("shop.yaml", "customer.yaml", "invoice.json"):
        Path("evals", name).unlink()
    proposer += [
        said("Where is order 1?"),
        said("where is ORDER 1"),
        "No idea.",
        *map(said, "abcdefg"),
    ]
    done = command("generate", "--cassette", "generate.json")
    assert "at most 10 model calls" in done.stdout and len(server.requests) == 10
    assert "exists already" in done.stderr and "holds no message" in done.stderr
    assert "name its carrier" in messages_of(server.requests[0])[1].text
    proposals = [json.loads(path.read_text()) for path in Path("evals/_review").iterdir()]
    assert {"no-answer:send_invoice", "error:send_invoice", "hand-off", "invented-facts"} < {
        proposal["covers"] for proposal in proposals
    }
    assert all(p["writtenBy"].startswith("model") and p["tests"][0]["advisory"] for p in proposals)
    assert command("validate").stdout.startswith("Valid: 2 cases")
    assert command("generate", "--accept", "hand-of").returncode == 2
    command("generate", "--accept", "hand-off", "out-of-scope")
    assert command("validate").stdout.startswith("Valid: 4 cases")
    proposer += [said(Path(PROMPT).read_text())] * 2
    done = command("generate")
    assert "2 gaps" in done.stdout and done.stderr.count("only repeats the agent's prompt") == 2


def test_a_recording_becomes_a_regression_case_without_a_model(server, keys):
    command("init")
    Path("evals/example.yaml").unlink()
    assert command("generate", "--from", next(Path("cassettes").rglob("*.json"))).returncode == 0
    assert not server.requests
    command("generate", "--accept", "all")
    take = next(Path("cassettes").rglob("take-1.json"))
    (file,) = Path("evals").glob("regression-*.json")
    written = json.loads(file.read_text())
    name = written["tests"][0]["name"]
    assert written["writtenBy"] == f"the recording {take.as_posix()}"
    assert name.endswith(take.parent.name.partition(".")[0])
    assert f'"{name}" in {file.as_posix()}' in command("generate", "--from", take).stderr
    server.answer = support_model
    assert report("run")["cases"][0]["passed"]
    server.answer = lambda _: "No tools today."
    assert not report("run", "--mode", "live", code=1)["cases"][0]["passed"]


@pytest.mark.parametrize(
    ("replies", "turns", "reason"),
    [
        (['{"message": "a"}', '{"done": true}'], 1, None),
        (['{"message": "a"}'] * 3, 2, "not met in 2 turns"),
        (['{"done": true}'], 0, "holds no message"),
    ],
)
def test_a_simulated_user_talks_until_its_goal_is_met(replies, turns, reason, server):
    write("pyproject.toml", '[tool.agentic-test]\nmodel = "openai:m"')
    remaining = list(replies)
    server.answer = lambda _: remaining.pop(0)
    case = EvalCase.simulated(goal="Get a refund", max_turns=2, checks=[EvalCheck.succeeded()])
    for source in ("live", "replayed"):
        (trial,) = EvalSuite("s", [case]).run(str.upper, cassettes="takes").trials
        assert (len(trial.turns), trial.steps, trial.source) == (turns, 0, source)
        assert reason in trial.reasons[0] if reason else trial.passed
