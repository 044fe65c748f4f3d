"""The command, run as users run it, in a copy of the shop example."""

import json
import shutil
from pathlib import Path

from support.calls import python

ROOT = Path(__file__).parents[2]


def command(*arguments, **variables):
    return python("-m", "agentic_test", *arguments, **variables)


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
