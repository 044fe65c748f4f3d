"""Decide the mode of a test that is marked `vcr`."""

from typing import Any

import pytest

from agentic_test.errors import SettingsError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import ResolvedMode, in_ci, resolve_mode
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean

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
