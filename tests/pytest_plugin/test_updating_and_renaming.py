"""Editing a prompt and renaming tests."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.command import command, replace_in
from support.loopback import messages_of

from agentic_test.dialects.conversation import Reply

pytestmark = pytest.mark.slow

AGENT = """
import openai
client = openai.OpenAI(api_key="dummy", max_retries=0)

def ask(text):
    prompt = {"role": "system", "content": os.getenv("PROMPT", "Help the customer.")}
    messages = [prompt, {"role": "user", "content": os.getenv("SAY", "") + text}]
    return client.chat.completions.create(model="m", messages=messages).choices[0].message.content
"""
MANY = """
@pytest.mark.parametrize("n", range(200))
def test_old(cassette, n):
    assert ask(str(n)) == f"You said: {n}"
"""


def files():
    return {path: path.read_bytes() for path in Path("cassettes").rglob("*.json")}


def test_one_edit_of_200_tests_is_one_message_and_a_rename_is_free(suite, server, monkeypatch):
    run = suite(AGENT + MANY)
    run().assert_outcomes(passed=200)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "cassettes"], ["commit", "-m", "a"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    monkeypatch.setenv("PROMPT", "Help the customer very kindly.")
    with monkeypatch.context() as ci:
        ci.setenv("CI", "true")
        failed = run()
    failed.assert_outcomes(failed=200)
    assert len(failed.outlines) < 260
    assert failed.stdout.str().count("First difference") == 1
    assert sum(line.startswith("FAILED") for line in failed.outlines) == 200
    update = next(line for line in failed.outlines if "update: " in line).split()[2:]
    run(*update).assert_outcomes(passed=200)
    diff = command("cassette", "diff", "--git", "HEAD").stdout
    assert "In 200 conversations" in diff and diff.count("kindly") == 1 and diff.count("\n") < 20

    server.requests.clear()
    replace_in("test_agent.py", "test_old", "test_new")
    old = files()
    run("--cassette-mode=replay", "test_agent.py::test_new[7]").stdout.fnmatch_lines(
        ["*renamed? *test_old-7.*"]
    )
    renamed = run("-p", "xdist.plugin", "-n", "2")
    renamed.assert_outcomes(passed=200)
    renamed.stdout.fnmatch_lines(["200 recordings copied*"])
    assert not server.requests and old.items() < files().items()
    assert sorted(files().values()) == sorted([*old.values()] * 2)


def test_other_failures_and_other_edits_are_still_shown(suite, monkeypatch):
    run = suite(AGENT + MANY.replace("200", "3") + "def test_own(): assert 'mine' == 'own'")
    run()
    replace_in("test_agent.py", "ask(str(n))", "ask('b' if n else 'a')")
    result = run("-rN", "-p", "xdist.plugin", "-n", "2")
    result.assert_outcomes(failed=4)
    assert result.stdout.str().count("First difference") == 3
    result.stdout.fnmatch_lines(["*assert 'mine' == 'own'*"])


def test_the_summary_has_every_edit_of_a_single_miss(suite, monkeypatch):
    run = suite(AGENT + MANY.replace("200", "1"))
    monkeypatch.setenv("PROMPT", f"Be kind. {'Go on. ' * 200}\nSign it.")
    run()
    monkeypatch.setenv("PROMPT", f"Be very kind. {'Go on. ' * 200}\nDate it.")
    run().stdout.fnmatch_lines(["  | Be {+very +}kind.*", "  | ?-Sign-?{+Date+} it."])


def test_a_contributor_without_a_key_runs_on_stale_answers(suite, server, monkeypatch):
    run = suite(AGENT + MANY.replace("200", "2") + "def test_plain(): pass")
    run()
    before, _ = files(), server.requests.clear()
    monkeypatch.setenv("PROMPT", "Be brief.")
    for flags in ((), ("-p", "xdist.plugin", "-n", "2")):
        result = run("--cassette-allow-stale", "--junitxml=j.xml", *flags)
        junit = ElementTree.parse("j.xml")
        assert len(junit.findall("testsuite/properties/property[@name='stale']")) == 2
        assert not junit.findall("*/testcase/properties")
        assert (result.ret, result.parseoutcomes()) == (0, {"passed": 1, "stale": 2})
        result.stdout.fnmatch_lines(["2 tests: the system prompt changed*", "*update: pytest*"])
    assert run("--cassette-allow-stale", "--cassette-mode=update").ret == 4
    monkeypatch.setenv("SAY", "Please: ")
    run("--cassette-allow-stale").assert_outcomes(passed=1, failed=2)
    monkeypatch.setenv("CI", "true")
    run("--cassette-allow-stale").stderr.fnmatch_lines(["*refused in CI*"])
    assert files() == before and not server.requests


OWNERS = """
def test_kept(cassette): say("same")
def test_gone(cassette): say("same")
class TestGroup:
    def test_inside(self, cassette): say("same")
"""


@pytest.mark.parametrize(
    "selected", [["-k", "new"], [f"test_agent.py::test_new_{n}" for n in "abc"]]
)
def test_a_file_is_copied_once_and_never_while_its_test_exists(suite, server, selected):
    server.answer = lambda request: f"Sample {len(server.requests)}"
    suite(OWNERS)()
    new = "".join(f'def test_new_{n}(cassette): say("same")\n' for n in "abc")
    run = suite(OWNERS.replace('def test_gone(cassette): say("same")\n', new))
    run(*selected).assert_outcomes(passed=3)
    assert len(server.requests) == 3 + 2
    suite(OWNERS.replace("test_gone", "test_newer") + new)()
    assert len(server.requests) == 3 + 3


def test_tests_that_begin_alike_find_their_own_files_in_a_renamed_module(suite, server):
    source = "".join(f'def test_{n}(cassette): say("hello"), say("{n}")\n' for n in "abc")
    run = suite(source)
    run()
    server.requests.clear()
    suite(
        source.replace("test_a", "test_x").replace("test_c", "test_a").replace("test_b", "test_y")
    )
    shutil.move("test_agent.py", "test_other.py")
    run().assert_outcomes(passed=3)
    run("--cassette-mode=replay").assert_outcomes(passed=3)
    assert [messages_of(request)[-1].text for request in server.requests] == []


def test_a_copy_is_redacted_and_is_known_in_a_fresh_checkout(suite, server):
    server.answer = lambda request: Reply("ann", id=f"chatcmpl-{len(server.requests):020}")
    suite('def test_a(cassette): say("hi")')()
    marked = (
        '@pytest.mark.cassette(redact=lambda t: t.replace("ann", "X"))\ndef test_b(): say("hi")\n'
    )
    run = suite(marked)
    run()
    assert '"ann"' not in Path("cassettes/test_agent/test_b.json").read_text()
    shutil.rmtree(".agentic-test")
    suite(marked + 'def test_c(cassette): say("hi")')().assert_outcomes(passed=2)
    assert len(server.requests) == 2


def test_each_user_of_a_stale_fixture_is_stale(suite, monkeypatch):
    fixture = '@pytest.fixture(scope="module")\ndef greeting(): return ask("hi")\n'
    tests = "".join(f"def test_{n}(greeting, cassette): say('a')\n" for n in "ab")
    run = suite(AGENT + fixture + tests)
    run()
    monkeypatch.setenv("PROMPT", "Be brief.")
    assert run("--cassette-allow-stale").parseoutcomes() == {"stale": 2}
