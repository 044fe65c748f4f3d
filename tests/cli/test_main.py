"""The group that loads each command on demand."""

import importlib
import pkgutil
import subprocess
import sys

import click
import pytest
from support.command import command

from agentic_test.cli import commands, main


def test_every_command_in_the_modules_is_listed_and_loads():
    found = set()
    for module in pkgutil.iter_modules(commands.__path__):
        values = vars(importlib.import_module(f"{commands.__name__}.{module.name}")).values()
        own = {value for value in values if isinstance(value, click.Command)}
        inner = {one for group in own for one in getattr(group, "commands", {}).values()}
        found |= own - inner
    context = click.Context(main)
    assert {main.get_command(context, name) for name in main.list_commands(context)} == found


def test_an_unknown_command_is_a_usage_error():
    done = command("rnu")
    assert done.returncode == 2 and "No such command" in done.stderr


@pytest.mark.parametrize(
    ("flag", "says"), [("--help", "decide the gate"), ("--version", "version")]
)
def test_help_and_version_import_no_command(flag, says):
    code = (
        "import sys; from agentic_test.cli import main\n"
        f"main([{flag!r}], standalone_mode=False)\n"
        "assert not [name for name in sys.modules if 'cli.commands' in name or name == 'pydantic']"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and says in done.stdout, done.stderr
