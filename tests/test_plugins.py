"""Extension points, used from outside with public names only."""

import json
import re
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx2
import jsonschema
import pytest
from support.calls import NO_CERTIFICATES, new_python, python
from support.command import ROOT, command, echo_project, report, short, write
from support.loopback import as_json

from agentic_test import (
    AgentRun,
    Check,
    Dialect,
    DialectError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    FakeChatModel,
    FakeError,
    Finding,
    Judge,
    OpenAIChat,
    Provider,
    Reply,
    SettingsError,
    Trace,
    capture,
    load_trace,
    register_dialect,
    register_reporter,
    require,
    use_cassette,
)
from agentic_test.dialects import providers, routing
from agentic_test.reports import reporters

KEY = "acme-key-0123456789"
PACKAGE = """
[project]
name = "acme-plugin"
version = "1"

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
BOT = """
import os, uuid, httpx
headers = {"x-acme-key": os.environ["ACME_API_KEY"]}

def reply(message):
    sent = {"model": "small", "prompt": message, "request_id": str(uuid.uuid4())}
    url = os.environ["ACME_BASE_URL"] + "/acme-generate"
    return httpx.post(url, json=sent, headers=headers).json()["output"]
"""
FAKED = """
import bot
from agentic_test import FakeChatModel

def test_faked():
    with FakeChatModel(["Hi."]):
        assert bot.reply("a") == "Hi."
