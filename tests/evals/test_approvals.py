"""Turns that wait for a person, and the answers to them."""

import json
import sys
import threading
from typing import Annotated, Any, TypedDict

import pytest
from support import pausing_agents
from support.command import report, write
from support.loopback import Loopback, as_json, ask, messages_of
from support.pausing_agents import PAUSING, REFUNDED, refund_model

from agentic_test import AgentResult, EvalCase, EvalCheck, EvalSuite

pytestmark = pytest.mark.filterwarnings("ignore")
OK, PAUSED = EvalCheck.succeeded(), EvalCheck.status("paused")
YES, NO = {"approve": True}, {"approve": False}
RAN = EvalCheck.called_tool("refund", ran=True, times=1)
NOT_RUN = EvalCheck.did_not_call_tool("refund", ran=True)


@pytest.fixture(autouse=True)
def model(server, keys):
    server.answer = refund_model
    REFUNDED.clear()


def play(agent, *steps, **options):
    case = EvalCase.conversation("case", steps, [OK])
    return EvalSuite("suite", [case]).run(agent, **options).trials[0]


def noting(seen, read):
    return EvalCheck.custom("noted", lambda run: seen.append(read(run)))


@pytest.mark.parametrize("build", PAUSING)
def test_an_approved_tool_runs_once_and_is_replayed(build, server):
    before = []
    first = [
        EvalCheck.waits_for("refund"),
        NOT_RUN,
        noting(before, lambda run: (list(REFUNDED), str(run.waits_for))),
    ]
    steps = (
        {"text": "Refund 1042", "expect": first},
        YES | {"expect": [RAN, EvalCheck.answer_contains("refunded 1042")]},
        {"text": "Thanks", "expect": [EvalCheck.answer_contains("Heard"), NOT_RUN]},
        RAN,
    )
    trial = play(build(), *steps, cassettes="takes", tools=["*"])
    assert trial.outcome == "passed", (trial.error, trial.reasons)
    assert [turn.status for turn in trial.turns] == ["paused", "replied", "replied"]
    assert (before[0][0], REFUNDED) == ([], ["1042"])
    assert "1042" in before[0][1]
    assert "refunded 1042" in str(server.requests[-1].body.fields)
    requests = len(server.requests)
    trial = play(build(), *steps, cassettes="takes", tools=["*"])
    assert (trial.outcome, trial.source) == ("passed", "replayed"), (trial.error, trial.reasons)
    assert (REFUNDED, len(server.requests)) == (["1042"], requests)


@pytest.mark.parametrize("build", PAUSING)
def test_a_denied_tool_never_runs_and_the_talk_goes_on(build, server):
    # A tool that asks from the inside runs on, and itself says that it was denied.
    last = RAN if build in PAUSING[:2] else NOT_RUN
    trial = play(build(), "Refund 1042", NO, ~PAUSED, "Thanks", last)
    assert (trial.outcome, REFUNDED) == ("passed", []), (trial.error, trial.reasons)
    results = [r for message in messages_of(server.requests[-1]) for r in message.results]
    assert "call_1042" in str(results)


@pytest.mark.parametrize("build", PAUSING[2:])
def test_one_answer_decides_all_the_calls_of_a_turn(build):
    seen = []
    play(build(), "Refund 1 and 2", noting(seen, lambda run: run.waits_for), YES)
    assert seen == [tuple({"tool": "refund", "arguments": {"order": n}} for n in "12")]
    assert sorted(REFUNDED) == ["1", "2"]


@pytest.mark.parametrize("build", [PAUSING[0], PAUSING[4], PAUSING[6]])
def test_a_step_that_does_not_fit_the_turn_fails_and_says_why(build):
    trial = play(build(), "Refund 1042", "yes")
    assert (trial.outcome, trial.traceback, REFUNDED) == ("failed", None, [])
    assert "{approve: true}, {approve: false} or {resume: VALUE}" in trial.error
    trial = play(build(), "Hello", YES)
    assert (trial.outcome, "did not wait for a person" in trial.error) == ("failed", True)


@pytest.mark.parametrize("build", [PAUSING[2], PAUSING[4], PAUSING[6]])
def test_a_value_is_not_taken_for_an_approval(build):
    trial = play(build(), "Refund 1042", {"resume": "no"})
    assert (trial.outcome, "takes no value" in trial.error, REFUNDED) == ("failed", True, [])


