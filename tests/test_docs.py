"""The examples in the README and the docs are run, and the reference is up to date."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import warm
from support.calls import python
from support.command import ROOT, command, copy_shop, replace_in, report, write
from support.loopback import messages_of
from support.scripted import shop_model, support_model

import agentic_test
from agentic_test.project.schema import Settings

DOCS = ROOT / "docs"
SCRIPTS, PROGRAMS = Path(sys.executable).parent, ("pytest", "agentic-test")
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# test_plugins.py runs the first, and the second has a test of its own here.
GUIDES = [page for page in PAGES if page.name not in ("extending.md", "tutorial.md")]
# test_install.py installs the package and runs the demo, and tests/reports starts the server.
TESTED_ELSEWHERE = ("pip install", "scripts/", "agentic-test serve")
# These are no eval files for the shop, and have tests of their own.
OTHER_YAML = ("# checks.yaml", "# examples/")
NEEDS_SHELL = pytest.mark.skipif(sys.platform == "win32", reason="the examples are for bash")


def fenced(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def blocks(language, pages=GUIDES):
    return [text for page in pages for kind, text in fenced(page) if kind == language]


def commands_in(page):
    lines = [line for block in blocks("sh", [page]) for line in block.splitlines()]
    return [line for line in lines if not line.startswith(TESTED_ELSEWHERE)]


def with_a_judge_of_claims(model):
    def answer(request):
        if messages_of(request)[0].text.startswith("You check"):
            return json.dumps({"sentences": [{"number": 1, "verdict": "supported"}]})
        return model(request)

    return answer


def warm_function(name):
    """A function of the shell that runs the installed script of this name in a warm process."""
    return f'{name}() {{ {shlex.join(warm.command(SCRIPTS / name))} "$@"; }}\n'


def shell(line):
    """Run a line as a user would, and return what it prints."""
    if line.startswith("agentic-test") and not re.search("[>|]| exec ", line):
        done = command(*shlex.split(line, comments=True)[1:])  # This is much quicker.
    else:
        variables = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
        script = "".join(warm_function(name) for name in PROGRAMS if name in line) + line
        done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == line.endswith("# This fails."), (line, done.stdout, done.stderr)
    return done.stdout + done.stderr


@pytest.fixture
def terminal(monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p agentic_test -p xdist")


@pytest.mark.slow
@NEEDS_SHELL
def test_the_tutorial_goes_from_an_agent_to_a_gate(server, keys, terminal):
    server.answer, printed = support_model, ""
    for language, text in fenced(DOCS / "tutorial.md"):
        if language == "sh":
            printed = ""
            for line in text.splitlines():
                calls = len(server.requests)
                printed += "" if line.startswith(TESTED_ELSEWHERE) else shell(line)
                assert not line.startswith("CI=") or len(server.requests) == calls
        elif language == "text":
            assert all(line in printed for line in text.splitlines()), (text, printed)
        elif language == "diff":
            replace_in("agent.py", *(line[1:] for line in text.splitlines()))
        else:
            write(text.splitlines()[0].removeprefix("# "), text)
    assert len(server.requests) == 16
    assert Path(".github/workflows/evals.yml").exists()
    assert [case["name"] for case in report("run", CI="true")["cases"]] == ["Looks the order up"]


@pytest.mark.slow
def test_the_python_records_and_then_replays_without_a_key(server, keys):
    server.answer = with_a_judge_of_claims(support_model)
    write("golden.csv", blocks("csv")[0])
    for number, block in enumerate(blocks("python")):
        write(f"test_{number}.py", block)
    variables = {"PYTHONPATH": str(ROOT / "examples"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", "-p", "agentic_test", **variables)
    assert done.returncode == 0, done.stdout
    server.requests.clear()
    keys()
    done = python("-m", "pytest", "-p", "agentic_test", CI="true", **variables)
    assert (done.returncode, server.requests) == (0, []), done.stdout


def test_an_excerpt_is_in_its_example():
    excerpts = [block for block in blocks("yaml") if block.startswith("# examples/")]
    assert excerpts
    for name, text in (block.removeprefix("# ").split("\n", 1) for block in excerpts):
        assert text in (ROOT / name).read_text("utf-8")


def test_the_settings_are_valid():
    for block in blocks("toml"):
        Settings.model_validate(tomllib.loads(block)["tool"]["agentic-test"])


@pytest.mark.slow
def test_every_check_in_the_eval_files_reaches_a_verdict(server, keys):
    server.answer = with_a_judge_of_claims(shop_model)
    copy_shop()
    files = [block for block in blocks("yaml") if not block.startswith(OTHER_YAML)]
    for number, block in enumerate(files):
        write(f"docs/{number}.yaml", block)
    write("docs/golden.csv", blocks("csv")[0])
    cases = json.loads(command("run", "docs").stdout)["cases"]
    assert len(cases) == len(files) > 5
    for attempt in (attempt for case in cases for attempt in case["attempts"]):
        assert attempt["checks"] and not attempt["error"], attempt
        assert not any(check["undecided"] for check in attempt["checks"]), attempt


@pytest.mark.slow
@NEEDS_SHELL
@pytest.mark.parametrize("page", list(filter(commands_in, GUIDES)), ids=lambda page: page.name)
def test_the_commands_succeed_in_a_project(page, server, keys, terminal):
    if " node " in "".join(commands_in(page)):
        if not (ROOT / "tests/node/node_modules").exists():
            pytest.skip("Node.js is not installed")
        shutil.copy(ROOT / "tests/node/package.json", ".")
        shutil.copy(ROOT / "tests/node/agent.js", ".")
        Path("node_modules").symlink_to(ROOT / "tests/node/node_modules")
    server.answer = shop_model
    copy_shop()
    write("checks.yaml", next(b for b in blocks("yaml") if b.startswith("# checks.yaml")))
    write("labels.csv", blocks("csv")[1])
    shutil.copy(ROOT / "tests/trace/exports/openai-otel.json", "traces.json")
    row = {"text": "It is with DHL.", "label": "pass", "rubric": "Does it name the carrier?"}
    write("labels.jsonl", json.dumps(row))
    shell("agentic-test run --json main.json")
    shell("git init -q; git add cassettes; git commit -qm a; git branch origin/main")
    for line in commands_in(page):
        shell(line)


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows():
    done = python("examples/demo.py", cwd=ROOT)
    assert "Replayed: Order 1042 has shipped" in done.stdout
    assert blocks("text")[0] in done.stdout


def test_the_reference_is_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]().items():
        assert (DOCS / "reference" / name).read_text("utf-8") == text, "Run scripts/reference.py"


@pytest.mark.slow
def test_each_heading_in_troubleshooting_is_a_real_message():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "src").rglob("*.py"))
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    source = "\n".join(str(node.value) for node in constants)
    headings = re.findall(r"^### `(.*)`", (DOCS / "troubleshooting.md").read_text("utf-8"), re.M)
    parts = [part for heading in headings for part in heading.split("…")]
    assert len(headings) > 30 and [part for part in parts if part not in source] == []


def test_the_readmes_links_lead_to_files():  # mkdocs checks those of the other pages.
    for target in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text("utf-8")):
        assert (ROOT / target).exists()


def test_every_public_name_loads():
    assert all(getattr(agentic_test, name) is not None for name in agentic_test.__all__)
