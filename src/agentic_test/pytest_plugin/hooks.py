"""The hooks that every run has: the flag, the marker, and finding eval files."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import agentic_test
from agentic_test.pytest_plugin.cassettes import Cassettes
from agentic_test.pytest_plugin.summary import Summary
from agentic_test.settings import find_project


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agentic-test").addoption(
        "--cassette-mode",
        choices=["auto", "replay", "record", "update", "live"],
        help="how cassettes behave; the default is auto, and replay in CI",
    )


_MODE_VARIABLES = ("CI", "AGENTIC_MODE", "AGENTIC_RECORD")
_STARTED = pytest.StashKey[bool]()


def _start(config: pytest.Config, flag: str | None) -> None:
    if config.stash.get(_STARTED, False):
        return
    config.stash[_STARTED] = True
    try:
        project = find_project()
        # With no mode from anywhere there is nothing to set, unless this run is inside another.
        nested = "agentic_test.cassette.modes" in sys.modules
        if flag or project.table or nested or any(map(os.environ.get, _MODE_VARIABLES)):
            from agentic_test.cassette.modes import whole_run

            stack = ExitStack()
            config.add_cleanup(stack.close)
            stack.enter_context(whole_run(flag, project))
    except agentic_test.SettingsError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest may import the application, which may make its client at import.
    _start(early_config, early_config.known_args_namespace.cassette_mode)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.getoption("cassette_mode"))
    config.addinivalue_line(
        "markers",
        "cassette(path=None, *, allow_unused=False, mode=, redact=, mask=, ignore=, include=): "
        "record this test's model calls once and replay them from then on",
    )
    # Registered this late, our `cassette` fixture is in front of cassetter's.
    config.pluginmanager.register(Cassettes(), "agentic_test_cassettes")
    config.pluginmanager.register(Summary(config), "agentic_test_summary")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return None
    try:
        project = find_project(file_path.parent)
    except agentic_test.SettingsError:
        return None  # It is another tool's fixture. Our own settings were read at the start.
    if project.table.keys().isdisjoint(("agent", "agents")):
        return None
    from agentic_test.pytest_plugin.eval_items import EvalFile, is_eval_file

    if not is_eval_file(project, file_path):
        return None
    return EvalFile.from_parent(parent, path=file_path, project=project)