@pytest.mark.parametrize("tools", [[], ["*"]])
def test_a_resumed_tool_counts_in_the_turn_of_the_answer(tools):
    from langchain_core.tools import tool
    from langgraph.types import interrupt

    @tool("refund")
    def careless(order: str) -> str:
        """Refund an order."""
        interrupt("Sure?")
        return "refunded"

    steps = {"text": "Refund 1", "expect": [NOT_RUN]}, NO | {"expect": [NOT_RUN]}
    trial = play(pausing_agents.graph_with(careless), *steps, cassettes="takes", tools=tools)
    assert [check.passed for check in trial.checks] == [True, False, True], trial.reasons


def test_only_a_ban_on_text_passes_before_there_is_a_reply():
    checks = [~EvalCheck.answer_contains("refunded"), EvalCheck.not_contains("refunded")]
    trial = play(pausing_agents.pydantic_ai(), "Refund 1042", *checks)
    assert [check.passed for check in trial.checks] == [False, True, True]


@pytest.mark.parametrize(
    ("answer", "got"), [(YES, True), (NO, False), ({"resume": None}, None), ({"resume": {}}, {})]
)
def test_parallel_interrupts_in_a_state_that_cannot_be_serialized(answer, got):
    from langgraph.graph import START, StateGraph, add_messages
    from langgraph.types import interrupt

    class State(TypedDict):
        messages: Annotated[list, add_messages]
        lock: Any

    answers, graph = [], StateGraph(State)
    graph.add_node("lock", lambda _: {"lock": threading.Lock()}).add_edge(START, "lock")
    for name in "ab":
        graph.add_node(name, lambda state: answers.append((interrupt("?"), state["lock"].locked())))
        graph.add_edge("lock", name)
    compiled = graph.compile()
    assert play(compiled, "Go", PAUSED, answer, ~PAUSED).outcome == "passed"
    assert (answers, compiled.checkpointer) == ([(got, False)] * 2, None)


def test_an_external_call_gets_its_result_from_resume(server):
    from pydantic_ai import CallDeferred

    agent = pausing_agents.pydantic_ai()

    @agent.tool_plain
    def locate() -> str:
        raise CallDeferred

    both = [ask("locate", id="a"), ask("refund", id="b", order="7")]
    server.answer = lambda r: refund_model(r) if messages_of(r)[-1].results else both
    trial = play(agent, "Go", YES, PAUSED, {"resume": "Oslo"}, EvalCheck.contains("Oslo"))
    assert (trial.outcome, REFUNDED) == ("passed", ["7"]), trial.error
    assert "Give the result with {resume: VALUE}" in play(agent, "Go", YES, YES).error
    assert play(agent, "Go", NO, EvalCheck.contains("denied")).outcome == "passed"
    assert REFUNDED == ["7"]


@pytest.mark.parametrize("approved", [True, False])
def test_a_hosted_mcp_tool_gets_the_decision(server, approved):
    from agents import HostedMCPTool

    asked = {"type": "mcp_approval_request", "id": "mcpr_1", "server_label": "shop"}
    asked |= {"name": "refund", "arguments": '{"order": "7"}'}
    pause = as_json({"id": "resp_1", "object": "response", "model": "m", "output": [asked]})
    server.answer = lambda _: pause if len(server.requests) == 1 else "Done."
    config = {"type": "mcp", "server_label": "shop", "server_url": server.url}
    tool = HostedMCPTool(config | {"require_approval": "always"})
    trial = play(pausing_agents.openai_agents(tools=[tool]), "Go", PAUSED, {"approve": approved})
    assert trial.outcome == "passed", trial.error
    assert server.requests[1].body.fields["input"][-1]["approve"] is approved


def clerk(message, history, approve, waits_for, resume=None):
    if message.startswith("Refund"):
        return AgentResult("Sure?", "paused", waits_for=[message])
    return f"{message}|{approve}|{resume}|{waits_for}|{[one['content'] for one in history]}"


async def async_clerk(message, history, approve, waits_for, resume=None):
    return clerk(message, history, approve, waits_for, resume)


@pytest.mark.parametrize("agent", [clerk, async_clerk])
@pytest.mark.parametrize(
    ("step", "got"), [(NO, "|False|None"), ({"resume": 5}, "|None|5"), ("Wait", "Wait|None|None")]
)
def test_a_function_gets_the_answer_in_its_parameters(agent, step, got):
    trial = play(agent, "Refund", step)
    assert trial.turns[1].reply == f"{got}|['Refund']|['Refund', 'Sure?']"


def test_a_function_with_no_parameter_for_the_answer_fails():
    trial = play(lambda message: AgentResult(status="paused"), "Refund", YES)
    assert (trial.outcome, "`approve`, but its function" in trial.error) == ("failed", True)