"""


@pytest.fixture(autouse=True)
def registries(monkeypatch):
    """What a test registers is forgotten afterwards."""
    monkeypatch.setattr(providers, "_table", providers.known_providers())
    monkeypatch.setattr(routing, "_from_plugins", {})
    monkeypatch.setattr(reporters, "_reporters", {})
    yield
    routing._routes_by_url.cache_clear()


def in_the_docs(language):
    page = (ROOT / "docs" / "extending.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.S | re.M)


def acme_model(request):
    judging = "Rubric" in request.body.fields["prompt"]
    output = '{"passed": true}' if judging else f"red,green,blue {request.headers['x-acme-key']}"
    return as_json({"output": output, "tokens_in": 3, "tokens_out": 2})


@pytest.mark.slow
def test_an_installed_package_adds_a_check_a_provider_and_a_reporter(server, monkeypatch):
    write("source/pyproject.toml", PACKAGE)
    write("source/acme_plugin/__init__.py", "from acme_plugin import checks, provider, report")
    for block in in_the_docs("python"):
        assert "agentic_test." not in block, "only public names"
        write("source/" + block.splitlines()[0].removeprefix("# "), block)
    install = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *install], check=True)
    write("project/pyproject.toml", in_the_docs("toml")[0])
    write("project/evals/a.yaml", in_the_docs("yaml")[0])
    write("project/bot.py", BOT)
    write("project/test_faked.py", FAKED)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    monkeypatch.setenv("ACME_BASE_URL", server.url)
    monkeypatch.chdir("project")
    server.answer = acme_model

    run = ["-m", "agentic_test", *in_the_docs("sh")[0].split()[1:]]
    for variables, source in (({"ACME_API_KEY": KEY}, "live"), ({"CI": "true"}, "replayed")):
        done = new_python(*run, **variables)
        assert done.returncode == 0, done.stderr
        attempts = [case["attempts"][0] for case in json.loads(done.stdout)["cases"]]
        assert [(a["source"], a["steps"], a["inputTokens"]) for a in attempts] == [
            (source, 1, 3)
        ] * 2
        assert len(server.requests) == 3
    assert json.loads(Path("results.jsonl").read_text().splitlines()[0])["case"] == "Greets briefly"
    assert not any(KEY.encode() in f.read_bytes() for f in Path().rglob("*") if f.is_file())
    assert "0 problems" in python("-m", "agentic_test", "cassette", "check").stdout
    done = python("-m", "pytest", "-p", "agentic_test", CI="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "3 passed" in done.stdout, done.stdout

    write("pyproject.toml", "")
    done = python("-m", "agentic_test", "cassette", "show", next(Path("cassettes").rglob("*.json")))
    assert done.returncode == 2
    assert 'the dialect "acme-chat" is unknown. Add the module' in done.stderr


def with_plugin(source, expect=None):
    tests = [short("a", expect=expect) if expect else short("a")]
    echo_project(tests, settings='plugins = ["mine"]')
    write("mine.py", f"from agentic_test import *\n{source}")


@cache
def check_schema(text):
    jsonschema.Draft202012Validator.check_schema(json.loads(text))


def validate_by_schema(file):
    """Most of the schema is the same for every plugin, so each definition is checked only once."""
    schema = json.loads(command("schema").stdout)
    for part in (schema | {"$defs": {}}, *schema["$defs"].values()):
        check_schema(json.dumps(part))
    jsonschema.Draft202012Validator(schema).validate(json.loads(Path(file).read_text()))


def check_class(members, name="Mine"):
    lines = [f"class {name}(Check):", *members.split("; ")]
    lines += ["description = property(lambda self: repr(dict(self)))"]
    lines += ["def examine(self, run): return Finding(True, 'seen')"]
    return "\n    ".join(lines) + "\n"


@pytest.mark.parametrize(
    ("members", "value", "fields"),
    [
        ("shorthand = 'b'; a: int = 0; b: int = 0", 3, [{"a": 0, "b": 3}]),
        ("shorthand = 'b'; a: int = 0; b: int = 0", {"a": 1}, [{"a": 1, "b": 0}]),
        ("a: int = 0; b: int", 3, [{"a": 0, "b": 3}]),
        ("a: dict[str, int]", {"x": 1}, [{"a": {"x": 1}}]),
        ("a: list[str]", ["x"], [{"a": ["x"]}]),
        ("repeats = True; a: int", [1, {"a": 2}], [{"a": 1}, {"a": 2}]),
        ("a: int; b: int", {"a": 1, "b": 2}, [{"a": 1, "b": 2}]),
        ("pass", True, [{}]),
    ],
)
def test_a_keyed_check_runs_validates_and_is_in_the_schema(members, value, fields):
    key = "json"  # It is also the name of a method of pydantic's models.
    with_plugin(check_class(f"key = {key!r}; {members}"), {key: value})
    assert command("validate").returncode == 0 and not Path("imported").exists()
    validate_by_schema("evals/a.json")
    checks = report("run")["cases"][0]["attempts"][0]["checks"]
    assert [check["description"] for check in checks] == list(map(repr, fields))


@pytest.mark.parametrize(
    ("members", "expect", "says"),
    [
        ("a: int; b: int", {"mine": 3}, "must hold keys and values"),
        ("a: int; b: int", {"mine": True}, "must hold keys and values"),
        ("pass", {"mine": False}, "Write true"),
        ("a: int", {"mine": "x"}, "valid integer"),
        ("a: int", {"mnie": 1}, 'Did you mean "mine"?'),
        ("a: int", {"other": 1}, "needs the setting plugins"),
        ("a: int", {"mine": {"a": 1, "b": 1}}, 'unknown key "b"'),
    ],
)
def test_a_wrong_value_for_a_keyed_check_is_named_with_its_line(members, expect, says):
    with_plugin(check_class(f"key = 'mine'; {members}"), expect)
    done = command("validate")
    assert done.returncode == 2 and re.match(rf"evals/a.json:\d+: .*{re.escape(says)}", done.stderr)
    with pytest.raises(jsonschema.ValidationError):
        validate_by_schema("evals/a.json")


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (check_class("key = 'contains'"), 'the key "contains", which is taken'),
        (check_class("key = 'judge'"), "which is taken"),
        (check_class("key = 'x'") + check_class("key = 'x'", "Other"), "mine.Other has the key"),
        (check_class("key = 'x'; shorthand = 'limti'; limit: int"), 'Did you mean "limit"?'),
        (check_class("key = 'x'; trace: Trace"), "cannot hold"),
        ("class Mine(Check):\n key = 'x'", '"examine" method'),
        (check_class("key: str = 'x'"), "leave out the type"),
        (check_class("key = 'x'").replace("property", ""), '"description" property'),
        ("1 / 0", "ZeroDivisionError: division by zero (at mine.py:2)"),
        ("import nowhere", "Fix it"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
@pytest.mark.filterwarnings("ignore:Field name")
@pytest.mark.parametrize("verb", ["validate", "schema", "run"])
def test_a_broken_plugin_stops_everything(verb, source, says):
    with_plugin(source)
    done = command(verb)
    assert (done.returncode, done.stderr[:17], says in done.stderr) == (
        2,
        "pyproject.toml:3:",
        True,
    )


@pytest.mark.parametrize(
    "opening", [lambda: use_cassette("a.json"), capture, lambda: FakeChatModel([])]
)
def test_a_missing_plugin_is_an_error_before_any_call(opening):
    write("pyproject.toml", '[tool.agentic-test]\nplugins = "nowhere"')
    with pytest.raises(SettingsError, match=r'toml:2: .*"nowhere"\. Install it'), opening():
        pytest.fail("the block ran")


@pytest.mark.parametrize("returned", [None, True, Finding(len, ""), Finding("no", "")])
def test_a_check_that_returns_no_finding_fails_and_so_does_its_negation(returned):
    class Sloppy(Check):
        description = property(lambda _: "it holds")

        def examine(self, run):
            return returned

    for check in (Sloppy(), ~Sloppy()):
        result = check.result(AgentRun(Trace()))
        assert (result.passed, "Finding" in result.reason) == (False, True)


def test_a_check_can_await_and_keep_a_result_in_the_take():
    source = """
