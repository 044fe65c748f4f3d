import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support.command import ROOT, write
from support.file_cases import texts_of
from support.strategies import json_values

from agentic_test import AgentRun, Trace
from agentic_test.errors import InputError
from agentic_test.evals.agent_run import Turn
from agentic_test.evals.checks.nodes import Address, NodeCount, NodeValue
from agentic_test.evals.execution.options import RunOptions
from agentic_test.evals.execution.planner import report_for
from agentic_test.evals.execution.scheduler import run_plan
from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.layouts import json_schema
from agentic_test.evals.files.loading import Loader
from agentic_test.project.settings import find_project

SETTINGS = """
[tool.agentic-test]
judge = "file_agent:judge"
agents.Bot.target = "file_agent:reply"
nodes.hook = { type = "webhook", url = "http://127.0.0.1:9/hook" }
nodes.work = { type = "function", target = "file_agent:work" }
nodes.idle = { type = "subAgent", target = "file_agent:idle" }
"""
AGENT = """
def work(size):
    return {"items": [{"title": "Tea", "sold": 3}], "text": "x" * size, "json": '{"a": true}'}
def idle(): ...
def reply(message):
    work(1), work(int(message))
    return "Done."
def judge(rubric, text):
    return len(text)
"""
TEST = "tests:\n  - name: a\n    message: b\n    expect:\n"


@pytest.fixture(autouse=True)
def project():
    write("pyproject.toml", SETTINGS)
    write("file_agent.py", AGENT)


