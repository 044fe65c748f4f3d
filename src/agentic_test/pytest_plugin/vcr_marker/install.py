"""Give a pytest run the flags, markers and fixtures that tests written for vcrpy expect."""

from types import ModuleType
from typing import Any

import pytest

from agentic_test.pytest_plugin.vcr_marker import fixtures
from agentic_test.pytest_plugin.vcr_marker.modes import MODE_FLAGS, MODES, OFF_FLAGS
from agentic_test.pytest_plugin.vcr_marker.opening import PYTEST_VCR, is_installed

_NAME = "agentic_test_vcr_marker"
_DEFAULTS = (
    "vcr_config",
    "vcr_cassette_dir",
    "default_cassette_name",
    "vcr_cassette_name",
    "record_mode",
    "disable_recording",
)


class _Hooks:
    @pytest.hookspec
    def pytest_recording_configure(self, config: pytest.Config, vcr: Any) -> None:
        """pytest-recording's hook, in which a project registers its matchers."""


def add_fixtures(config: pytest.Config) -> None:
    """Call it before the project's own plugins load, so that their fixtures override ours."""
    manager = config.pluginmanager
    if manager.has_plugin(_NAME):
        return
    chosen = ["_agentic_test_vcr_marker", "vcr_cassette"]
    chosen += [] if is_installed(config, PYTEST_VCR) else ["vcr"]
    others = manager.get_plugins()
    chosen += [name for name in _DEFAULTS if not any(hasattr(one, name) for one in others)]
    plugin = ModuleType(_NAME)
    vars(plugin).update({name: getattr(fixtures, name) for name in chosen})
    manager.register(plugin, _NAME)


def add_flags(parser: pytest.Parser) -> None:
    """Add the flags that no installed plugin has added."""
    known, group = vars(parser.parse_known_args([])), parser.getgroup("agentic-test")
    for flag, name in MODE_FLAGS.items():
        if name not in known:
            group.addoption(flag, dest=name, choices=list(MODES), help="the mode of vcr tests")
    for flag, name in OFF_FLAGS.items():
        if name not in known:
            group.addoption(flag, dest=name, action="store_true", help="run vcr tests live")


def configure(config: pytest.Config) -> None:
    """Add the markers and the hook."""
    add_fixtures(config)
    config.addinivalue_line("markers", "vcr: replay this test's HTTP calls from its vcrpy file")
    config.addinivalue_line("markers", "default_cassette(name): the name of its vcrpy file")
    hook = getattr(config.hook, "pytest_recording_configure", None)
    if not (hook and hook.has_spec()):
        config.pluginmanager.add_hookspecs(_Hooks)
