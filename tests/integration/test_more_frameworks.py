"""google-adk, crewai, strands, llama-index and mistralai. scripts/test-frameworks runs these.

They ask for other versions of openai and mcp than the rest of the tests, and so skip elsewhere.
"""

import os

import pytest
from support import eval_agents, more_frameworks
from support.loopback import ask, messages_of
from support.more_frameworks import AGENTS

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    FakeChatModel,
    FakeReply,
    require,
    use_cassette,
)

pytestmark = pytest.mark.slow

QUESTION, ANSWER = "Where is order 1042?", "It is with DHL."
TOOL = "support.more_frameworks:get_order"


def model(request):
    if any(message.results for message in messages_of(request)):
        return ANSWER
    return ask("get_order", order="1042")


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=AGENTS)
def agent(request, stream, server, keys, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_DATA_HOME"):  # crewai keeps files there.
        monkeypatch.setenv(name, str(tmp_path))
    if not os.environ.get("NEEDS_FRAMEWORKS"):
        pytest.importorskip(request.param, reason="scripts/test-frameworks installs it")
    server.answer = model
    more_frameworks.lookups.clear()
    return AGENTS[request.param](server.url, stream)


def test_it_records_replays_without_a_key_and_misses(agent, server, keys, path):
    with use_cassette(path) as recorded:
        assert agent(QUESTION) == ANSWER
    keys()
    with use_cassette(path, mode="replay") as replayed:
        assert agent(QUESTION) == ANSWER
    replayed.verify_exhausted()
    for cassette in (recorded, replayed):
        require(
            cassette.trace,
            EvalCheck.called_tool("get_order", where={"order": "1042"}, times=1),
            EvalCheck.valid_tool_arguments(),
            EvalCheck.max_steps(2),
        )
        assert cassette.trace.answer == ANSWER
        assert "DHL" in str(cassette.trace.tool_calls[0].result)
    with pytest.raises(CassetteMismatchError, match="1043"), use_cassette(path):
        agent("Where is order 1043?")
    assert len(server.requests) == 2
    assert "dummy" not in path.read_text()


def test_a_fake_answers_it(agent, server, keys):
    keys()
    with FakeChatModel([FakeReply.tool_call("get_order", {"order": "7"}), "Faked."]):
        assert agent(QUESTION) == "Faked."
    assert (more_frameworks.lookups, server.requests) == (["7"], [])


@pytest.mark.parametrize(  # test_framework_tools.py has the others without streaming.
    ("agent", "stream"), [*((name, True) for name in AGENTS), ("mistralai", False)], indirect=True
)
def test_a_named_tool_is_replayed(agent, path, monkeypatch):
    for note in ("first", "second"):
        monkeypatch.setenv("NOTE", note)
        with use_cassette(path, tools=[TOOL]) as cassette:
            assert agent(QUESTION) == ANSWER
        require(cassette.trace, EvalCheck.called_tool("get_order", ran=True))
    assert more_frameworks.lookups == ["1042"]


@pytest.mark.parametrize("agent", ["mistralai"], indirect=True)
def test_a_glob_cannot_reach_the_tools_of_a_loop_and_says_so(agent, path, monkeypatch):
    monkeypatch.delattr(eval_agents, "get_order")  # The message could suggest that one.
    with pytest.raises(CassetteError, match=TOOL), use_cassette(path, tools=["*"]):
        agent(QUESTION)


def test_trials_side_by_side_keep_their_own_takes(agent, server, tmp_path):
    checks = [EvalCheck.called_tool("get_order", times=1), EvalCheck.answer_contains("DHL")]
    suite = EvalSuite("support", [EvalCase.text("status", QUESTION, checks)])
    for _ in range(2):
        suite.run(agent, repeat=3, concurrency=3, cassettes=tmp_path / "takes").require_pass_rate(1)
    assert len(server.requests) == 6
