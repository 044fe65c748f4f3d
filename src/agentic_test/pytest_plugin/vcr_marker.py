"""Stand in for pytest-recording and pytest-vcr: their paths, modes, fixtures and flags."""

import hashlib
import os
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.errors import SettingsError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import ResolvedMode, in_ci, resolve_mode
from agentic_test.project.settings import Project, find_project
from agentic_test.pytest_plugin.cassettes import adopt
from agentic_test.validation_messages import did_you_mean

if TYPE_CHECKING:
    from agentic_test.vcr.config import VcrConfig
    from agentic_test.vcr.traffic import VcrCassette

# Where pytest-recording and pytest-vcr keep a test's cassette.

_MAX_FILE_NAME = 255


def module_folder(module: Path) -> Path:
    """pytest-recording has a folder for each module. pytest-vcr uses the one above it."""
    return module.parent / "cassettes" / module.stem


def full_name(request: pytest.FixtureRequest) -> str:
    """The test's name after that of its class. pytest-vcr uses it as it is."""
    name = str(request.node.name)
    return f"{request.cls.__name__}.{name}" if request.cls else name


def file_name(request: pytest.FixtureRequest) -> str:
    """The same without the characters that pytest-recording replaces."""
    return re.sub(r"""[<>?%*:|"'/\\]""", "-", full_name(request))


def shortened(name: str, suffix: str) -> str:
    """A name that is too long for a file ends in its digest, as in pytest-recording."""
    room = _MAX_FILE_NAME - len(suffix)
    if len(name) <= room:
        return name
    ending = "..." + hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()
    return name[: room - len(ending)] + ending


# Decide the mode of a test that is marked `vcr`.

MODES = {
    "none": CassetteMode.REPLAY,
    "once": CassetteMode.AUTO,
    "new_episodes": CassetteMode.UPDATE,
    "all": CassetteMode.RECORD,
    "rewrite": CassetteMode.RECORD,
}
# Each flag, with the name under which pytest keeps its value.
MODE_FLAGS = {
    "--record-mode": "record_mode",
    "--vcr-record": "vcr_record",
    "--vcr-record-mode": "deprecated_vcr_record",
}
OFF_FLAGS = {"--disable-recording": "disable_recording", "--disable-vcr": "disable_vcr"}


def _mode(value: Any, source: str) -> CassetteMode:
    name = str(getattr(value, "value", value))
    if name not in MODES:
        hint = did_you_mean(name, MODES)
        raise SettingsError(f"{source}: {name!r} is not one of vcrpy's record modes.{hint}")
    return MODES[name]


def _from_flags(config: pytest.Config) -> tuple[CassetteMode, str] | None:
    for flag, name in OFF_FLAGS.items():
        if config.getoption(name, None):
            return CassetteMode.LIVE, flag
    for flag, name in MODE_FLAGS.items():
        if value := config.getoption(name, None):
            return _mode(value, flag), flag
    return None


def _was_typed(config: pytest.Config, flag: str) -> bool:
    """A flag in `addopts` is committed, and so is no request to spend money in CI."""
    return any(str(word).partition("=")[0] == flag for word in config.invocation_params.args)


def resolve(
    config: pytest.Config, project: Project, in_code: Any, *, is_pytest_vcr: bool
) -> ResolvedMode:
    """The first of: our own flag or variable, vcrpy's flag, CI, `record_mode`, and the default.

    pytest-recording lets no flag record a test whose `record_mode` is none, and nor do we.
    """
    ours = resolve_mode(None, project)
    if ours.source not in ("CI", "settings", "default"):
        return ours
    flag, may_spend = _from_flags(config), not in_ci()
    own = None if in_code is None else _mode(in_code, "record_mode")
    if flag and own is CassetteMode.REPLAY and flag[1] == "--record-mode":
        flag = None
    if flag and (may_spend or _was_typed(config, flag[1])):
        return ResolvedMode(*flag, may_spend or flag[0] is not CassetteMode.REPLAY)
    if own and ours.source != "CI":
        return ResolvedMode(own, "record_mode", may_spend)
    if ours.source == "default" and not is_pytest_vcr:
        return ResolvedMode(CassetteMode.REPLAY, "the default of --record-mode", may_spend)
    return ours


# Open the cassette of a test that was written for pytest-recording or pytest-vcr.

PYTEST_VCR = "pytest_vcr"
_OPENED = pytest.StashKey["VcrCassette"]()


def is_installed(config: pytest.Config, module: str) -> bool:
    """Whether this run has the plugin that is in this module."""
    plugins = config.pluginmanager.get_plugins()
    return any(getattr(plugin, "__name__", "") == module for plugin in plugins)


def _config_in(
    request: pytest.FixtureRequest, folder: Path, name: str, suffix: str, arguments: dict[str, Any]
) -> "VcrConfig":
    from vcr import VCR

    from agentic_test.vcr.config import VcrConfig

    vcr = VCR(path_transformer=VCR.ensure_suffix(suffix), cassette_library_dir=str(folder))
    request.config.hook.pytest_recording_configure(config=request.config, vcr=vcr)
    extra = [folder / path for marker in request.node.iter_markers("vcr") for path in marker.args]
    return VcrConfig(vcr, name, arguments, extra)


