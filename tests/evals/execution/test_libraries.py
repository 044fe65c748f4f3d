"""No attempt sees a library that we import on demand half imported."""

import ast
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import ROOT, replace_in, write
from support.loopback import Raw, ask, echo, in_dialect, messages_of

from agentic_test.evals.execution.libraries import ON_DEMAND

pytestmark = pytest.mark.usefixtures("keys")

# Notes each library that our code, or a library that it calls, first imports outside the main
# thread. An import belongs to the agent if its code is nearer to it than ours is.
AUDIT = """
import os, sys, threading

def audit(event, arguments):
    if event != "exec" or threading.current_thread() is threading.main_thread():
        return
    names = [n for n, m in list(sys.modules.items()) if "." not in n
             and getattr(m, "__dict__", {}).get("__file__") == arguments[0].co_filename]
    if not names or names[0] in sys.stdlib_module_names:
        return
    frame = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "bot" or (frame.f_code.co_name == "<module>" and "agentic_test" not in module):
            return
        if module.startswith("agentic_test.") and frame.f_code.co_name != "exec_module":
            print(names[0], file=open("late", "a"))
            return
        frame = frame.f_back

sys.addaudithook(audit)
"""
AGENT = """
import openai
client = openai.OpenAI()
TOOL = {"name": "find", "parameters": {"type": "object", "properties": {"n": {"type": "number"}}}}

def reply(message):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": message}]
    tools = [{"type": "function", "function": TOOL}]
    said = client.chat.completions.create(model="gpt-5", messages=messages, tools=tools)
    return '{"found": 1}' if said.choices[0].message.tool_calls else "No."
"""
CHECKS = {
    "plain": {"contains": "found", "max_cost": 1},
    "judge": {"judge": ["It is polite."]},
    "embedder": {"similar": {"reference": "found"}},
    "schemas": {"valid_tool_arguments": True},
    "trajectory": {
        "trajectory": {"calls": [{"name": "find", "args": {"n": 1.01}}], "tolerance": 0.1}
    },
}


def answer(request):
    if request.parts.path.endswith("/embeddings"):
        items = [{"index": n, "embedding": [1, 2]} for n in range(2)]
        return Raw(json.dumps({"data": items}).encode())
    if "You grade" in messages_of(request)[0].text:
        return "{passed: true, reason: 'It needs a repair.'}"
    packed = gzip.compress(in_dialect(request, ask("find", n=1)).body)
    return Raw(packed, headers={"content-encoding": "gzip"})


def project(expect, agent=AUDIT + AGENT):
    settings = 'agent = "bot:reply"\njudge = "openai:m"\nembedder = "openai:e"'
    write("pyproject.toml", f"[tool.agentic-test]\n{settings}\n")
    write("bot.py", agent)
    tests = [{"name": f"c{n}", "message": str(n), "expect": expect} for n in range(3)]
    write("evals/a.json", {"tests": tests})


def run(*flags):
    """The outcomes of a run in a new process, and the libraries that it imported late."""
    write("late", "")
    command = [sys.executable, "-B", "-m", "agentic_test", "run", "--concurrency=3", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert done.stdout, done.stderr
    attempts = [one for case in json.loads(done.stdout)["cases"] for one in case["attempts"]]
    return {one["outcome"] for one in attempts}, set(Path("late").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHECKS)
def test_no_library_is_first_imported_in_an_attempts_thread(kind, server):
    server.answer = answer
    project(CHECKS[kind])
    assert run() == ({"passed"}, set())
    assert run("--mode=replay") == ({"passed"}, set())


@pytest.mark.slow
def test_only_a_stale_replay_imports_late_and_only_to_explain_the_miss(server):
    server.answer = answer
    project(CHECKS["plain"])
    assert run("--mode=live") == ({"passed"}, set())
    assert run("--mode=record") == ({"passed"}, set())
    replace_in("bot.py", "Be brief.", "Be kind.")
    assert run() == ({"stale"}, {"deepdiff", "jsonpath_rfc9535"})
    assert run("--mode=update") == ({"passed"}, set())


@pytest.mark.slow
def test_an_agent_that_looks_into_sys_modules_waits_for_a_late_import(server):
    """The last case reads the library while the others' misses are importing it."""
    server.answer = echo
    agent = """
import sys, threading, time, openai
client, importing, PROMPT = openai.OpenAI(), threading.Event(), "old"

def slow_disk(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith("diff.py"):
        importing.set()
        time.sleep(0.5)

sys.addaudithook(slow_disk)

def reply(message):
    if message != "2":
        client.responses.create(model="m", input=PROMPT)
    elif PROMPT == "new":
        assert importing.wait(10) and sys.modules["deepdiff"].DeepDiff
    return "found"
"""
    project({"contains": "found"}, agent)
    assert run()[0] == {"passed"}
    replace_in("bot.py", 'Event(), "old"', 'Event(), "new"')
    assert run()[0] == {"stale", "passed"}


@pytest.mark.slow
def test_a_plain_replay_imports_nothing_for_recording_judging_or_explaining(server):
    server.answer = answer
    noting = (
        "import atexit, sys\natexit.register(lambda: print(*sys.modules, file=open('all', 'w')))"
    )
    project({"contains": "found"}, noting + AGENT)
    assert run()[0] == run()[0] == {"passed"}
    assert not {"deepdiff", "json_repair", "jsonschema"} & set(Path("all").read_text().split())


def test_every_library_that_a_check_or_a_judge_imports_on_demand_is_guarded():
    files = (ROOT / "src" / "agentic_test" / "evals").rglob("*.py")
    trees = [ast.parse(file.read_text("utf-8")) for file in files]
    functions = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)]
    names = set()
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    # jsonschema imports referencing, and the progress bar starts before any attempt.
    known = ON_DEMAND | {"agentic_test", "referencing", "rich"}
    assert {name.partition(".")[0] for name in names} <= known
