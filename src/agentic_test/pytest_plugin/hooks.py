"""The hooks that every pytest run has: the flag, the marker and collecting eval files."""

import time
from argparse import Namespace
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.api.whole_run import whole_run
from agentic_test.errors import SettingsError
from agentic_test.files import STATE_FOLDER
from agentic_test.project.mode_names import MODE_NAMES
from agentic_test.project.run import current_run
from agentic_test.project.settings import Project, find_project
from agentic_test.pytest_plugin.mentions import ANY_USE, tests_mention
from agentic_test.pytest_plugin.standby import Fixtures, Standby, is_marked
from agentic_test.pytest_plugin.watching import is_recorder_imported

if TYPE_CHECKING:
    from agentic_test.pytest_plugin.outside_calls import OutsideCalls

_ALLOW_STALE = "--cassette-allow-stale"
_SWEEP = "--cassette-faults"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the flags."""
    parser.getgroup("agentic-test").addoption(
        "--cassette-mode",
        choices=MODE_NAMES,
        help="how cassettes behave; the default is auto, and replay in CI",
    )
    parser.getgroup("agentic-test").addoption(
        _ALLOW_STALE,
        action="store_true",
        help="replay despite another system prompt, tool description or model; not in CI",
    )
    parser.getgroup("agentic-test").addoption(
        "--rerun-tools",
        action="store_true",
        help="run all recorded tools for real, and replay the model calls while they match",
    )
    add = parser.getgroup("agentic-test").addoption
    add(_SWEEP, action="store_true", help="run each marked test with each fault at each step")
    for name, value, purpose in (
        ("safe-to-repeat", "GLOB", "a tool or URL that may be called twice"),
        ("accept", "FINDING", "a known finding, which does not fail"),
        ("fail-on", "OUTCOME", "an outcome that fails; the default is the unsafe ones"),
    ):
        add(f"--cassette-{name}", action="append", metavar=value, help=f"in a sweep: {purpose}")
    add(f"{_SWEEP}-html", metavar="FILE", help="write the sweep's page")


_PROJECT = pytest.StashKey[Project]()
_OUTSIDE_CALLS: "pytest.StashKey[OutsideCalls]" = pytest.StashKey()
_STANDBY = pytest.StashKey[Standby]()


def _mode(flags: Namespace) -> str | None:
    """The mode that the flags ask for."""
    mode: str | None = flags.cassette_mode
    if not flags.cassette_faults:
        if flags.cassette_faults_html:
            raise pytest.UsageError(f"{_SWEEP}-html needs {_SWEEP}.")
        return mode
    if mode not in (None, "auto", "replay") or flags.rerun_tools or flags.cassette_allow_stale:
        raise pytest.UsageError(
            f"{_SWEEP} only replays. Record in a run of its own, and then sweep."
        )
    return "replay"


def _watch_outside_calls(config: pytest.Config, *, is_replay: bool) -> None:
    from agentic_test.pytest_plugin.outside_calls import OutsideCalls

    outside = OutsideCalls(config.stash[_PROJECT], config.rootpath, is_replay=is_replay)
    config.stash[_OUTSIDE_CALLS] = outside
    config.add_cleanup(outside.close)
    if not config.pluginmanager.is_blocked("agentic_test_outside_calls"):
        outside.watch_if_needed()


def _start(config: pytest.Config, flags: Namespace) -> None:
    if _PROJECT in config.stash:
        return
    stack = ExitStack()
    config.add_cleanup(stack.close)
    try:
        stale_flag = _ALLOW_STALE if flags.cassette_allow_stale else ""
        project = config.stash[_PROJECT] = find_project()
        run = whole_run(
            _mode(flags),
            project,
            stale_flag,
            rerun_tools=flags.rerun_tools,
            is_ours=lambda: project.has_table or tests_mention(ANY_USE, config.rootpath),
        )
        if has_placeholders := stack.enter_context(run):
            # Not at the top: only a replay needs it.
            from agentic_test.pytest_plugin.key_skips import KeySkips

            skips = stack.enter_context(closing(KeySkips()))
            config.pluginmanager.register(skips, "agentic_test_key_skips")
        if has_placeholders or project.has_table:
            _watch_outside_calls(config, is_replay=has_placeholders)
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Set up the run before a conftest imports the application, which may make a client."""
    _start(early_config, early_config.known_args_namespace)


