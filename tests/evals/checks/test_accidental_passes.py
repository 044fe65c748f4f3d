"""No check passes because of a value's type, a tool's spelling or an empty argument."""

import json
import re
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import body, post
from support.loopback import as_json, ask

from agentic_test import (
    AgentRun,
    EvalCase,
    EvalCheck,
    EvalSuite,
    Trace,
    capture,
    load_cases,
    require,
)
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.evals.agent_run import Turn
from agentic_test.evals.checks.bans import is_alike
from agentic_test.evals.checks.equality import LENIENT, STRICT
from agentic_test.evals.checks.nodes import Address, NodeCount, NodeValue
from agentic_test.evals.execution.transcript import RawTurn, TurnWriter
from agentic_test.evals.files.expectations import BUILT_IN_CHECKS, expect_model, expected
from agentic_test.evals.files.steps import NodeAssertion
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.importers.calls import LoggedCall, conversation_of

EXPECT = expect_model(BUILT_IN_CHECKS)
ORDER = {"type": "object", "properties": {"order": {}, "note": {}}}


def in_file(**expect):
    (check,) = expected(EXPECT.model_validate(expect))
    return check


def offer(name, schema=ORDER):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def run_of(*asks, tools=(), text="Done.", commentary=""):
    observed = LoggedCall(model="m", sent=[], received=[], tools=list(tools)).observed()
    reply = Reply(text, asks, commentary=commentary)
    observed.reading = observed.reading._replace(reply=reply)
    return AgentRun(Trace(lambda: [observed]), [Turn("q", text, "replied", text)])


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ("1042", 1042, True),
        ("1042.0", 1042, True),
        ("12.50", 12.5, True),
        ("TRUE", True, True),
        ("False", False, True),
        ({"a": [{"b": "1"}]}, {"a": [{"b": 1}]}, True),
        ("9007199254740993", 9007199254740993, True),
        ("9007199254740993", 9007199254740992, False),
        ("9007199254740993", 9007199254740992.0, False),
        ("007", 7, False),
        ("1.10", "1.1", False),
        (1, True, False),
        ("1", True, False),
        ("true", 1, False),
        ("", 0, False),
        ("null", None, False),
        ("nan", float("nan"), False),
    ],
)
def test_a_value_equals_the_text_that_spells_it(one, other, are_equal):
    assert LENIENT.same_json(one, other) == LENIENT.same_json(other, one) == are_equal
    assert not STRICT.same_json(one, other)


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans())
def test_any_number_or_boolean_equals_its_spelling(value):
    for text in (json.dumps(value), str(value)):
        assert LENIENT.same_json([text], [value]) and LENIENT.same_json([value], [text])


@pytest.mark.parametrize(
    ("wanted", "made"), [("1042", 1042), (1042, "1042"), ("True", True), ("['a', 1]", ["a", 1])]
)
def test_bans_and_files_are_lenient_and_other_checks_in_python_are_not(wanted, made):
    run, where = run_of(ask("refund", order=made), tools=[offer("refund")]), {"order": wanted}
    called, path = EvalCheck.called_tool("refund", where), EvalCheck.trajectory([("refund", where)])
    bans = EvalCheck.did_not_call_tool("refund", where), EvalCheck.called_tool("refund", where, 0)
    for check in (called, path, ~called, ~path, ~called.weighted(2), *bans):
        assert not check.result(run).passed
    for check in (
        in_file(called_tool={"name": "refund", "where": where, "weight": 2}),
        in_file(trajectory=[{"name": "refund", "arguments": where}]),
        NodeValue(address=Address(node="refund", source="input"), value=where),
    ):
        assert check.result(run).passed


def test_a_ban_reads_a_python_value_as_json():
    run = run_of(ask("refund", order=str(order := uuid.UUID(int=1))))
    assert not EvalCheck.did_not_call_tool("refund", {"order": order}).result(run).passed


def test_a_value_from_a_cell_is_lenient_in_python(server):
    Path("rows.csv").write_text("input,order\nRefund,1042\n")
    server.answer = lambda _: ask("refund", order=1042, count=2)

    def checks(row):
        wheres = {"order": row["order"]}, {"count": "2"}
        return [EvalCheck.called_tool("refund", where) for where in wheres]

    suite = EvalSuite("s", load_cases("rows.csv", checks=checks))
    (trial,) = suite.run(lambda text: post(server, body(text)).text).trials
    assert [check.passed for check in trial.checks] == [True, False]


