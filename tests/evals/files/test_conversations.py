"""Messages, defaults and simulated users in eval files, with and without a dataset."""

# Each row of a table is one line.
# ruff: noqa: E501

import csv
import json
import re
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML
from support.command import command, report, write
from support.file_cases import texts_of

from agentic_test import EvalCheck, load_cases
from agentic_test.errors import InputError
from agentic_test.evals.files.layouts import json_schema
from agentic_test.evals.files.loading import Loader
from agentic_test.evals.messages import Approval, Resume
from agentic_test.project.settings import find_project

SETTINGS = """
[tool.agentic-test]
agent = "bot:reply"
model = "bot:user"
nodes.read = {type = "function", target = "bot:read"}
nodes.other = {type = "function", target = "bot:other"}
"""
AGENT = """
import json
from agentic_test import AgentResult, FakeChatModel, FakeReply

def read(): return "real"
def other(): return "real"

def reply(message, history, vars, attachments=(), approve=None, resume="none"):
    if approve is not None:
        return f"approved: {approve}"
    if resume != "none":
        return f"answered {resume!r}"
    if message == "refund":
        return AgentResult(status="paused")
    if message == "mocks":
        return f"{read()} {other()} {vars}"
    if message == "think":
        from openai import OpenAI
        with FakeChatModel([FakeReply.text("a")] * 2):
            for _ in range(2):
                OpenAI(api_key="x", base_url="http://127.0.0.1:9/v1").chat.completions.create(
                    model="m", messages=[{"role": "user", "content": "a"}]
                )
    if message == "recall":
        return f"first: {history[0]['content'] if history else 'nothing'}"
    return " ".join([message, *(one.name for one in attachments)])

def user(system, conversation):
    if "easy" in system and "nothing yet" not in conversation:
        return json.dumps({"done": True})
    return json.dumps({"done": False, "message": "refund" if "money" in system else "hello"})
"""
PNG = b"\x89PNG\r\n\x1a\n0"


