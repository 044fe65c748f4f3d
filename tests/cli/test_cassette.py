import gzip
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import vcr
from support.calls import CHAT, body, post, python, say
from support.clients import run
from support.command import ROOT, command, echo_project, replace_in, short, write
from support.environment import DUMMY_KEYS
from support.loopback import Raw, ask, echo, in_dialect
from support.peers import VCRPY_RECORDS

import agentic_test.vcr
from agentic_test import use_cassette
from agentic_test.dialects.conversation import Reply, Usage


def pytest_run(*flags, **variables):
    return python(
        "-m",
        "pytest",
        "-p",
        "agentic_test",
        *flags,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        **variables,
    )


THREE_STEPS = """
import json, os, httpx, pytest
client = httpx.Client()

@pytest.mark.cassette
@pytest.mark.parametrize("order", range(int(os.getenv("TESTS", 2))))
def test_order(order):
    messages = [{"role": "user", "content": f"Order {order}"}]
    for tool, result in (("find", {}), ("get_order", {"total": os.getenv("TOTAL")}), ("", {})):
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        client.post(url, json={"model": "m", "messages": messages}).raise_for_status()
        call = {"id": tool, "function": {"name": tool, "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": tool, "content": json.dumps(result)})
"""


@pytest.mark.slow
def test_fifty_misses_are_one_cause_and_update_makes_fifty_calls(server, monkeypatch):
    write("test_orders.py", THREE_STEPS)
    monkeypatch.setenv("TESTS", "50")
    assert "150 recorded" in pytest_run(TOTAL="5").stdout
    output = pytest_run("-p", "xdist", "-n", "2", "--tb=short", TOTAL="6").stdout
    cause, _, edit, update, after = output.partition("by cause")[2].splitlines()[1:6]
    assert "[-5-]{+6+}" in edit
    assert cause == "50 tests: the result of `get_order` changed at $.total"
    assert after.startswith("cassettes:")
    assert "step 3: the result of `get_order` changed at $.total" in output
    done = pytest_run(*shlex.split(update)[2:], TOTAL="6")
    assert "100 replayed, 50 recorded, 1,500 tokens not spent, 750 spent" in done.stdout
    assert (done.returncode, len(server.requests)) == (0, 200)


def record(server, name, order, answer, id="call_1"):
    answers = [ask("get_order", id, order=order), Reply(answer, usage=Usage(10, len(answer)))]
    server.answer = lambda _: answers.pop(0)
    with use_cassette(name, mode="record"):
        asked = post(server, body("Where?")).json()["choices"][0]["message"]
        say(server, "Where?", asked, {"role": "tool", "tool_call_id": id, "content": "shipped"})


def test_show_reads_as_a_conversation(server):
    record(server, "a.json", "77", "Sent.\x1b[2J")
    assert command("cassette", "show", "a.json").stdout.splitlines() == [
        *("chat/completions m", "  user: Where?", '  call: get_order({"order": "77"})'),
        *("  tokens: 10 in, 5 out", "", "chat/completions m", '  result of get_order: "shipped"'),
        *("  assistant: Sent.\\x1b[2J", "  tokens: 10 in, 9 out", ""),
        "2 steps, 1 tool call, 34 tokens",
    ]


