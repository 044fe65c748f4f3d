"""The fixtures of pytest-recording and pytest-vcr. `install` chooses which are registered."""

from typing import Any

import pytest

from agentic_test.pytest_plugin.vcr_marker import names, opening

# These two would start vcrpy, so they replace those of an installed plugin.


@pytest.fixture
def vcr_cassette(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
    """This test's cassette, as vcrpy shows it."""
    return opening.open_cassette(request)


@pytest.fixture
def vcr(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> Any:
    """The cassette of a test that is marked `vcr`, as vcrpy shows it."""
    return opening.open_cassette(request) if request.node.get_closest_marker("vcr") else None


@pytest.fixture(autouse=True)
def _agentic_test_vcr_marker(request: pytest.FixtureRequest, _agentic_test_cassettes: None) -> None:
    if request.node.get_closest_marker("vcr"):
        opening.open_cassette(request)


# The rest are defaults, which a project may override.


@pytest.fixture(scope="session")
def vcr_config() -> dict[str, Any]:
    """The arguments of vcrpy's `use_cassette`."""
    return {}


@pytest.fixture(scope="module")
def vcr_cassette_dir(request: pytest.FixtureRequest) -> str:
    """The folder of this module's cassettes."""
    return str(names.module_folder(request.path))


@pytest.fixture
def default_cassette_name(request: pytest.FixtureRequest) -> str:
    """The name of this test's cassette in pytest-recording."""
    marker = request.node.get_closest_marker("default_cassette")
    return str(marker.args[0]) if marker else names.file_name(request)


@pytest.fixture
def vcr_cassette_name(request: pytest.FixtureRequest) -> str:
    """The name of this test's cassette in pytest-vcr."""
    return names.full_name(request)


@pytest.fixture(scope="session")
def record_mode(request: pytest.FixtureRequest) -> str:
    """The value of `--record-mode`."""
    return str(request.config.getoption("record_mode", None) or "none")


@pytest.fixture(scope="session")
def disable_recording(request: pytest.FixtureRequest) -> bool:
    """The value of `--disable-recording`."""
    return bool(request.config.getoption("disable_recording", False))
