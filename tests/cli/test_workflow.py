"""The workflow of `init --github` installs and guards the whole project."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from support.command import command, write

from agentic_test.cli.workflow import own_source

SOURCE = "git+https://example.com/a.git@1"
# It stands in for python, pip, uv and poetry, and notes what it is asked to install.
TOOL = f"""#!/bin/bash
case "$*" in
  -I*) exec {sys.executable} -S "$@";;
  "-m venv"*) mkdir -p "$3/bin"; for name in python pip uv poetry; do cp "$0" "$3/bin/$name"; done;;
  *"pip show"*) exit 1;;
  *" -q "*|*ensurepip) ;;
  *) echo "${{0##*/}} $*" >> calls;;
esac
"""
PROJECT = (
    '[project]\ndependencies = ["a>=1"]\noptional-dependencies = {test = ["b"], gpu = ["c"]}\n'
)


def workflow():
    command("init", "--github", "--source", SOURCE)
    return yaml.safe_load(Path(".github/workflows/evals.yml").read_text())


def run_step(step, **variables):
    return subprocess.run(["bash", "-ec", step["run"]], env=os.environ | variables).returncode


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"requirements.txt": "", "requirements/dev.txt": ""},
         "python -m pip install -r requirements.txt -r requirements/dev.txt"),
        ({"setup.py": ""}, "python -m pip install -e ."),
        ({"pyproject.toml": PROJECT}, "python -m pip install a>=1 b"),
        ({"pyproject.toml": PROJECT + "[build-system]\n[dependency-groups]\ndev = []"},
         "python -m pip install --group=dev -e .[test]"),
        ({"pyproject.toml": PROJECT, "uv.lock": ""}, "uv sync --locked --extra=test"),
        ({"pyproject.toml": "[tool.poetry.group.test]", "poetry.lock": ""},
         "poetry install --no-interaction --with=test"),
    ],
)  # fmt: skip
def test_it_installs_each_kind_of_project_with_no_variable(files, expected, tmp_path):
    for name, content in (
        {"pyproject.toml": "[tool.agentic-test]", "bin/python": TOOL} | files
    ).items():
        write(name, content)
    Path("bin/python").chmod(0o755)
    document = workflow()
    (install,) = (step for step in document["jobs"]["gate"]["steps"] if step.get("id") == "install")
    runner = {"RUNNER_TEMP": str(tmp_path / "temp"), "GITHUB_PATH": "path", "SOURCE": ""}
    path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
    assert run_step(install, PATH=path, **runner, **document["env"]) == 0
    calls = [*filter(None, [expected]), f"python -m pip install {SOURCE}"]
    assert Path("calls").read_text().splitlines() == calls


@pytest.mark.slow
@pytest.mark.parametrize(("test", "codes"), [("", [0, 0, 0, 1]), ("1 / 0", [0, 1, 0, 0])])
def test_a_project_without_evals_is_judged_by_its_tests(test, codes):
    write("pyproject.toml", "[tool.agentic-test]")
    write("test_a.py", test and f"def test_a(): {test}")
    steps = [step for step in workflow()["jobs"]["gate"]["steps"] if "run" in step]
    checks = [s for s in steps if "id" not in s and "== 'schedule'" not in s.get("if", "")]
    assert all("!cancelled()" in step["if"] for step in checks[:3])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert [run_step(step, **variables) for step in checks] == codes


def test_if_present_does_not_excuse_what_is_named_or_broken():
    write("pyproject.toml", "[tool.agentic-test]")
    assert command("run", "--if-present", "missing").returncode == 2
    write("cassettes/a.json", "{")
    assert command("cassette", "check", "--if-present").returncode == 1
    write("pyproject.toml", '[tool.agentic-test]\nevals = ["gone"]')
    assert command("run", "--if-present").returncode == 2


def test_no_command_holds_an_expression_and_only_the_comment_job_can_write():
    jobs = workflow()["jobs"]
    assert not any("${{" in step.get("run", "") for job in jobs.values() for step in job["steps"])
    assert [name for name, job in jobs.items() if "permissions" in job] == ["comment"]
    assert "checkout" not in str(jobs["comment"])


def test_the_source_is_where_it_was_installed_from_without_a_token(monkeypatch):
    def source(**record):
        write("site/direct_url.json", json.dumps(record))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at("site"))
        monkeypatch.setattr(metadata, "distributions", lambda name: [1] * (name == "genai-prices"))
        return own_source(Path("project"))

    expected = "agentic-cassette[cost] @ git+https://example.com/a.git@1"
    for url in ("https://me:token@example.com/a.git", "ssh://git@example.com/a.git"):
        assert source(url=url, vcs_info={"commit_id": "1"}) == expected
    assert source(url=Path("project/vendor").resolve().as_uri()) == "./vendor[cost]"
    assert source(url=Path("elsewhere").resolve().as_uri()) is None
    assert "cannot tell where" in command("init", "project", "--github").stdout
    assert command("init", "--github", "--source", "git+https://t@example.com/a").returncode == 2