def _find_config(request: pytest.FixtureRequest, arguments: dict[str, Any]) -> "VcrConfig":
    """The configuration with pytest-recording's path, unless only pytest-vcr's has a file."""
    from agentic_test.cassette.storage.cassette_file import beside_vcr_file

    def exists(path: Path) -> bool:
        return any(map(os.path.exists, (path, beside_vcr_file(path))))

    folder = Path(request.getfixturevalue("vcr_cassette_dir"))
    flat_name = request.getfixturevalue("vcr_cassette_name")
    flat_folder = folder.parent if folder == module_folder(request.path) else folder
    flat = _config_in(request, flat_folder, flat_name, ".yaml", arguments)
    if flat_name != full_name(request):  # The project has chosen this name.
        return flat
    serializer = arguments.get("serializer")
    name = shortened(request.getfixturevalue("default_cassette_name"), serializer or ".yaml")
    usual = _config_in(request, folder, name, f".{serializer or 'yaml'}", arguments)
    return flat if exists(flat.path) and not exists(usual.path) else usual


def open_cassette(request: pytest.FixtureRequest) -> "VcrCassette | None":
    """Open it on first use. A test that also has our own marker is left to that."""
    from agentic_test.cassette.options import resolve_options
    from agentic_test.vcr.config import VcrConfig
    from agentic_test.vcr.traffic import VcrCassette, VcrTraffic

    item = request.node
    if item.get_closest_marker("cassette"):
        return None
    if _OPENED in item.stash:
        return item.stash[_OPENED]  # type: ignore[no-any-return]
    of_markers: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("vcr"))):
        of_markers |= marker.kwargs
    arguments = {**request.getfixturevalue("vcr_config"), **of_markers}
    record_mode = arguments.get("record_mode")
    if is_pytest_vcr := is_installed(request.config, PYTEST_VCR):
        # There the fixture `vcr` is the configured VCR, which a project may have changed.
        vcr, name = map(request.getfixturevalue, ("vcr", "vcr_cassette_name"))
        config = VcrConfig(vcr, name, of_markers)
        if "record_mode" not in of_markers and (record_mode or vcr.record_mode != "once"):
            record_mode = vcr.record_mode
        config.has_own_matching |= "match_on" in arguments
    else:
        config = _find_config(request, arguments)
        of_fixture = request.getfixturevalue("record_mode")  # A project may have overridden it.
        if of_fixture != (request.config.getoption("record_mode", None) or "none"):
            record_mode = record_mode or of_fixture
    project = find_project(item.path.parent)
    mode = resolve(request.config, project, record_mode, is_pytest_vcr=is_pytest_vcr)
    options = resolve_options({}, project)._replace(resolved_mode=mode)
    # pytest-vcr's path has no module in it, so tests with the same name share the file.
    derived = module_folder(request.path) / file_name(request)
    traffic = VcrTraffic(config, options, is_derived=config.path.with_suffix("") == derived)
    adopt(item, traffic.recorder)
    item.stash[_OPENED] = cassette = VcrCassette(traffic)
    request.addfinalizer(lambda: item.stash.__delitem__(_OPENED))
    return cassette


# The fixtures, of which `add_fixtures` chooses some. The first two would start vcrpy, so they
# replace those of an installed plugin.


@pytest.fixture
def vcr_cassette(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
    """This test's cassette, as vcrpy shows it."""
    return open_cassette(request)


@pytest.fixture
def vcr(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
    """The cassette of a test that is marked `vcr`, as vcrpy shows it."""
    return open_cassette(request) if request.node.get_closest_marker("vcr") else None


@pytest.fixture(autouse=True)
def _agentic_test_vcr_marker(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> None:
    if request.node.get_closest_marker("vcr"):
        open_cassette(request)


# The rest are defaults, which a project may override.


@pytest.fixture(scope="session")
def vcr_config() -> dict[str, Any]:
    """The arguments of vcrpy's `use_cassette`."""
    return {}


@pytest.fixture(scope="module")
def vcr_cassette_dir(request: pytest.FixtureRequest) -> str:
    """The folder of this module's cassettes."""
    return str(module_folder(request.path))


@pytest.fixture
def default_cassette_name(request: pytest.FixtureRequest) -> str:
    """The name of this test's cassette in pytest-recording."""
    marker = request.node.get_closest_marker("default_cassette")
    return str(marker.args[0]) if marker else file_name(request)


@pytest.fixture
def vcr_cassette_name(request: pytest.FixtureRequest) -> str:
    """The name of this test's cassette in pytest-vcr."""
    return full_name(request)


@pytest.fixture(scope="session")
def record_mode(request: pytest.FixtureRequest) -> str:
    """The value of `--record-mode`."""
    return str(request.config.getoption("record_mode", None) or "none")


@pytest.fixture(scope="session")
def disable_recording(request: pytest.FixtureRequest) -> bool:
    """The value of `--disable-recording`."""
    return bool(request.config.getoption("disable_recording", False))


# Give a pytest run the flags, markers and fixtures that tests written for vcrpy expect.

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
    vars(plugin).update({name: globals()[name] for name in chosen})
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