@pytest.fixture(autouse=True)
def project():
    write("pyproject.toml", SETTINGS)
    write("bot.py", AGENT)
    for name in ("evals/a.png", "evals/data/b.png", "evals/data/c.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(PNG)
    write("evals/a.txt", "text")


def short(keys):
    return f"tests:\n- {{name: a, {keys}}}"


def scenario(steps, keys=""):
    return f"name: a\nevalSpec: {{steps: [{steps}], {keys}}}"


def rows(*cells):
    with Path("evals/data/rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "cell"), *enumerate(cells)])


def with_rows(keys):
    return short(f"dataset: data/rows.csv, {keys}")


def load(text):
    write("evals/a.yaml", text)
    return Loader(find_project()).load_all()


def outcomes(text):
    write("evals/a.yaml", text)
    done = command("run", "--mode", "live")
    assert done.returncode in (0, 1), done.stderr
    return [case["attempts"][0]["outcome"] for case in json.loads(done.stdout)["cases"]]


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft202012Validator(json_schema())


def fits(schema, text):
    return schema.is_valid(YAML(typ="safe", pure=True).load(text))


HISTORY = "history: [{role: user, content: X}, {role: assistant, content: b}]"
# Each passes with the first value in the place of X, and fails with the second.
FORMS = [
    (short("message: {text: b, images: X}, expect: {contains: a.png}"), "a.png", "data/b.png"),
    (short("message: {files: [X]}, expect: {contains: a.txt}"), "a.txt", "a.png"),
    (short("messages: [refund, {approve: X, expect: {contains: 'True'}}]"), "true", "false"),
    (short("messages: [X, {approve: true}], expect: {succeeded: true}"), "refund", "hello"),
    (short("messages: [refund, {resume: X}], expect: {contains: None}"), "null", "false"),
    (short("messages: [one, {text: two, expect: {contains: X}}, three]"), "two", "one"),
    (short("messages: [one, {text: two, expect: {not_contains: X}}]"), "one", "two"),
    (short(f"{HISTORY}, message: recall, expect: {{contains: 'first: Ann'}}"), "Ann", "Bob"),
    (short("simulatedUser: {goal: X, maxTurns: 2}"), "easy", "hard"),
    (short("simulatedUser: {goal: X, maxTurns: 2, reachesGoal: false}"), "hard", "easy"),
    (short("simulatedUser: {goal: easy money, approve: X}, expect: {contains: 'True'}"), "true", "false"),
    (short("message: X, simulatedUser: {goal: easy}, expect: {contains: hi}"), "hi", "ho"),
    (short("message: think, budget: {tokens: X}, expect: {contains: think}"), "1000", "1"),
    (short("message: think, budget: {seconds: X}, expect: {contains: think}"), "600", "0"),
    ("defaults: {expect: {not_contains: X}}\n" + short("messages: [sorry, refund], expect: {status: paused}"), "secret", "sorry"),
    (short("message: think, budget: {steps: X}, expect: {contains: think}"), "2", "1"),
    (scenario("{type: user, text: one}, {type: user, text: two, expect: {contains: X}}"), "two", "one"),
    (scenario("{text: one}, {text: two}, {expect: {contains: X}}, {text: three}"), "one", "three"),
    (scenario("{type: user, text: refund}, {approve: X}, {expect: {contains: 'True'}}"), "true", "false"),
    (scenario("{type: user, text: refund}, {resume: X, expect: {contains: '[1]'}}"), "[1]", "[2]"),
    (scenario("{type: user, images: X, expect: {contains: a.png}}"), "a.png", "data/b.png"),
    (scenario("{text: recall, expect: {contains: Ann}}", HISTORY), "Ann", "Bob"),
    (scenario("{text: think, expect: {contains: think}}", "budget: {steps: X}"), "2", "1"),
    (scenario("{type: simulatedUser, goal: X, reachesGoal: false}"), "hard", "easy"),
    ("defaults: {expect: {not_contains: X}}\n" + short("message: b, expect: {not_contains: c}"), "d", "b"),
    ("defaults: {expect: {not_contains: d}}\n" + short("message: b, expect: {not_contains: X}"), "c", "b"),
    ("defaults: {message: X, expect: {contains: b}}\n" + short(""), "b", "c"),
    ("defaults: {simulatedUser: {reachesGoal: X}}\n" + short("simulatedUser: {goal: easy}"), "true", "false"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "good", "bad"), FORMS, ids=range(len(FORMS)))
def test_each_form_can_pass_and_can_fail(text, good, bad, schema):
    write("evals/b.yaml", text.replace("X", bad))
    assert outcomes(text.replace("X", good)) == ["passed", "failed"]
    assert fits(schema, text.replace("X", good))


def test_mappings_merge_with_the_defaults_and_other_keys_replace_them():
    def mock(output):
        return {"response": {"output": output}}

    defaults = {"vars": {"a": 1, "b": 1}, "nodeMocks": {"read": mock("x"), "other": mock("x")}}
    defaults |= {"tags": ["x"], "repeats": 2, "message": "x", "expect": {"succeeded": True}}
    test = {"name": "a", "vars": {"b": 2}, "nodeMocks": {"other": mock("y")}, "tags": ["y"]}
    write("evals/a.json", {"defaults": defaults, "tests": [test | {"messages": ["mocks"]}]})
    (case,) = report("run")["cases"]
    replies = [attempt["turns"][0]["reply"] for attempt in case["attempts"]]
    assert (replies, case["tags"]) == (["x y {'a': 1, 'b': 2}"] * 2, ["y"])


def test_a_default_is_the_text_that_was_typed():
    text = "defaults: {message: 1.10, expect: {contains: 007}}\ntests: [{name: a}, {name: b}]"
    for case in load(text):
        assert (texts_of(case), case.checks[0].text) == (["1.10"], "007")


OK = "expect: {contains: b}"
AFTER = "\n" + short(f"message: b, {OK}")
GUIDE = "docs/moving-from-promptfoo-or-deepeval.md"
# The schema refuses these too.
MALFORMED = [
    (short(f"message: {{message: b}}, {OK}"), 2, 'unknown key "message". Did you mean "text"?'),
    (short(f"message: {{text: b, image: a.png}}, {OK}"), 2, 'Did you mean "images"?'),
    (short(f"message: b, images: a.png, {OK}"), 2, "goes inside a message"),
    (short(f"messages: [{{role: user, content: b}}], {OK}"), 2, 'go under "history"'),
    (short(f"messages: [b, {{approve: yes}}], {OK}"), 2, '"approve" must be true or false'),
    (short(f"messages: [b, {{approve: true, text: b}}], {OK}"), 2, "stands by itself"),
    (short(f"messages: [b, {{approve: true, resume: 1}}], {OK}"), 2, "stands by itself"),
    (short(f"messages: [b, {{{OK}}}]"), 2, "a message needs"),
    (short("message: {text: b, expect: {contians: b}}"), 2, 'Did you mean "contains"?'),
    (short(f"message: b, history: [{{role: system, content: b}}], {OK}"), 2, "cannot be 'system'"),
    (short(f"message: b, budget: {{step: 1}}, {OK}"), 2, 'Did you mean "steps"?'),
    (short(f"message: b, budget: {{}}, {OK}"), 2, 'needs "steps"'),
    (short("simulatedUser: {goal: b, reaches_goal: false}"), 2, 'Did you mean "reachesGoal"?'),
    (short(f"message: b, defaults: {{{OK}}}"), 2, "at the top of the file"),
    (scenario("{text: b}, {expect: {contians: b}}"), 2, 'Did you mean "contains"?'),
    (scenario("{text: b}, {approve: no}"), 2, '"approve" must be true or false'),
    (scenario("{text: b}, {aprove: true}"), 2, 'Did you mean "approve"?'),
    (scenario("{text: b}, {nodeId: read, count: 1}"), 2, '"type" is missing'),
    ("defaults:\n  expect:\n    contians: b" + AFTER, 3, 'Did you mean "contains"?'),
    ("defaults:\n  repeat: 2" + AFTER, 2, 'Did you mean "repeats"?'),
    ("defaults:\n  repeats: 99" + AFTER, 2, "less than or equal to 10"),
    ("defaults:\n  budget:\n    steps: -1\n" + short(f"message: b, budget: {{tokens: 1}}, {OK}"), 3, "or equal to 0"),
    ("defaults: [a]" + AFTER, 1, "must hold keys and values"),
    ("prompts: [a]\nproviders: [b]", 1, GUIDE),
    ("defaultTest: {}" + AFTER, 1, GUIDE),
    ("tests:\n- assert: [{type: contains, value: b}]", 1, GUIDE),
    ("- vars: {a: b}\n  assert: [{type: is-json}]", 1, GUIDE),
    ("tests: file://tests.csv", 1, GUIDE),
]  # fmt: skip
UNPLAYABLE = [
    (short(f"message: {{approve: true}}, {OK}"), 2, "the first message cannot be"),
    (scenario(f"{{resume: 1, {OK}}}"), 2, "the first message cannot be"),
    (scenario(f"{{{OK}}}, {{text: b}}"), 2, "must start with"),
    (short(f"message: {{images: b.png}}, {OK}"), 2, "cannot read evals/b.png"),
    (short("messages: [b, {approve: true}]"), 2, "checks nothing"),
    (short(f"message: {{text: b, expect: {{}}}}, {OK}"), 2, "checks nothing"),
    (short("message: {text: b, expect: {contains: {text: b, weight: 0}}}"), 2, "could not fail"),
    (short("simulatedUser: {goal: b}, threshold: 0.5"), 2, '"threshold" needs'),
    (short("simulatedUser: {persona: b}"), 2, '"goal" is missing'),
    (short("message: {text: b, expect: {not: {judge: b}}}"), 2, "needs a judge"),
    (scenario("{text: b}, {expect: {answer_equals: true}}"), 2, "has no reference"),
    ("defaults:\n  nodeMocks:\n    raed: {response: {output: 1}}" + AFTER, 3, 'mean "read"?'),
    ("defaults:\n  expect:\n    not_contains: '{{secret}}'" + AFTER, 3, 'no column "secret"'),
    ("defaults:\n  expect:\n    contians: '{{a}}'\n" + short("message: b, vars: {a: b}"), 3, 'mean "contains"?'),
]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "line", "cause"), MALFORMED + UNPLAYABLE, ids=lambda v: str(v)[-24:]
)
def test_a_near_miss_is_named_where_it_is_written(text, line, cause, schema):
    with pytest.raises(InputError, match=f"^evals/a.yaml:{line}: .*{re.escape(cause)}"):
        load(text)
    assert (text, line, cause) in UNPLAYABLE or not fits(schema, text)


