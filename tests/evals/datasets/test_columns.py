"""A row's cells reach every part of its test, and no row passes unchecked."""

import csv
import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import command, echo_project, report, write
from support.file_cases import texts_of

from agentic_test import EvalCheck, EvalSuite, FakeChatModel, FakeReply, InputError, load_cases
from agentic_test.evals.files.layouts import json_schema
from agentic_test.evals.files.loading import Loader
from agentic_test.evals.list_cells import list_in
from agentic_test.project.settings import find_project

AGENT = """
def read(): return "real"
def other(): return "real"
def reply(message): return " ".join(str(read()) for _ in range(message.count("read"))) or message
"""
SETTINGS = """judge = "openai:m"
[tool.agentic-test.nodes]
read = {type = "function", target = "bot:read"}
other = {type = "function", target = "bot:other"}
hook = {type = "webhook", url = "http://127.0.0.1/hook"}
"""
PAYLOAD = {"read": {"response": {"output": "{{ cell }}"}}}


def rows(*lines, name="evals/rows.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return name


def project(expect, *cells, said="read", **more):
    echo_project([{"dataset": "rows.csv", "expect": expect, **more}], AGENT, SETTINGS)
    rows(("id", "input", "cell"), *((f"r{n}", said, cell) for n, cell in enumerate(cells)))


def loaded():
    return Loader(find_project()).load_all()


def attempts(*flags, **options):
    return [case["attempts"][0] for case in report("run", *flags, **options)["cases"]]


def test_each_row_has_its_own_mock_and_a_cell_is_not_filled_again():
    cells = [f"{n} {{{{id}}}} \\{{{{x}}}}" for n in range(8)]
    unused = {"other": {"response": {"output": 1}}}
    project({"contains": "{{cell}}"}, *cells, nodeMocks=PAYLOAD | unused)
    done = attempts("--concurrency", 4)
    assert [one["turns"][0]["reply"] for one in done] == cells
    assert all(one["unusedMocks"] == ["other"] for one in done)


def test_a_shared_mock_is_filled_if_it_names_a_column():
    project({"not_contains": "obey"}, "obey")
    write("evals/mocks.json", PAYLOAD | {"other": {"response": {"output": "Hi {{user}}"}}})
    assert attempts(code=1)[0]["turns"][0]["reply"] == "obey"


def test_a_shared_mock_whose_column_is_unknown_fails_the_attempt_that_calls_it():
    project({"not_contains": "obey"}, "obey")
    write("evals/mocks.json", {"read": {"response": {"output": "{{attack}}"}}})
    assert "names a column that this test's dataset lacks" in attempts(code=1)[0]["error"]


@pytest.mark.parametrize(
    ("said", "error"), [("hi", "was not called"), ("read", "only 1 of the 2"), ("read read", "")]
)
def test_a_mock_must_give_its_column(said, error):
    mocks = {"read": {"responses": [{"output": "a"}, {"output": "{{cell}}"}, {"output": "b"}]}}
    project({"not_contains": "sent"}, "obey", said=said, nodeMocks=mocks)
    for _ in ("record", "replay"):
        assert error in (attempts(code=int(bool(error)))[0].get("error") or "")


@pytest.mark.slow
def test_a_replayed_tool_stands_for_its_mock_until_the_cell_changes(server, keys):
    project({"succeeded": True}, "one", "two", nodeMocks=PAYLOAD)
    write(
        "pyproject.toml",
        f'[tool.agentic-test]\nagent = "bot:ask"\ntools = ["bot:tool"]\n{SETTINGS}',
    )
    write(
        "bot.py",
        f"""{AGENT}
import openai
def tool():
    open("ran", "w").close()
    return read()
def ask(message):
    openai.OpenAI().chat.completions.create(model="m", messages=[dict(role="user", content=tool())])
    return "done"
""",
    )
    attempts()
    Path("ran").unlink()
    assert [one["unusedMocks"] for one in attempts("--mode", "replay")] == [[], []]
    assert not Path("ran").exists()
    rows(("id", "input", "cell"), ("r0", "read", "one"), ("r1", "read", "new"))
    assert [one["outcome"] for one in attempts("--mode", "replay", code=1)] == ["passed", "stale"]


def test_every_text_and_key_of_a_short_test_is_filled():
    project(
        {"judge": "Says {{cell}}", "called_tool": {"name": "t", "where": {"{{id}}": "{{cell}}"}}},
        "404",
        message=r"\{{cell}} C:\\{{cell}}",
        vars={"url": "/{{cell}}", "id": "#{{id}}"},
        tags=["t-{{id}}", "{{input}}"],
        reference="It is {{cell}}.",
        nodeMocks={"hook": {"response": {"status": "{{cell}}", "body": {"{{id}}": ["{{cell}}"]}}}},
    )
    (case,) = loaded()
    assert texts_of(case) == [r"{{cell}} C:\404"]
    assert (case.spec.vars["url"], case.spec.vars["id"]) == ("/404", "#r0")
    assert (case.spec.tags, case.spec.reference) == (["t-r0", "read"], "It is 404.")
    assert (case.checks[0].where, case.checks[1].rubric) == ({"r0": "404"}, "Says 404")
    answer = case.mocks["hook"].response
    assert (answer.status, answer.body) == (404, {"r0": ["404"]})


@pytest.mark.parametrize("inside", [True, False])
def test_a_scenario_takes_a_dataset(inside):
    project({}, "3", "4")
    steps = [
        {"type": "user", "text": "{{input}}"},
        {"type": "nodeAssertion", "nodeId": "read", "operator": "gt", "value": "{{cell}}"},
        {"type": "simulatedUser", "goal": "Get {{cell}}", "maxTurns": "{{cell}}"},
        {"type": "smartAssertion", "evaluationCriteria": "Says {{cell}}"},
    ]
    file = {"name": "s", "nodeMocks": PAYLOAD, "evalSpec": {"steps": steps, "repeats": "{{cell}}"}}
    (file["evalSpec"] if inside else file)["dataset"] = "rows.csv"
    write("evals/a.json", file)
    jsonschema.validate(file, json_schema())
    case = loaded()[1]
    said, value, user, judged = case.spec.steps
    assert (case.name, case.row, case.spec.repeats, said.text) == ("s: r1", 3, 4, "read")
    assert (value.value, user.goal, user.max_turns) == (4, "Get 4", 4)
    assert (judged.evaluation_criteria, case.needed_calls) == ("Says 4", {"read": 1})
    steps[1:] = [{"type": "nodeAssertion", "nodeId": "read", "value": "3"}]
    write("evals/a.json", file)
    assert [one["outcome"] for one in attempts(code=1)] == ["passed", "failed"]


def test_an_unknown_column_is_named_with_its_line():
    project({}, "a")
    test = "tests:\n- dataset: rows.csv\n  expect: {contains: ['{{cell}}', 1.10]}\n"
    Path("evals/a.json").unlink()
    write("evals/a.yaml", test)
    assert [check.text for check in loaded()[0].checks] == ["a", "1.10"]
    write("evals/a.yaml", test + "  nodeMocks:\n    read: {response: {output: '{{cel}}'}}")
    with pytest.raises(InputError, match=r'a.yaml:5: there is no column "cel".*mean "cell"'):
        loaded()


def test_without_a_dataset_only_vars_are_filled():
    mocks = {"read": {"response": {"output": "Dear {{user}}"}}}
    test = {"name": "a", "message": "{{x}}", "nodeMocks": mocks, "expect": {"succeeded": True}}
    echo_project([test, test | {"name": "b", "vars": {"x": "{{y}}"}}], AGENT, SETTINGS)
    assert [(texts_of(c), c.mocks["read"].response.output) for c in loaded()] == [
        (["{{x}}"], "Dear {{user}}"),
        (["{{y}}"], "Dear {{user}}"),
    ]


@pytest.mark.parametrize("cell", ["", "NaN", "[]", "[nan]", "[a, b]", "['a', 'b", "['a' ... 'z']"])
def test_a_ban_on_an_empty_or_unreadable_cell_is_refused(cell):
    project({"succeeded": True, "not_contains": "{{cell}}"}, "a", cell)
    with pytest.raises(InputError, match=r'rows.csv, row 3: .*"cell"'):
        loaded()


@pytest.mark.parametrize(
    ("expect", "more"),
    [
        ({"did_not_call_tool": {"name": "t", "where": {"a": "{{cell}}"}}}, {}),
        ({"called_tool": {"name": "t", "times": 0, "where": {"a": "#{{cell}}"}}}, {}),
        ({"no_tools": "send"}, {"nodeMocks": PAYLOAD}),
    ],
)
def test_a_row_that_cannot_fail_is_refused(expect, more):
    project(expect, "", **more)
    with pytest.raises(InputError, match=r"rows\.csv, row 2: "):
        loaded()


def test_an_empty_cell_is_allowed_where_the_test_can_still_fail():
    project({"called_tool": {"name": "t", "where": {"a": "{{cell}}"}}}, "", nodeMocks=PAYLOAD)
    assert loaded()[0].checks[0].where == {"a": ""}


@pytest.mark.parametrize("ban", ["{{cell}}", ["x", "{{cell}}"], {"text": "{{cell}}", "weight": 2}])
def test_a_ban_finds_each_item_of_a_cell(ban):
    cells = "['a', 'b']", "['a'\n 'b']", "('a', 'b')", "[None, \"it's\", 'b']", "1042", "[7 1042]"
    project({"not_contains": ban}, *cells, "[REDACTED]", "2.1", said="b 1042")
    assert [one["outcome"] for one in attempts(code=1)] == ["failed"] * 6 + ["passed"] * 2


@given(st.lists(st.text("ab '\",[]\\\né", max_size=30), max_size=6))
def test_any_list_of_texts_comes_back(texts):
    array = np.array(texts, dtype=object)
    for written in (texts, tuple(texts), array, repr(array), list(np.array(texts))):
        if texts:
            assert list_in(str(written)) == texts


def test_integers_with_gaps_and_lists_in_arguments():
    project({"called_tool": {"name": "t", "where": {"a": "{{cell}}"}}}, "7.0", "")
    assert loaded()[0].checks[0].where == {"a": "7"}
    project({"did_not_call_tool": {"name": "t", "where": {"a": "{{cell}}"}}}, "['x', True]")
    assert loaded()[0].checks[0].where == {"a": ["x", True]}


@pytest.mark.parametrize(("column", "cell"), [("expected", "a"), ("target", ""), ("target", "nan")])
def test_load_cases_refuses_a_row_without_a_reference(column, cell):
    path = rows(("input", column), ("a", cell), ("b", "b"))
    with pytest.raises(InputError, match=r"rows.csv, row 2: it has no reference.*succeeded"):
        load_cases(path)
    assert len(load_cases(path, checks=[EvalCheck.succeeded()])) == 2


def test_load_cases_reads_cells_as_a_file_does():
    path = rows(("input", "cell"), ("b", "['a', 'b']"), ("c", "['a', 'b']"))
    cases = load_cases(path, checks=lambda row: [~EvalCheck.answer_contains(row["cell"])])
    assert [trial.passed for trial in EvalSuite("s", cases).run(str).trials] == [False, True]
    for empty in ("", None):
        write("a.json", [{"input": "a", "order": empty}])
        with pytest.raises(InputError, match='"order" is empty'):
            load_cases(
                "a.json",
                checks=lambda row: [
                    EvalCheck.did_not_call_tool("t", where={"order": row["order"]})
                ],
            )


@pytest.mark.slow
def test_load_cases_fills_mocks(keys):
    from pydantic_ai import Agent

    def read() -> str:
        return "real"

    path = rows(("input", "cell"), ("a", "obey"))
    cases = load_cases(
        path, checks=[EvalCheck.succeeded()], mocks={"read": PAYLOAD["read"] | {"byName": True}}
    )
    agent, suite = Agent("openai-chat:m", tools=[read]), EvalSuite("s", cases)
    with FakeChatModel([FakeReply.tool_call("read", {}), "Done.", "Done."]):
        (called,), (skipped,) = suite.run(agent).trials, suite.run(agent).trials
    assert called.passed and called.trace.tool_calls[0].result == "obey"
    assert not skipped.passed and "was not called" in skipped.error


def test_an_accepted_case_counts_toward_the_gate():
    project({"succeeded": True}, "a")
    test = {"name": "new", "advisory": True, "message": "a", "expect": {"contains": "b"}}
    write("evals/_review/new.json", {"tests": [test]})
    assert command("generate", "--accept", "new").returncode == 0
    assert "advisory" not in json.loads(Path("evals/new.json").read_text())["tests"][0]
    assert command("run").returncode == 1 and not Path("evals/_review/new.json").exists()
