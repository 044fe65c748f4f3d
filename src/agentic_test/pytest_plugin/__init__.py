"""The pytest plugin. Until a test uses a cassette, it imports next to nothing.

The modules that it does import define no dataclass: each would add a millisecond to every run.
"""

from contextlib import ExitStack
from pathlib import Path

import pytest

from agentic_test.cassette import modes
from agentic_test.cassette.modes import CassetteMode
from agentic_test.errors import SettingsError
from agentic_test.pytest_plugin.cassettes import Cassettes
from agentic_test.pytest_plugin.summary import Summary
from agentic_test.settings import find_project


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agentic-test").addoption(
        "--cassette-mode",
        choices=[mode.value for mode in CassetteMode],
        help="how cassettes behave; the default is auto, and replay in CI",
    )


_STARTED = pytest.StashKey[bool]()


def _start(config: pytest.Config, flag: str | None) -> None:
    if config.stash.get(_STARTED, False):
        return
    config.stash[_STARTED] = True
    stack = ExitStack()
    config.add_cleanup(stack.close)
    try:
        stack.enter_context(modes.whole_run(flag, find_project()))
    except SettingsError as error:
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
    except SettingsError:  # It is another tool's fixture. Our own settings were read at the start.
        return None
    if project.table.keys().isdisjoint(("agent", "agents")):
        return None
    from agentic_test.pytest_plugin.eval_items import EvalFile, is_eval_file

    if not is_eval_file(project, file_path):
        return None
    return EvalFile.from_parent(parent, path=file_path, project=project)