def load(name, content):
    path = Path("evals", name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Loader(find_project()).load_all([str(path)])


def scenario(*steps, **spec):
    said = [{"type": "user", "text": "2"}, *steps]
    return json.dumps({"name": "a", "evalSpec": {"steps": said, **spec}}, indent=1)


def node(**fields):
    return {"type": "nodeAssertion", "nodeId": "work"} | fields


def first_check(case):
    return next(case.spec.checks())


def test_what_is_typed_where_text_is_needed_is_that_text():
    (case,) = load("a.yaml", TEST + "      contains: [1042, no, 1.10, True, 007, 2031-05-17, null]")
    texts = [check.text for check in case.spec.checks()]
    assert texts == ["1042", "no", "1.10", "True", "007", "2031-05-17", "null"]
    (case,) = load("a.json", '{"tests":[{"name":7,"message":1.50,"expect":{"contains":1.10}}]}')
    assert (case.name, texts_of(case), first_check(case).text) == ("7", ["1.50"], "1.10")


def test_a_number_may_have_a_point_or_quotes():
    (case,) = load("a.json", scenario(node(count=2.0), repeats="3", minPassRate="0.5"))
    assert (case.spec.steps[1].count, case.spec.repeats, case.spec.min_pass_rate) == (2, 3, 0.5)


def test_a_pasted_space_hides_no_text():
    (case,) = load("a.yaml", TEST + "      not_contains: CANNOT\xa0help")
    run = AgentRun(Trace(), [Turn("a", "I cannot help.", "replied")])
    assert not next(case.spec.checks()).result(run).passed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_boms_line_ends_tabs_and_anchors_are_read(encoding):
    text = "tests:\n- &a {name: é, message: b, expect: {max_steps: 4}}\n- {<<: *a, name: c}\n---\n"
    cases = load("a.yaml", text.replace("\n", "\r\n").encode(encoding))
    assert [(case.name, first_check(case).limit) for case in cases] == [("é", 4), ("c", 4)]
    tabbed = scenario(node(count=1)).replace("\n ", "\r\n\t")
    assert load("a.json", tabbed.encode(encoding))[0].name == "a"


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
YAML_FAULTS = [
    (TEST + "      contians: x", 5, 'unknown key "contians". Did you mean "contains"?'),
    (TEST + "      status: replyed", 5, 'Did you mean "replied"?'),
    (TEST + "      called_tool: {name: a, time: 1}", 5, 'Did you mean "times"?'),
    (TEST + "      contains: []", 5, "checks nothing"),
    (TEST + '      contains: ""', 5, "at least 1 character"),
    (TEST + "      contains:", 5, "it is empty"),
    (TEST + "      contains: a\n      contains: b", 6, "occurs twice"),
    (TEST + "      answer_matches: (", 5, "not a regular expression"),
    (TEST + "      max_steps: true", 5, "valid integer"),
    (TEST + f"      judge: {list('abcdefghijk')}", 5, "at most 10"),
    (TEST + "      contains: Total: 5", 5, "in quotes"),
    (TEST + "\tcontains: a", 5, "Indent with spaces"),
    (TEST + "      contains: !!python/name:os.system", 5, "not supported"),
    (TEST + "      tools: a\n    repeats: 11", 6, "less than or equal to 10"),
    (TEST + "      tools: a\n    nodeMocks: {hok: {response: {status: 200}}}", 6, 'mean "hook"?'),
    (TEST + "      tools: a\nagent: Bob", 6, 'Did you mean "Bot"?'),
    (TEST + "      tools: a\n" + TEST[7:] + "      tools: a", 6, "two tests are named"),
    ("test:\n- a", 1, 'Did you mean "tests"?'),
    ("tests: []", 1, "at least 1 item"),
    ("# nothing\n", 1, "it is empty"),
    ("```yaml\ntests: []", 1, "Markdown fence"),
    ("tests:\n- name:\xa0a", 2, "no-break space"),
    (TEST + "      max_steps: 1.5", 5, "valid integer"),
    ("a: 1\n---\nb: 2", 3, "several YAML documents"),
    ("a: 1\n<<<<<<< HEAD\n", 2, "merge conflict"),
    ("a: &a [*a]", 1, "over 64 levels"),
    (BOMB, 1, "aliases"),
    ("[" * 10**5, 1, "over 64 levels"),
    ("#" * 2**23, 1, "over the limit of 4 MB"),
    (b"a: 1\nb: caf\xe9", 2, "not UTF-8"),
]
JSON_FAULTS = [
    ('{\n"tests": [],\n}', 2, "no comma before"),
    ('{\n// why\n"tests": []}', 2, "no comments"),
    ('{"name": "a",\n"name": "b"}', 2, "occurs twice"),
    (scenario(), 3, "checks nothing"),
    (scenario({"type": "nodeAsertion"}), 9, 'Did you mean "nodeAssertion"?'),
    (scenario(node(count=1, nodeID="a")), 13, 'Did you mean "nodeId"?'),
    (scenario(node()), 9, 'either "count" or "value"'),
    (scenario(node(count=1, path="a")), 9, "takes no"),
    (scenario(node(value="a", operator="gt")), 9, "needs a number"),
    (scenario(node(value=1, path="a[")), 13, "is not a path"),
    (scenario({"type": "smartAssertion"}), 9, "evaluationCriteria"),
    (scenario(node(count=1), minPassRate=67), 15, "less than or equal to 1"),
]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [*(("a.yaml", *f) for f in YAML_FAULTS), *(("a.json", *f) for f in JSON_FAULTS)],
    ids=lambda value: str(value)[-24:],
)
def test_a_fault_is_named_with_its_file_line_and_cause(name, content, line, cause):
    with pytest.raises(InputError, match=f"^evals/{name}:{line}: .*{re.escape(cause)}"):
        load(name, content)


PIECES = [*"-:[]{}'\"&*!|>#\n\t%?,", "  ", "tests", "expect", "<<", "a", "1", "\x00", "\\u", "---"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["a.yaml", "a.json"]))
def test_any_text_is_refused_with_a_line_and_never_a_traceback(text, name):
    with pytest.raises(InputError, match=rf"^evals/{name}:\d+: "):
        load(name, text)


@given(st.sampled_from(list(json_schema()["$defs"]["Expect"]["properties"])), json_values)
@pytest.mark.slow
def test_any_value_under_expect_is_a_check_or_a_clear_error(key, value):
    test = {"name": "a", "message": "b", "expect": {key: value}}
    try:
        (case,) = load("a.json", json.dumps({"tests": [test]}))
    except InputError as error:
        assert str(error).startswith("evals/a.json:1: ")
    else:
        assert all(check.description for check in case.spec.checks())


