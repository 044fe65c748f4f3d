"""Editing a prompt and renaming a case, through the command."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from support.calls import PRELUDE, warm_python
from support.command import command, echo_project, replace_in, report, short, write

AGENT = (
    PRELUDE
    + """
def reply(message):
    tool = {"name": os.getenv("TOOL", "look"), "description": os.getenv("ABOUT", "Looks.")}
    sent = {
        "model": os.getenv("MODEL", "m"),
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "system", "content": os.getenv("PROMPT", "Help.")},
            {"role": "user", "content": message},
        ],
    }
    answer = httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=sent).json()
    return os.getenv("REPLY") or answer["choices"][0]["message"]["content"]
"""
)


def takes():
    return {path: path.read_bytes() for path in Path("cassettes").rglob("take-*.json")}


@pytest.fixture
def recorded(server):
    server.answer = lambda request: f"yes {os.urandom(4).hex()}"
    echo_project([short(f"case {n}", repeats=2) for n in range(4)], AGENT)
    report("run")
    server.requests.clear()


def test_one_edit_is_shown_once(recorded):
    text = command("run", "--format", "text", PROMPT="Help at once.").stdout
    assert text.count("First difference") == 1
    assert text.count("stale take: the system prompt changed") == 3


@pytest.mark.parametrize("change", [{"PROMPT": "Go."}, {"ABOUT": "Sees."}, {"MODEL": "new"}])
def test_stale_takes_may_answer_outside_ci(recorded, server, change):
    before = takes()
    done = command("run", "--allow-stale", **change)
    assert done.returncode == 0
    assert "0 passed, 0 failed, 4 stale" in done.stderr and "--mode update" in done.stderr
    assert '"outcome": "stale"' in json.dumps(json.loads(done.stdout))
    assert command("run", "--allow-stale", **change, REPLY="no").returncode == 1
    assert command("run", "--allow-stale", **change, TOOL="other").returncode == 1
    assert "refused in CI" in command("run", "--allow-stale", **change, CI="true").stderr
    assert takes() == before and not server.requests


def test_renamed_cases_and_files_keep_each_attempts_own_take(recorded, server):
    before = takes()
    replace_in("evals/a.json", "case 1", "renamed")
    assert "Was it renamed?" in command("run", "--mode", "replay").stderr
    assert "2 recordings copied" in command("run", "--filter", "renamed").stderr
    copies = sorted(takes().keys() - before.keys())
    assert [takes()[path] for path in copies] == [
        before[p] for p in sorted(before) if "case-1" in str(p)
    ]
    Path("evals/a.json").rename("evals/b.json")
    report("run")
    report("run", CI="true")
    assert not server.requests
    assert len({data for path, data in takes().items() if "b-json" in str(path)}) == 8


def test_a_new_case_does_not_copy_from_one_that_is_filtered_out_or_disabled(recorded, server):
    tests = [short(f"case {n}", enabled=n > 1) for n in range(4)]
    write("evals/a.json", {"tests": [*tests, short("added")]})
    report("run", "--filter", "added")
    assert len(server.requests) == 1


def test_the_take_of_a_suites_case_is_copied_only_when_its_case_is_gone(server):
    def run(*names):
        cases = f"[EvalCase(name, ['a', EvalCheck.succeeded()]) for name in {names}]"
        write("suite.py", f"{AGENT}\nEvalSuite('s', {cases}).run(reply, cassettes='t')")
        assert warm_python("suite.py").returncode == 0
        return len(server.requests)

    assert [run("first"), run("second", "first"), run("third", "first")] == [1, 2, 2]


def test_the_workflow_posts_one_comment_and_then_updates_it(tmp_path):
    command("init", "--github")
    (workflow,) = Path(".github/workflows").iterdir()
    script = yaml.safe_load(workflow.read_text())["jobs"]["comment"]["steps"][-1]["run"]
    write("gh", '#!/bin/sh\ncase "$*" in *--paginate*) printf "$FOUND";; *) echo "$*";; esac')
    Path("gh").chmod(0o755)

    def calls(found, diff):
        write("diff.md", diff)
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RUNNER_TEMP": ".", "FOUND": found}
        variables |= {"GITHUB_REPOSITORY": "a/b", "NUMBER": "5"}
        return subprocess.check_output(["bash", "-ec", script], env=variables, text=True)

    assert "POST repos/a/b/issues/5/comments" in calls("", "2 cassettes changed.")
    assert "PATCH repos/a/b/issues/comments/77" in calls("77", "No cassette changed.")
    assert calls("", "No cassette changed.") == ""
