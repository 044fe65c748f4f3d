"""Decide which cassette mode applies: the one in code, a flag, a variable or a setting."""

import os
from typing import NamedTuple

from agentic_test.errors import SettingsError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run import current_run
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean

_FALSE = ("", "0", "false", "no", "off")
_TRUE = ("1", "true", "yes", "on")


class ResolvedMode(NamedTuple):
    """The mode that applies, and what set it."""

    mode: CassetteMode
    source: str
    # False in CI, unless whoever started the run asked for live calls.
    may_spend: bool
    # If true, a recording also answers a request with another prompt or model.
    allow_stale: bool = False
    # If true, tools, MCP servers and services are called even if they have recordings.
    rerun_tools: bool = False


def parse_mode(value: object, source: str) -> CassetteMode:
    """The mode with this name. `source` says where the name came from, for the error."""
    try:
        return CassetteMode(str(value))
    except ValueError:
        hint = did_you_mean(str(value), CassetteMode)
        raise SettingsError(f"{source}: {value!r} is not a cassette mode.{hint}") from None


def _from_flag_or_variable() -> tuple[CassetteMode, str] | None:
    record = os.environ.get("AGENTIC_RECORD", "").strip().lower()
    if record not in _TRUE + _FALSE:
        raise SettingsError(f"AGENTIC_RECORD is {record!r}. Set it to 1 to record, or unset it.")
    named = os.environ.get("AGENTIC_MODE", "").strip()
    variable = parse_mode(named, "AGENTIC_MODE") if named else None
    if flag := current_run().mode_flag:
        return flag, "the command line"
    if record in _TRUE:
        return CassetteMode.RECORD, "AGENTIC_RECORD"
    return (variable, "AGENTIC_MODE") if variable else None


def in_ci() -> bool:
    """Whether the variable CI is set."""
    return os.environ.get("CI", "").strip().lower() not in _FALSE


def check_stale_flag(flag: str) -> None:
    """Raise if this run may not use the flag that allows stale answers."""
    if in_ci():
        raise SettingsError(
            f"{flag} is refused in CI: a stale recording says nothing about the new prompt or "
            "model. Update the recordings, and commit them."
        )
    if (outside := _from_flag_or_variable()) and outside[0] is not CassetteMode.REPLAY:
        raise SettingsError(
            f"{flag} only replays, but the mode is {outside[0]} (set by {outside[1]}). Give one "
            "of the two."
        )


def resolve_mode(in_code: CassetteMode | str | None, project: Project) -> ResolvedMode:
    """The mode that applies. `--rerun-tools` turns auto into update."""
    resolved = _first_given(in_code, project)
    if not current_run().rerun_tools and os.environ.get("AGENTIC_RERUN_TOOLS", "") in _FALSE:
        return resolved
    if resolved.mode is CassetteMode.AUTO:
        resolved = resolved._replace(mode=CassetteMode.UPDATE)
    return resolved._replace(rerun_tools=True)


def _first_given(in_code: CassetteMode | str | None, project: Project) -> ResolvedMode:
    """The first of: `mode=`, a flag, a variable, replay in CI, the setting, and auto."""
    outside = _from_flag_or_variable()
    is_ci = in_ci()
    if (stale_flag := current_run().stale_flag) and in_code != CassetteMode.LIVE:
        return ResolvedMode(CassetteMode.REPLAY, stale_flag, not is_ci, allow_stale=True)
    may_spend = not is_ci or (outside is not None and outside[0] is not CassetteMode.REPLAY)
    if in_code is not None:
        return ResolvedMode(parse_mode(in_code, "mode="), "mode=", may_spend)
    if outside:
        return ResolvedMode(*outside, may_spend)
    if is_ci:
        return ResolvedMode(CassetteMode.REPLAY, "CI", may_spend)
    if "mode" in project.table:
        mode = parse_mode(project.table["mode"], project.place("mode"))
        return ResolvedMode(mode, "settings", may_spend)
    return ResolvedMode(CassetteMode.AUTO, "default", may_spend)