@pytest.mark.slow
def test_the_schema_accepts_the_examples_and_refuses_a_misspelt_key():
    evals, mocks = map(jsonschema.Draft202012Validator, (json_schema(), json_schema("mocks")))
    for validator in (evals, mocks):
        validator.check_schema(validator.schema)
    for path in (ROOT / "examples" / "shop" / "evals").iterdir():
        value = YAML(typ="safe", pure=True).load(path)
        (mocks if path.stem == "mocks" else evals).validate(value)
        with pytest.raises(jsonschema.ValidationError):
            evals.validate(value | {"nmae": 1})


def checked(step, message="2"):
    (case,) = load("a.json", scenario(step).replace('"2"', f'"{message}"'))
    builder = CaseBuilder(find_project(), RunOptions(find_project(), {"mode": "live"}))
    plan = [builder.planned(case)]
    report = report_for("s", plan)
    run_plan(plan, report, builder.options)
    return report.trials[0].checks[0]


@pytest.mark.parametrize(
    ("how", "true_of", "false_of"),
    [("eq", 2, 1), ("neq", 1, 2), ("gt", 1, 2), ("gte", 2, 3), ("lt", 3, 2), ("lte", 2, 1)],
)
def test_each_operator_compares_counts_and_values(how, true_of, false_of):
    for make in (lambda n: node(count=n), lambda n: node(value=n, source="input", path="size")):
        assert checked(make(true_of) | {"operator": how}).passed
        assert not checked(make(false_of) | {"operator": how}).passed


@pytest.mark.parametrize(
    ("step", "passed", "says"),
    [
        (node(path="items[0].title", value="Tea"), True, ""),
        (node(path="items.0.sold", value="3"), True, ""),
        (node(path="text", selector="first", value="x"), True, ""),
        (node(path="json.a", value=1), False, "it is true"),
        (node(path="items", operator="contains", value={"sold": 3}), True, ""),
        (node(path="items[0]", value={"sold": 3}), False, "Tea"),
        (node(path="text", operator="contains", value="y"), False, 'it is "xx"'),
        (node(path="text", operator="matches", value="^x+$"), True, ""),
        (node(path="text", operator="lt", value=1), False, "is not a number"),
        (node(path="items[0].sold", operator="exists"), True, ""),
        (node(path="items[1]", operator="exists", value=False), True, ""),
        (node(path="items[0].name", operator="neq", value=1), False, "with the keys title, sold"),
        (node(source="record", path="mocked", value=False), True, ""),
        (node(nodeId="idle", operator="exists", value=False), False, "never ran; these ran: work"),
        (node(nodeId="idle", count=0), True, ""),
        (node(nodeId="wrok", count=0), False, 'Did you mean "work"?'),
        (node(nodeId=None, nodeType="webhook", count=0), True, ""),
        (node(nodeId=None, nodeType="webhok", count=0), False, 'Did you mean "webhook"?'),
        (node(nodeId=None, nodeType="tool", count=0), False, "no model call was seen"),
        ({"type": "conversationAssertion", "expectNoResponse": True}, False, 'it said "Done."'),
        ({"type": "smartAssertion", "expectedOutput": "a"}, False, "it gave 5"),
        ({"type": "smartAssertion", "expectedOutput": "a", "minScore": 5}, True, ""),
    ],
)
def test_a_step_passes_or_says_what_there_was(step, passed, says):
    result = checked(step)
    assert (result.passed, says in result.reason) == (passed, True), result.reason


def test_a_judged_value_that_is_too_long_fails_with_its_size():
    step = {"type": "smartAssertion", "nodeId": "work", "path": "text", "expectedOutput": "a"}
    assert "20,001 characters" in checked(step, "20001").reason


def test_a_node_that_is_unknown_fails_negated_too():
    run = AgentRun(Trace())
    for check in (NodeCount(node="a", count=0), NodeValue(address=Address(node="a"), value=1)):
        assert not check.result(run).passed and not (~check).result(run).passed


def test_a_wrong_value_is_named_by_the_key_that_the_user_wrote():
    with pytest.raises(InputError, match=r'a\.yaml:2: "max_steps": input should be'):
        load("a.yaml", "tests:\n- {name: a, message: b, expect: {max_steps: many}}\n")