def _takes_vcr_marker(config: pytest.Config) -> bool:
    try:
        return find_project().flag("vcr_marker") or find_project(config.rootpath).flag("vcr_marker")
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_load_initial_conftests")
def pytest_stand_in_for_vcr(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None, Any, Any]:
    """Under the setting `vcr_marker`, add the fixtures and flags that vcrpy's plugins have."""
    if not _takes_vcr_marker(early_config):
        return (yield)
    from agentic_test.pytest_plugin import vcr_marker

    vcr_marker.add_fixtures(early_config)
    result = yield
    vcr_marker.add_flags(parser)
    return result


def _is_needed_at_once(config: pytest.Config) -> bool:
    """Whether the project is known to use us, or the tests run in other processes."""
    if _OUTSIDE_CALLS in config.stash or is_recorder_imported() or _takes_vcr_marker(config):
        return True
    if current_run().is_used:
        return True
    if config.getoption("dist", "no") != "no" or config.getoption("forked", False):
        return True
    roots = config.stash[_PROJECT].root, find_project(config.rootpath).root
    return config.option.cassette_faults or any((root / STATE_FOLDER).exists() for root in roots)


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker, the fixtures, and the other plugins or what stands in for them."""
    _start(config, config.option)
    config.addinivalue_line(
        "markers",
        "cassette(path=None, *, allow_unused=False, mode=, redact=, mask=, ignore=, include=, "
        "exclude=, tools=, run_tools=, mcp=, shared=, subprocesses=, faults=, safe_to_repeat=, "
        "accept=, fail_on=, finding=): "
        "record this test's model calls once and replay them from then on",
    )
    if _takes_vcr_marker(config):
        from agentic_test.pytest_plugin import vcr_marker

        vcr_marker.configure(config)
    started_ns = time.time_ns()

    def register() -> dict[str, Any]:
        from agentic_test.pytest_plugin import plugins

        if _OUTSIDE_CALLS not in config.stash:
            _watch_outside_calls(config, is_replay=False)
        root = config.stash[_PROJECT].root
        return plugins.register(config, root, started_ns, config.stash[_OUTSIDE_CALLS])

    standby = config.stash[_STANDBY] = Standby(config, register)
    # Because it is registered this late, our `cassette` fixture overrides cassetter's.
    config.pluginmanager.register(Fixtures(standby), "agentic_test_fixtures")
    if _is_needed_at_once(config):
        standby.wake()
    else:
        standby.stand_by()


def pytest_collection_finish(session: pytest.Session) -> None:
    """Prepare for the tests that have a cassette. A hook may have marked some just now."""
    if marked := list(filter(is_marked, session.items)):
        from agentic_test.pytest_plugin.plugins import add_rehearsals

        session.config.stash[_STANDBY].wake()
        add_rehearsals(session.config, marked)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Collect an eval file, if the project has an agent."""
    if file_path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return None
    try:
        project = find_project(file_path.parent)
    except SettingsError:
        return None  # It is another tool's fixture. Our own settings were read at the start.
    if project.table.keys().isdisjoint(("agent", "agents")):
        return None
    from agentic_test.evals.files.finding import is_eval_file

    if not is_eval_file(project, file_path):
        return None
    from agentic_test.pytest_plugin.eval_items import EvalFile  # It imports the whole runner.

    parent.config.stash[_STANDBY].wake()
    return EvalFile.from_parent(parent, path=file_path, project=project)
