"""Which tests a pytest run was asked to run."""

from pathlib import Path

import pytest

_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures")


def is_dry_run(config: pytest.Config) -> bool:
    """Whether the run calls no test."""
    return any(config.getoption(name, None) for name in _DRY_RUNS)


def is_filtered(config: pytest.Config) -> bool:
    """Whether the run may leave out some of the tests under the paths that it was given."""
    by_flag = any(config.getoption(name, None) for name in _FILTERS)
    return by_flag or is_dry_run(config) or "::" in "".join(config.args)


def paths_given(config: pytest.Config) -> list[Path]:
    """The files and folders that the run was given, or that it took from its configuration."""
    return [(config.invocation_params.dir / path).resolve() for path in config.args]
