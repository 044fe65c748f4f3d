"""Read the `cassette` marker, and tell whether a test uses a cassette."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from agentic_test.wire.patch_table import private_attribute


def marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """The arguments of a test's markers. Those of a closer marker replace those of a wider one."""
    arguments: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("cassette"))):
        arguments |= dict(zip(["path"], marker.args, strict=False)) | dict(marker.kwargs)
    if arguments.get("shared"):
        arguments["shared"] = item.config.rootpath / arguments["shared"]
    return arguments


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    """For each name of a fixture that a test needs: its definitions, the closest last."""
    if not isinstance(item, pytest.Function):
        return {}
    definitions: dict[str, Any] = private_attribute("pytest", item, "_fixtureinfo.name2fixturedefs")
    return definitions


def asks_for_fixture(item: pytest.Item) -> bool:
    """Whether a test that has the fixture `cassette` really asks for ours.

    cassetter has an autouse fixture with the same name, which makes every test seem to.
    """
    if not (
        isinstance(item, pytest.Function) and item.config.pluginmanager.has_plugin("cassetter")
    ):
        return True
    asked = list(private_attribute("pytest", item, "_fixtureinfo.argnames"))
    for definitions in fixture_definitions(item).values():
        asked += definitions[-1].argnames
    asked += [name for marker in item.iter_markers("usefixtures") for name in marker.args]
    return "cassette" in asked or item.get_closest_marker("cassette") is not None


def has_cassette(item: pytest.Item) -> bool:
    """Whether the test has the marker or the fixture."""
    if item.get_closest_marker("cassette"):
        return True
    return "cassette" in getattr(item, "fixturenames", ()) and asks_for_fixture(item)