def test_cells_give_files_from_the_folder_of_their_dataset(schema):
    rows("b.png", "", '["b.png", "c.png"]')
    text = with_rows(f"message: {{text: b, images: [a.png, '{{{{cell}}}}']}}, {OK}")
    names = [[one.name for one in case.spec.message.said.attachments] for case in load(text)]
    assert names == [["a.png", "b.png"], ["a.png"], ["a.png", "b.png", "c.png"]]
    assert fits(schema, text)
    text = with_rows("message: {text: b, images: '{{cell}}', expect: {contains: b.png}}")
    assert outcomes(text) == ["passed", "failed", "passed"]


@pytest.mark.parametrize(
    ("key", "cells", "answers"),
    [
        ("approve", ["TRUE", "false"], [Approval(True), Approval(False)]),
        ("resume", ["False", "007", '{"a": 1}'], [Resume(False), Resume("007"), Resume({"a": 1})]),
    ],
)
def test_cells_answer_a_pause_in_both_layouts(key, cells, answers):
    rows(*cells)
    steps = f"{{text: refund}}, {{{key}: '{{{{cell}}}}', {OK}}}"
    for text in (with_rows(f"messages: [{steps}]"), scenario(steps, "dataset: data/rows.csv")):
        assert [case.spec.steps[1].said for case in load(text)] == answers


