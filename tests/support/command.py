"""Run the command, and make small projects for it."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from agentic_test.cli import main

ROOT = Path(__file__).parents[2]


@contextmanager
def _captured(name, descriptor):
    """Send a standard stream to a file, for this process and its children. Yields the file."""
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace") as file:
        os.dup2(file.fileno(), descriptor)
        try:
            with mock.patch.object(sys, name, file):
                yield file
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)


@contextmanager
def _fresh_project_imports():
    """Import the modules in the working directory anew, as a new process would."""
    own = {path.stem for path in Path().iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}

    def forget():
        names = [name for name in sys.modules.copy() if name.partition(".")[0] in own]
        return {name: sys.modules.pop(name) for name in names}

    earlier = forget()
    importlib.invalidate_caches()
    try:
        with mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True):
            yield
    finally:
        forget()
        sys.modules.update(earlier)


def command(*arguments, **variables):
    """Run the command in this process. Use `calls.python` to test what needs a new one."""
    with (
        mock.patch.dict(os.environ, variables),
        _fresh_project_imports(),
        _captured("stdout", 1) as stdout,
        _captured("stderr", 2) as stderr,
    ):
        try:
            main(list(map(str, arguments)), prog_name="agentic-test")
        except SystemExit as exit:
            code = exit.code
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())


def report(*arguments, code=0, **variables):
    done = command(*arguments, **variables)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def copy_shop():
    shutil.copytree(
        ROOT / "examples" / "shop", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
    )


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


def replace_in(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def echo_project(tests, agent="def reply(message): return message", settings=""):
    """An agent with no model, which marks that it was imported."""
    write("pyproject.toml", f'[tool.agentic-test]\nagent = "bot:reply"\n{settings}')
    write("bot.py", f'open("imported", "w").close()\n{agent}')
    write("evals/a.json", {"tests": tests})


def short(name, passes=True, **more):
    return {
        "name": name,
        "message": "yes",
        "expect": {"contains": "yes" if passes else "no"},
    } | more