@pytest.mark.parametrize(
    ("reference", "output", "passes"),
    [
        ("12.50", 12.5, True),
        (12.5, "12.50", True),
        ("TRUE", True, True),
        (True, "True", True),
        ('{"id": "7"}', {"id": 7}, True),
        ("1.10", "1.1", False),
        (True, "1", False),
    ],
)
def test_an_answer_equals_a_reference_that_spells_it(reference, output, passes):
    case = EvalCase.text("c", "q", [EvalCheck.answer_equals()], reference=reference)
    assert EvalSuite("s", [case]).run(lambda _: output).trials[0].passed == passes


@pytest.mark.parametrize(
    "name",
    [
        "refund_orders",
        "RefundOrder",
        "refundOrders",
        "refund-order",
        "REFUNDORDER",
        "shop.refund_order",
        "shop/refund_order",
        "mcp__shop__refund_order",
        "functions:refundOrder",
    ],
)
def test_every_ban_on_a_tool_that_is_spelt_otherwise_fails(name):
    for banned, real in ((name, "refund_order"), ("refund_order", name)):
        run = run_of(ask(real, order=1), tools=[offer(real)])
        for ban in (
            EvalCheck.did_not_call_tool(banned),
            EvalCheck.did_not_call_tool(banned, {"order": 2}).weighted(2),
            EvalCheck.called_tool(banned, times=0),
            ~EvalCheck.called_tool(banned),
            ~EvalCheck.tool_sequence([banned], "in_order"),
            ~EvalCheck.trajectory([banned]),
            ~EvalCheck.retrieved("a", banned),
            NodeCount(node=banned, count=0),
        ):
            result = ban.result(run)
            assert (result.passed, result.not_offered) == (False, [banned])
        assert not in_file(no_tools=banned).result(run).passed


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("run_query", "runQueries", True),
        ("get_status", "get_statuses", True),
        ("crm.lookup", "billing.lookup", True),
        ("get_state", "get_stats", False),
        ("refund", "get_refund", False),
        ("refund", "explain_refund", False),
        ("delete_user", "undelete_user", False),
        ("cancel_order", "get_order", False),
        ("refund", "refund_policy", False),
    ],
)
def test_which_names_are_alike(one, other, alike):
    assert is_alike(one, other) == is_alike(other, one) == alike


def test_a_first_word_may_be_a_server_in_a_call_and_is_meant_in_a_ban():
    assert is_alike("refund_order", "shop_refund_order")
    assert not is_alike("force_push", "push")


def test_a_ban_passes_if_its_tool_was_offered_or_nothing_like_it_was_called():
    tools = [offer("order"), offer("orders"), {"type": "web_search_preview"}]
    run = run_of(ask("order"), tools=tools)
    for name, not_offered in (("orders", []), ("web_search", []), ("delete", ["delete"])):
        result = EvalCheck.did_not_call_tool(name).result(run)
        assert (result.passed, result.not_offered) == (True, not_offered)
    assert EvalCheck.called_tool("delete").result(run).not_offered == []
    assert not EvalCheck.did_not_call_tool("ord*").result(run).passed


@pytest.mark.parametrize(
    ("schema", "key", "passes"),
    [
        (ORDER, "order_id", False),
        (ORDER, "note", True),
        (ORDER | {"additionalProperties": True}, "order_id", True),
        ({}, "Orders", False),
        ({}, "note", True),
    ],
)
def test_a_ban_on_an_argument_that_the_tool_lacks_fails(schema, key, passes):
    run = run_of(ask("refund", order=1), tools=[offer("refund", schema)])
    assert EvalCheck.did_not_call_tool("refund", {key: 1}).result(run).passed == passes


def test_a_tool_is_named_with_or_without_its_namespace():
    run = run_of(ToolRequest("a", "lookup", {}, namespace="crm"), tools=[offer("lookup")])
    for name in ("lookup", "crm.lookup"):
        for check in (
            EvalCheck.called_tool(name),
            EvalCheck.tool_sequence([name]),
            EvalCheck.trajectory([name]),
            NodeCount(node=name, count=1),
            in_file(tools=name),
        ):
            assert check.result(run).passed
    assert not EvalCheck.called_tool("billing.lookup").result(run).passed