def test_a_cell_that_is_a_whole_message_is_only_text():
    write("evals/data/rows.jsonl", json.dumps({"cell": {"approve": True}}))
    (case,) = load(short(f"dataset: data/rows.jsonl, messages: [b, '{{{{cell}}}}'], {OK}"))
    assert texts_of(case) == ["b", '{"approve": true}']


CELLS = [
    ("history: C, message: recall, expect: {contains: Ann}", '[{"role": "user", "content": "Ann"}]', ""),
    ("simulatedUser: {goal: C}", "easy", "hard"),
    ("simulatedUser: {goal: b, persona: C, maxTurns: 1}", "easy", ""),
    ("simulatedUser: {goal: easy, reachesGoal: C}", "True", "False"),
    ("simulatedUser: {goal: hard, maxTurns: C, reachesGoal: false}, expect: {python: 'bot:once'}", "1", ""),
    ("message: think, budget: {steps: C}, expect: {contains: think}", "2", "1"),
    ("message: {text: b, expect: {not_contains: C}}", '["c", "d"]', '["c", "b"]'),
    ("message: b, expect: {not: {contains: C}}", '["c", "d"]', '["c", "b"]'),
    ("message: b, expect: {not: {answer_contains: {text: C, required: true}}}", '["c"]', '["c", "b"]'),
    ("message: b, expect: {any_of: [{contains: z}, {not: {contains: C}}]}", '["c"]', '["c", "b"]'),
    ("message: b, expect: {any_of: {checks: [{contains: z}, {contains: C}]}}", '["b"]', '["b", "c"]'),
    ("message: (b), expect: {not: {answer_matches: '^{{cell}}$'}}", ".*", "(b)"),
    ("message: '{\"a\": 1}', expect: {answer_has: C}", '{"a": 1}', '{"a": 1, "weight": 0}'),
    ("message: '{\"a\": 1}', expect: {answer_has: {a: C}}", "1", "2"),
    ("message: '{\"a\": 1}', expect: {not: {answer_has: {a: C}}}", "[2, 3]", "[2, 1]"),
]  # fmt: skip


@pytest.mark.parametrize(("keys", "good", "bad"), CELLS, ids=range(len(CELLS)))
def test_each_cell_can_pass_and_can_fail(keys, good, bad):
    write("bot.py", f"{AGENT}\ndef once(run): return 'more' if run.turns[1:] else None")
    rows(good, bad)
    assert outcomes(with_rows(keys.replace("C", "'{{cell}}'"))) == ["passed", "failed"]


def test_the_defaults_may_have_the_dataset_and_a_ban_on_its_cells(schema):
    rows('["c"]', '["c", "b"]')
    text = "defaults: {dataset: data/rows.csv, expect: {not_contains: '{{cell}}'}}" + AFTER
    assert outcomes(text) == ["passed", "failed"]
    assert fits(schema, text)


@pytest.mark.parametrize("written", ["C", "[get, C]", "{names: C, required: true}"])
@pytest.mark.parametrize("cell", ["get, put", '["get", "put"]'])
def test_a_cell_lists_the_tools_that_are_allowed(written, cell):
    rows(cell)
    keys = f"message: b, expect: {{only_tools: {written}}}".replace("C", "'{{cell}}'")
    assert set(load(with_rows(keys))[0].checks[-1].names) == {"get", "put"}