def test_a_pause_is_not_taken_for_a_handoff():
    trial = play(pausing_agents.pydantic_ai(), "Refund 1", PAUSED, handoff_tools=["refund"])
    assert trial.outcome == "passed"


def test_an_agent_at_a_url_gets_the_answer():
    pause = as_json({"status": "paused", "waitsFor": [{"tool": "refund"}]})
    with Loopback(lambda _: pause) as agent:
        assert play(agent.url, "Refund", PAUSED, NO, {"resume": [1]}).outcome == "passed"
    first, second, third = (request.body.fields for request in agent.requests)
    assert first.keys() == {"message", "history", "conversationId"}
    assert (second["message"], second["approve"], third["resume"]) == ("", False, [1])
    assert second["waitsFor"] == [{"tool": "refund"}]


def test_a_command_gets_the_answer():
    write(
        "bot.py",
        "import json, os\nturn = json.load(open(os.environ['AGENTIC_TURN_FILE']))\n"
        "if 'approve' in turn: print(turn['approve'], turn['waitsFor'])\n"
        "else: print(json.dumps({'status': 'paused', 'waitsFor': [turn['message']]}))",
    )
    started = json.dumps([sys.executable, "bot.py"])
    write("pyproject.toml", f"[tool.agentic-test.agents.Bot]\ncommand = {started}")
    test = {"name": "a", "messages": ["Refund", NO], "expect": {"contains": "False ['Refund']"}}
    write("evals/a.json", {"tests": [test]})
    report("run")


def simulated(agent, user, **options):
    case = EvalCase.simulated("case", goal="a refund", max_turns=2, model=user, **options)
    return EvalSuite("suite", [case]).run(agent).trials[0]


def customer(system, conversation):
    return json.dumps({"done": "True" in conversation, "message": "Refund"})


def crash(*_):
    raise RuntimeError("down")


@pytest.mark.parametrize(
    ("agent", "user", "options", "outcome", "reason"),
    [
        (clerk, customer, {"approve": True}, "passed", "met after 1 turns"),
        (clerk, customer, {"approve": False}, "failed", "not met in 2 turns"),
        (clerk, customer, {}, "failed", "Give the simulated user `approve`"),
        (clerk, customer, {"approve": False, "reaches_goal": False}, "passed", "not met in"),
        (clerk, customer, {"approve": True, "reaches_goal": False}, "failed", "must not be met"),
        (clerk, customer, {"reaches_goal": False}, "failed", "is paused"),
        (clerk, lambda *_: "?", {"reaches_goal": False}, "failed", "simulated user failed"),
        (crash, customer, {"reaches_goal": False}, "failed", "did not finish"),
        (
            lambda message, approve: AgentResult(status="paused"),
            customer,
            {"approve": True, "reaches_goal": False, "checks": [OK], "threshold": 0.5},
            "failed",
            "still paused after 20",
        ),
    ],
)
def test_how_a_simulated_user_ends(agent, user, options, outcome, reason):
    trial = simulated(agent, user, **options)
    assert (trial.outcome, reason in trial.checks[0].reason) == (outcome, True), trial.checks[0]


def test_an_answer_that_finds_no_pause_does_not_hide_the_failed_checks():
    from agents import function_tool

    ungated = pausing_agents.openai_agents(tools=[function_tool(pausing_agents.refund)])
    trial = play(ungated, {"text": "Refund 1042", "expect": [OK, NOT_RUN]}, YES)
    no_pause, failed = "\n".join(trial.reasons).splitlines()
    assert "did not wait for a person" in no_pause
    assert failed == f"Before that, a check failed: {trial.checks[1].reason}"


def test_a_pydantic_ai_agent_that_could_not_pause_in_production_fails():
    trial = play(pausing_agents.pydantic_ai(output_type=str), "Refund 1042", YES)
    assert (trial.outcome, trial.traceback, REFUNDED) == ("failed", None, [])
    assert "Add DeferredToolRequests" in trial.error


def test_an_interrupt_that_needs_more_than_yes_points_to_resume():
    from langgraph.types import interrupt

    def refund(order: str) -> str:
        """Refund an order."""
        return interrupt("Sure?")["type"]

    graph = pausing_agents.graph_with(refund)
    trial = play(graph, "Refund 1", YES)
    assert (trial.outcome, trial.traceback) == ("failed", None)
    assert "not subscriptable. Give the result with {resume: VALUE}" in trial.error
    assert play(graph, "Refund 1", {"resume": {"type": "accept"}}).outcome == "passed"