def git(*arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    return subprocess.run(
        ["git", *identity, *arguments], check=True, capture_output=True, text=True
    )


def test_diff_shows_behaviour_and_no_noise(server):
    record(server, "a.json", "77", "Sent.")
    record(server, "b.json", "77", "Sent.", id="call_other")
    assert "No change in behaviour." in command("cassette", "diff", "a.json", "b.json").stdout
    git("init"), git("add", "."), git("commit", "-m", "a")
    record(server, "a.json", "78", "```")
    Path("b.json").rename("c.json")
    output = command("cassette", "diff", "--git", "HEAD", "--markdown").stdout
    assert '- get_order({"order": "77"})\n+ get_order({"order": "78"})' in output
    assert "- Sent.\n+ ```\n  tokens:" in output
    assert "b.json (deleted)" in output and "c.json (new)" in output
    assert command("cassette", "diff", "--git=--output=x").returncode == 2
    write(".gitattributes", "*.json diff=cassette")
    textconv = f"diff.cassette.textconv={shlex.quote(sys.executable)} -m agentic_test cassette show"
    assert "-  assistant: Sent." in git("-c", textconv, "diff", "a.json").stdout


def test_check_finds_damage_incomplete_files_and_credentials(server):
    assert (
        command(
            "cassette", "check", ROOT / "cassettes", ROOT / "examples/shop/cassettes"
        ).returncode
        == 0
    )
    key = "sk-proj-" + "a1" * 20
    server.answer = lambda _: f"It is {key}"
    for name, stream in (("plain", False), ("streamed", True)):
        with use_cassette(f"cassettes/{name}.json"):
            post(server, body("a", stream=stream))
        older = Path(f"cassettes/{name}.json")
        older.write_text(older.read_text().replace("[REDACTED]", key))
    with pytest.raises(KeyError), use_cassette("cassettes/short.json"):
        server.answer = echo
        say(server, "a")
        raise KeyError
    write("cassettes/damaged.json", "{")
    done = command("cassette", "check")
    assert (done.returncode, key in done.stdout) == (1, False)
    causes = [
        "truncated",
        "looks like an API key",
        "incomplete",
        "looks like an API key",
        "4 problems",
    ]
    assert list(map(str.__contains__, done.stdout.splitlines(), causes)) == [True] * 5


@pytest.mark.slow
def test_prune_deletes_only_with_yes_after_a_whole_passing_run(server):
    echo_project([short("kept"), short("dropped")])
    command("run")
    write("evals/a.json", {"tests": [short("kept")]})
    write("test_orders.py", THREE_STEPS)
    write("test_other.py", "import os\ndef test_other(): assert not os.getenv('FAIL')")
    write("cassettes/notes.json", "{}")
    pytest_run(TESTS="3")
    everything = set(Path("cassettes").rglob("*.json"))
    for flags, variables in [(["-k", "1"], {}), (["test_orders.py"], {}), ([], {"FAIL": "1"})]:
        pytest_run(*flags, **variables)
        assert command("cassette", "prune", "--yes").returncode == 1
    pytest_run("-p", "xdist", "-n", "2")
    assert command("cassette", "prune").stdout.count("unowned") == 2
    assert set(Path("cassettes").rglob("*.json")) == everything
    command("cassette", "prune", "--yes")
    gone = everything - set(Path("cassettes").rglob("*.json"))
    assert sorted(f"{path.parent.name}/{path.name[:12]}" for path in gone) == [
        "dropped/take-1.json",
        "test_orders/test_order-2",
    ]
    replace_in("test_other.py", "FAIL", "OTHER")
    assert "has changed since" in command("cassette", "prune").stderr


@VCRPY_RECORDS
def test_import_converts_gzip_and_streams_without_secrets(server, keys):
    def answer(request):
        raw = in_dialect(request, echo(request))
        whole = isinstance(raw.body, bytes)
        return Raw(gzip.compress(raw.body), headers={"content-encoding": "gzip"}) if whole else raw

    server.answer = answer
    with vcr.use_cassette("old/a.yaml"):
        answers = [run("openai_chat", "a", False), run("anthropic_messages", "b", True)]
    before = Path("old/a.yaml").read_bytes()
    assert "2 model calls" in command("cassette", "import", "old").stdout
    assert "skipped" in command("cassette", "import", "old").stdout
    assert Path("old/a.yaml").read_bytes() == before
    assert not any(
        text in Path("old/a.json").read_text()
        for text in (DUMMY_KEYS["OPENAI_API_KEY"], "stainless")
    )
    with use_cassette("old/a.json", mode="replay"):
        assert [run("openai_chat", "a", False), run("anthropic_messages", "b", True)] == answers


@VCRPY_RECORDS
def test_vcrpy_gets_our_matcher_and_its_explanation(server):
    recorder = agentic_test.vcr.register(vcr.VCR())

    def call(sent):
        with recorder.use_cassette("a.yaml"):
            return requests.post(server.url + CHAT, data=json.dumps(sent)).json()

    assert call(body("a", temperature=1)) == call({"temperature": 1.0, **body("a")})
    with pytest.raises(
        vcr.errors.CannotOverwriteExistingCassetteException, match=r"\$\.messages\[0\]\.content"
    ):
        call(body("b", temperature=1))