CODE = "a cell cannot name code"
BAD_CELLS = [
    ("messages: [b, {approve: C}]", "", '"cell" is empty'),
    ("messages: [b, {approve: C}]", "yes", 'column "cell", "approve" must be true or false'),
    ("messages: [b, {resume: C}]", "", '"cell" is empty'),
    ("message: {text: C, images: C}", "", "row 2: a message needs"),
    ("message: {images: C}", "gone.png", "row 2: cannot read evals/data/gone.png"),
    ("message: {files: C}", "../../../x", "outside the project"),
    ("message: b, history: C", "hello", "a history must be"),
    ("simulatedUser: {goal: C}", "", '"cell" is empty'),
    ("simulatedUser: {goal: b, reachesGoal: C}", "", '"cell" is empty'),
    ("message: {text: b, expect: {not_contains: C}}", "", '"cell" is empty'),
    ("message: {text: b, expect: {not: {contains: C}}}", "1042.0", "a ban could miss"),
    ("message: {text: b, expect: {not: {answer_matches: C}}}", '["a", "b"]', "is a list"),
    ("message: {text: b, expect: {not: {answer_has: {weight: C}}}}", "N/A", "a ban could miss"),
    ("message: {text: b, expect: {not: {called_tool: {name: a, where: {weight: C}}}}}", "", "is empty"),
    ("message: {text: b, expect: {any_of: [{tools: a}, {no_tools: C}]}}", "None", "a ban could miss"),
    ("message: {text: b, expect: {only_tools: C}}", "", '"cell" is empty'),
    ("message: {text: b, expect: {only_tools: [C]}}", "NULL", "a ban could miss"),
    ("message: {text: b, expect: C}", '{"python": "bot:read"}', CODE),
    ("message: {text: b, C: {python: 'bot:read'}}", "expect", CODE),
    ("message: {text: b, expect: {python: C}}", "bot:read", CODE),
    ("message: {text: b, expect: {not: C}}", '{"python": "bot:read"}', CODE),
    ("message: {text: b, expect: {not: {C: 'bot:read'}}}", "python", CODE),
    ("message: {text: b, expect: {any_of: [{tools: a}, C]}}", '{"python": "bot:read"}', CODE),
    ("message: {text: b, expect: {any_of: [{tools: a}, {python: C}]}}", "bot:read", CODE),
    ("message: {text: b, expect: {evidence_relevant: {judge: C}}}", "bot:read", CODE),
    ("message: {text: b, expect: {relevant: C}}", '{"judge": "bot:read"}', CODE),
]  # fmt: skip


@pytest.mark.parametrize(("keys", "cell", "cause"), BAD_CELLS, ids=range(len(BAD_CELLS)))
def test_a_cell_that_could_mislead_is_refused(keys, cell, cause):
    rows(cell)
    with pytest.raises(InputError, match=re.escape(cause)):
        load(with_rows(f"{keys}, {OK}".replace("C", "'{{cell}}'")))


def test_a_default_ban_lets_a_case_end_paused_without_a_reply():
    text = "defaults: {expect: {not_contains: secret}}\n"
    assert outcomes(text + short("message: refund, expect: {status: paused}")) == ["passed"]


def test_an_attached_json_or_yaml_file_is_no_eval_file():
    files = {"0.json": '{"tests": 3}', "list.json": "[1]", "data/bad.yaml": "a: [", "z.yml": "a: 1"}
    for name, text in files.items():
        write(f"evals/{name}", text)
    rows("bad.yaml")
    text = with_rows(f'message: {{files: [0.json, list.json, z.yml, "{{{{cell}}}}"]}}, {OK}')
    assert len(load(text)) == 1
    # pytest loads each file by itself.
    assert Loader(find_project()).load_all(["evals/z.yml"]) == []
    write("evals/stray.yaml", "a: 1")
    with pytest.raises(InputError, match=r"^evals.stray.yaml:1: this is not an eval file.*$"):
        load(text)


def test_a_cell_of_tool_names_is_split_in_files_and_in_python():
    rows("pay, refund")
    (case,) = load(with_rows('message: b, expect: {not: {waits_for: "{{cell}}"}}'))
    assert [check.check.name for check in case.spec.checks()] == ["pay", "refund"]

    def checks(row):
        return [EvalCheck.only_tools(row["cell"]), ~EvalCheck.waits_for(row["cell"])]

    (case,) = load_cases("evals/data/rows.csv", "cell", checks)
    allowed, *bans = case.steps[1:]
    assert allowed.names == [ban.check.name for ban in bans] == ["pay", "refund"]
    rows('["a", "b"]')
    with pytest.raises(InputError, match="is a list"):
        load(with_rows('message: b, expect: {not: {waits_for: {question: "{{cell}}"}}}'))
