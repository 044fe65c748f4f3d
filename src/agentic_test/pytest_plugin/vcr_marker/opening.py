"""Open the cassette of a test that was written for pytest-recording or pytest-vcr."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from agentic_test.project.settings import find_project
from agentic_test.pytest_plugin.cassettes import adopt
from agentic_test.pytest_plugin.vcr_marker import modes, names

if TYPE_CHECKING:
    from agentic_test.vcr.cassette import VcrCassette
    from agentic_test.vcr.config import VcrConfig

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
    flat_folder = folder.parent if folder == names.module_folder(request.path) else folder
    flat = _config_in(request, flat_folder, flat_name, ".yaml", arguments)
    if flat_name != names.full_name(request):  # The project has chosen this name.
        return flat
    serializer = arguments.get("serializer")
    name = names.shortened(request.getfixturevalue("default_cassette_name"), serializer or ".yaml")
    usual = _config_in(request, folder, name, f".{serializer or 'yaml'}", arguments)
    return flat if exists(flat.path) and not exists(usual.path) else usual


def open_cassette(request: pytest.FixtureRequest) -> "VcrCassette | None":
    """Open it on first use. A test that also has our own marker is left to that."""
    from agentic_test.cassette.options import resolve_options
    from agentic_test.vcr.cassette import VcrCassette
    from agentic_test.vcr.config import VcrConfig
    from agentic_test.vcr.traffic import VcrTraffic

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
    mode = modes.resolve(request.config, project, record_mode, is_pytest_vcr=is_pytest_vcr)
    options = resolve_options({}, project)._replace(resolved_mode=mode)
    # pytest-vcr's path has no module in it, so tests with the same name share the file.
    derived = names.module_folder(request.path) / names.file_name(request)
    traffic = VcrTraffic(config, options, is_derived=config.path.with_suffix("") == derived)
    adopt(item, traffic.recorder)
    item.stash[_OPENED] = cassette = VcrCassette(traffic)
    request.addfinalizer(lambda: item.stash.__delitem__(_OPENED))
    return cassette
