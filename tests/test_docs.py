"""The code in the README and the docs is run, and their links lead somewhere."""

import re
import tomllib

import pytest
from support.calls import python
from support.command import ROOT, command, copy_shop, write
from support.scripted import support_model

import agentic_test
from agentic_test.settings_schema import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    pages = [page for page in PAGES if page.name != "extending.md"]  # test_plugins.py runs it.
    return [block for page in pages for block in fence.findall(page.read_text("utf-8"))]


@pytest.mark.slow
def test_the_python_records_and_then_replays_without_a_key(server, keys):
    server.answer = support_model
    for number, block in enumerate(blocks("python")):
        write(f"test_{number}.py", block)
    variables = {"PYTHONPATH": str(ROOT / "examples"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for _ in range(2):
        done = python("-m", "pytest", "-p", "agentic_test", **variables)
        assert done.returncode == 0, done.stdout
        server.requests.clear()
        if "CI" not in variables:
            keys()
            variables["CI"] = "true"
    assert " 0 recorded" in done.stdout


def test_the_settings_and_eval_files_are_valid():
    for block in blocks("toml"):
        Settings.model_validate(tomllib.loads(block)["tool"]["agentic-test"])
    copy_shop()
    for number, block in enumerate(blocks("yaml")):
        write(f"docs/{number}.yaml", block)
    write("docs/golden.csv", "input,target,order\nWhere is order 77?,On its way,77")
    assert command("validate", "docs").stdout == "Valid: 3 cases in 3 files.\n"


def test_the_commands_and_their_flags_exist():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    for line in (line.partition(" -- ")[0] for line in lines if line.startswith("agentic-test")):
        words = line.split()
        usage = command(*words[1 : 2 + (words[1] in ("runs", "cassette"))], "--help").stdout
        assert usage and all(word in usage for word in words if word.startswith("--")), line


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows():
    done = python("examples/demo.py", cwd=ROOT)
    assert "Replayed: Order 1042 has shipped" in done.stdout
    assert blocks("text")[0] in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


def test_every_public_name_loads():
    assert all(getattr(agentic_test, name) is not None for name in agentic_test.__all__)