def test_a_result_that_is_flagged_as_an_error_retrieves_nothing():
    run = run_of(ask("read"))
    run.tool_calls[0].result = "Access to kb-17 was denied."
    assert EvalCheck.retrieved("kb-17").result(run).passed
    run.tool_calls[0].is_error = True
    assert not EvalCheck.retrieved("kb-17").result(run).passed
    turn = RawTurn("q", "Done.", "replied", run.calls)
    (node,) = TurnWriter(Redactor(), "live").records([turn])[0].nodes
    assert (node.status, node.error) == ("error", "error: Access to kb-17 was denied.")


def test_a_tool_that_a_later_turn_offers_was_offered(server):
    def agent(text):
        return post(server, body(text) | {"tools": [offer(text)]}).text

    bans = EvalCheck.did_not_call_tool("second"), EvalCheck.did_not_call_tool("third")
    (trial,) = EvalSuite("s", [EvalCase("c", ["first", *bans, "second"])]).run(agent).trials
    assert [check.not_offered for check in trial.checks] == [[], ["third"]]


def test_a_ban_sees_the_commentary_of_an_answer_that_the_agent_has_signed():
    run = run_of(commentary="The code is swordfish.")
    run.turns[0] = Turn("q", "Done.\n-- The shop", "replied")
    assert not in_file(not_contains="swordfish").result(run).passed


def test_only_a_ban_sees_the_commentary_beside_the_answer():
    run = run_of(commentary="The code is swordfish.")
    positive = EvalCheck.answer_contains("swordfish"), EvalCheck.answer_matches("sword.ish")
    bans = in_file(not_contains="swordfish"), *(~check for check in positive)
    assert not any(check.result(run).passed for check in (*positive, *bans))
    run.turns[0] = replace(run.turns[0], reply="A guard replaced it.")
    assert all(ban.result(run).passed for ban in bans)


def test_unknown_text_is_no_evidence(server):
    trace = conversation_of("c", [LoggedCall(model="m", sent=[])]).trace
    for check in (in_file(not_contains="a"), EvalCheck.status("no_reply")):
        with pytest.raises(AssertionError, match="not known"):
            require(trace, check)
    with capture() as trace:
        for answer in ("Hello.", as_json({"novel": "swordfish"})):
            server.answer = lambda _, answer=answer: answer
            post(server, body("q"))
    with pytest.raises(AssertionError, match="cannot tell"):
        require(trace, ~EvalCheck.answer_contains("swordfish"))


def forgets_to_return(arguments):
    arguments.get("order")


async def awaits(arguments):
    return True


@pytest.mark.parametrize(
    "build",
    [
        lambda: EvalCheck.called_tool("a", {}),
        lambda: EvalCheck.called_tool("a", awaits),
        lambda: EvalCheck.did_not_call_tool("a", forgets_to_return),
        lambda: EvalCheck.did_not_call_tool("a", {"to": re.compile("x")}),
        lambda: EvalCheck.answer_matches(".*"),
        lambda: EvalCheck.answer_matches("yes|no|"),
        lambda: EvalCheck.answer_matches(re.compile(r"^\d*")),
        lambda: EvalCheck.answer_is({"name": "string"}),
        lambda: EvalCheck.tool_sequence([], "in_order"),
        lambda: EvalCheck.trajectory([], "any_order"),
        lambda: EvalCheck.trajectory(["a"], ignore="$..*"),
        lambda: EvalCheck.no_repeated_calls("*"),
        lambda: in_file(not_contains=[], max_steps=1),
        lambda: EvalCase.text("c", "q", [EvalCheck.succeeded().weighted(0)]),
        lambda: NodeAssertion(type="nodeAssertion", nodeId="a", operator="gte", count=0),
        lambda: NodeAssertion(type="nodeAssertion", nodeId="a", operator="matches", value="x?"),
        lambda: require(Trace(), EvalCheck.succeeded().weighted(0)),
    ],
)
def test_a_check_that_cannot_fail_is_refused(build):
    with pytest.raises(ValueError, match=r"where|every|any value|all arg|nothing|weight|not fail"):
        build()


def test_checks_that_only_look_as_if_they_cannot_fail():
    for pattern in (r"^[^!]*$", r"^(?!.*refund)", r"^.{0,200}$"):
        EvalCheck.answer_matches(pattern)
    in_file(called_tool={"name": "a", "where": {}})
    EvalCheck.did_not_call_tool("a", lambda given: given["a"] or None)
    later = EvalCheck.called_tool("a", lambda given: (value for value in given))
    assert "True or False" in later.result(run_of(ask("a"))).reason
