"""Register the plugins of a run that uses cassettes or evals."""

from pathlib import Path
from typing import Any

import pytest

from agentic_test.pytest_plugin.cassettes import Cassettes
from agentic_test.pytest_plugin.collection import Collection, marker_arguments
from agentic_test.pytest_plugin.eval_summary import EvalSummary
from agentic_test.pytest_plugin.misses import Misses
from agentic_test.pytest_plugin.outside_calls import OutsideCalls
from agentic_test.pytest_plugin.summary import Summary
from agentic_test.pytest_plugin.supervision import Supervision
from agentic_test.pytest_plugin.wide_fixtures import WideFixtures

_REHEARSALS = "agentic_test_rehearsals"


def register(
    config: pytest.Config, root: Path, started_ns: int, outside: OutsideCalls
) -> dict[str, Any]:
    """Returns the plugins by name. The project's `root` and the time are of the run's start."""
    collection = Collection(config)
    supervision = Supervision(config, collection, root, started_ns)
    # Of two wrappers of a hook, the later one here is the outer one.
    plugins = {
        "verdicts": supervision.verdicts,
        "collection": collection,
        "misses": Misses(config),
        "cassettes": Cassettes(collection),
        "wide_fixtures": WideFixtures(collection, supervision),
        "supervision": supervision,
        "eval-summary": EvalSummary(),
        "summary": Summary(config, supervision),
        "outside_calls": outside,
    }
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"agentic_test_{name}")
    if config.option.cassette_faults:
        from agentic_test.pytest_plugin.sweeps import Sweeps

        config.pluginmanager.register(Sweeps(config), _REHEARSALS)
    return plugins


def add_rehearsals(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Add the plugin that records a test with `faults=`, if there is such a test."""
    has_faults = any(one.get("faults") or "finding" in one for one in map(marker_arguments, items))
    if has_faults and not config.pluginmanager.has_plugin(_REHEARSALS):
        from agentic_test.pytest_plugin.rehearsals import Rehearsals

        config.pluginmanager.register(Rehearsals(), _REHEARSALS)