import pathlib
async def ask_service(text):
    with pathlib.Path("asked").open("a") as file:
        file.write("x")
    return len(text)

class Scored(Check):
    key = "scored"
    description = property(lambda _: "it is scored")

    def examine(self, run):
        given = {"answer": run.answer}
        return Finding(True, "", run.remember("score", given, lambda: run.call(ask_service, "abc")))
"""
    with_plugin(source, {"scored": True})
    assert [report("run")["score"] for _ in range(2)] == [3, 3]
    assert Path("asked").read_text() == "x"
    shown = command("cassette", "show", next(Path("cassettes").rglob("*.json"))).stdout
    assert shown.startswith('note: score\n  given: {"answer": "yes"}\n  result: 3\n')


@pytest.mark.parametrize(
    ("reporter", "passes", "code"),
    [
        ("lambda run: 1 / 0", True, 2),
        ("lambda run: None", True, 2),
        ("lambda run: exit(0)", False, 1),
        ("lambda run: str(run.cases.clear())", False, 1),
    ],
)
def test_a_reporter_cannot_turn_a_run_green_or_spoil_other_reports(reporter, passes, code):
    with_plugin(
        f"from sys import exit\nregister_reporter('bad', {reporter})\n"
        "register_reporter('good', lambda run: repr([trial.trace for trial in run.trials]))",
        {"contains": "yes" if passes else "no"},
    )
    done = command("run", "--report", "bad=a.txt", "--report", "good=b.txt")
    assert (done.returncode, Path("b.txt").read_text()) == (code, "[None]")
    assert Path("a.txt").exists() != ('The reporter "bad" failed' in done.stderr)


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("mnie=a.txt", 'Did you mean "mine"?'),
        ("mine", "NAME=FILE"),
        ("junit=a.xml", "--junit a.xml"),
        ("mine=evals/a.json", "eval file"),
    ],
)
def test_a_wrong_report_flag_is_refused_before_the_run(flag, says):
    with_plugin("register_reporter('mine', str)")
    done = command("run", "--report", flag)
    assert (done.returncode, says in done.stderr, Path("imported").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["json", "taken", "a=b", ""])
def test_a_reporter_needs_a_free_and_plain_name(name):
    register_reporter("taken", repr)
    with pytest.raises(ValueError, match="name"):
        register_reporter(name, str)


class Acme(Dialect):
    name = "acme"
    url_pattern = re.compile(r"/(?P<operation>generate)$")

    def read_answer(self, answer):
        return Reply(answer["output"])


def variant(base=Acme, **members):
    return type("Variant", (base,), {"name": "variant", **members})


def send(server, url="/generate", **fields):
    with httpx2.Client(verify=NO_CERTIFICATES) as client:
        return client.post(server.url + url, json=fields).json()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([object()], "takes a Dialect"),
        ([variant(name="anthropic")], "is taken"),
        ([variant(name="provider")], "is taken"),
        ([variant(url_pattern="/generate")], "compiled regular expression"),
        ([variant(url_pattern=re.compile("/generate"))], "group named operation"),
        ([variant(volatile_fields="id")], "must be a tuple"),
        ([variant(OpenAIChat, url_pattern=Acme.url_pattern)], "matches none of its"),
        ([Acme, Provider(name="gemini")], "is taken"),
        ([Acme, Provider(name="a", key_variables="A_KEY")], "must be a tuple"),
        ([Acme, Provider(name="a", dialect="acmee", base_url="http://a")], 'mean "acme"'),
        ([Acme, Provider(name="a", dialect="acme")], "base_url"),
        ([Acme, Provider(name="a", host_pattern="(")], "host_pattern"),
    ],
)
def test_a_faulty_dialect_or_provider_registers_nothing(arguments, says):
    before = set(routing.DIALECTS), providers.known_providers()
    with pytest.raises((TypeError, ValueError), match=says):
        register_dialect(*arguments)
    assert (set(routing.DIALECTS), providers.known_providers()) == before


def test_a_reader_that_raises_loses_no_recording_and_passes_no_check(server, path):
    register_dialect(Acme)
    answers = iter([{"output": "Hi."}, {"tool": "delete_all"}])
    server.answer = lambda _: as_json(next(answers))
    with use_cassette(path, redact=str.upper):
        send(server, n=1), send(server, n=2)
    trace = load_trace(path)
    assert trace.steps == 1
    with pytest.raises(AssertionError, match=r"read_answer.* KeyError at .*test_plugins.py:"):
        require(trace, EvalCheck.did_not_call_tool("delete_all"))


def test_a_plugin_is_tried_first_and_leaves_other_bodies_to_the_built_in_dialect(server):
    pattern = re.compile(r"/(?P<operation>chat/completions)$")
    register_dialect(variant(url_pattern=pattern, body_fields=("acme",)))
    server.answer = lambda _: as_json({"output": "ours", "choices": []})
    with capture() as trace:
        send(server, "/chat/completions", acme=1), send(server, "/chat/completions")
    assert [call.dialect for call in trace.calls] == ["variant", "openai-chat"]


def test_a_providers_outages_are_not_recorded(server, path):
    register_dialect(Acme, Provider(name="acme", outage_codes=("busy",)))
    server.answer = lambda _: as_json({"error": {"code": "busy"}})
    with pytest.warns(UserWarning, match="error busy"), use_cassette(path):
        send(server)
    assert not path.exists()


def test_a_provider_can_serve_a_built_in_dialect(server):
    register_dialect(OpenAIChat, Provider(name="ours", dialect="openai-chat", base_url=server.url))
    assert Judge("ours:m").ask("system", "Hello", purpose="judge") == "You said: Hello"


def test_a_fake_says_which_method_a_dialect_lacks(server):
    register_dialect(variant(write_answer=lambda self, reply: {"output": reply.text}))
    with pytest.raises(FakeError, match="no write_events method"), FakeChatModel(["a", "b"]):
        assert send(server) == {"output": "a"}
        send(server, stream=True)
    assert not server.requests


@pytest.mark.parametrize(
    "reply", ["text", Reply("a", usage={"in": 1}), Reply("a", asks=[{"name": "f"}]), Reply(None)]
)
def test_a_reply_of_the_wrong_type_is_unreadable_and_says_why(reply, server):
    register_dialect(variant(read_answer=lambda *_: reply))
    server.answer = lambda _: as_json({})
    with capture() as trace:
        send(server)
    assert (trace.steps, trace.unreadable_calls[0][:13]) == (0, "read_answer()")


def test_a_swallowed_error_in_normalise_fails_the_block_and_sends_nothing(server, path):
    register_dialect(variant(normalise=lambda self, item, mark: item["calls"]))
    with pytest.raises(DialectError, match="normalise"), use_cassette(path), suppress(Exception):
        send(server, messages=[{}])
    assert not server.requests


@pytest.mark.parametrize(("code", "stored"), [("busy", False), ("wrong", True)])
def test_an_error_whose_body_the_client_ignores_is_still_read(code, stored, server, path):
    register_dialect(Acme, Provider(name="acme", outage_codes=("busy",)))
    server.answer = lambda _: as_json({"error": {"code": code}}, 400)
    stream = httpx2.stream("POST", f"{server.url}/generate", json={})
    with warnings.catch_warnings(action="ignore"), use_cassette(path), stream as response:
        assert response.status_code == 400
    assert path.exists() == stored


def test_a_take_that_saw_only_other_traffic_says_so(server):
    server.answer = lambda _: as_json({})
    suite = EvalSuite("s", [EvalCase.text("a", "a", [EvalCheck.succeeded()])])
    with pytest.warns(UserWarning, match="is empty.*/generate"):
        suite.run(lambda _: send(server), cassettes="takes")
