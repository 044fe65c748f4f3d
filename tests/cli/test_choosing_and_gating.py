"""Which cases a run takes, and which failures its gate may excuse."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support.command import command, echo_project, replace_in, report, short, write

AGAINST_PREVIOUS = "--baseline", "previous", "--fail-on-regression"
AGENT = """\
from openai import OpenAI

def reply(text):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": text}]
    return OpenAI().chat.completions.create(model="m", messages=messages).choices[0].message.content
"""


def expecting(**texts):
    return [{"name": n, "message": n, "expect": {"contains": text}} for n, text in texts.items()]


def names(run):
    return [case["name"] for case in run["cases"]]


def test_a_failure_on_a_stale_answer_fails_the_gate_and_excuses_nothing_later(server, keys):
    echo_project(expecting(a="said", b="said"), AGENT)
    report("run")
    replace_in("bot.py", "Help.", "Say bonjour.")
    write("evals/a.json", {"tests": expecting(a="hola", b="bonjour")})
    done = command("run", "--allow-stale", "--max-failures=2")
    assert done.returncode == 1 and "2 cases: the system prompt changed" in done.stderr
    assert done.stderr.count("it failed: ") == done.stderr.count("FAIL  ") == 2
    for case in json.loads(done.stdout)["cases"]:
        (attempt,) = case["attempts"]
        assert (attempt["outcome"], attempt["checks"]) == ("stale", []) and attempt["differences"]
        assert attempt["staleFailed"] and not attempt["staleAllowed"]
    assert report("run", "--mode=update", *AGAINST_PREVIOUS, code=1)["knownFailures"] == 0


def test_previous_does_not_excuse_a_case_that_has_passed_since():
    broken = [short("a"), short("b", passes=False)]
    echo_project(broken)
    report("run", code=1)
    report("run", "--filter=b", code=1)
    known = report("run", *AGAINST_PREVIOUS)
    echo_project([short("a"), short("b")])
    report("run", "--only-failed")
    echo_project(broken)
    done = command("run", *AGAINST_PREVIOUS)
    assert done.returncode == 1 and "has passed since" in done.stderr
    report("run", "--baseline", known["id"], "--fail-on-regression")


@pytest.mark.parametrize("given", [[], ["a.json", "--filter=a"], ["a*.json", "--filter=a"]])
def test_the_offered_command_works_in_a_subfolder(server, keys, monkeypatch, given):
    echo_project(expecting(a="said"), AGENT.replace('"Help."', 'os.getenv("P", "")') + "import os")
    write("evals/b.json", {"tests": expecting(b="said")})
    report("run")
    monkeypatch.chdir("evals")
    done = command("run", "--mode=replay", *given, P="Assist.")
    assert json.loads(done.stdout)["selection"][:1] == [f"evals/{path}" for path in given[:1]]
    (line,) = re.findall(r"  update: agentic-test (.*)", done.stderr)
    assert names(report(*shlex.split(line), P="Assist.")) == (["a"] if given else ["a", "b"])
    assert command("run", "evals/none.json").returncode == 2


@pytest.mark.parametrize("mode", ["auto", "replay"])
def test_a_secret_in_a_branch_name_is_not_saved(mode):
    secret = "q7Zp2LmX9vRt4KwB8nYc"
    echo_project([short("a")])
    subprocess.run(["git", "init", "-q", "-b", f"fix/{secret}"], check=True)
    report("run", OPENAI_API_KEY=secret)
    run = report("run", "--mode", mode, OPENAI_API_KEY=secret)
    assert run["branch"].startswith("fix/") and secret not in run["branch"]
    assert not any(secret in file.read_text() for file in Path(".agentic-test/runs").glob("*/*"))


def test_named_cases_are_shared_out_among_the_shards():
    echo_project([short(name) for name in "abc"])
    named = "--case=evals/a.json › a", "--case=evals/a.json › c"
    shards = [names(report("run", *named, f"--shard={n}/3")) for n in (1, 2, 3)]
    assert shards == [["a"], ["c"], []]


def test_naming_only_a_disabled_case_is_refused():
    echo_project([short("a"), short("b", enabled=False)])
    done = command("run", "--case=evals/a.json › b")
    assert done.returncode == 2 and "No enabled case" in done.stderr
