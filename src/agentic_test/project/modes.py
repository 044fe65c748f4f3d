"""Decide which cassette mode applies: the one in code, a flag, a variable or a setting."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from agentic_test.errors import SettingsError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean

_FALSE = ("", "0", "false", "no", "off")
_TRUE = ("1", "true", "yes", "on")

# The values of `--cassette-mode` or `--mode`. Runs can nest in one process, so the last one counts.
flags: list[CassetteMode | None] = [None]
# For each run: the name of the flag that allows stale answers, if it was given.
_stale_flags: list[str] = [""]


class ResolvedMode(NamedTuple):
    """The mode that applies, and what set it."""

    mode: CassetteMode
    source: str
    # False in CI, unless whoever started the run asked for live calls.
    may_spend: bool
    # If true, a recording also answers a request with another prompt or model.
    allow_stale: bool = False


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
    if flags[-1]:
        return flags[-1], "the command line"
    if record in _TRUE:
        return CassetteMode.RECORD, "AGENTIC_RECORD"
    return (variable, "AGENTIC_MODE") if variable else None


def in_ci() -> bool:
    """Whether the variable CI is set."""
    return os.environ.get("CI", "").strip().lower() not in _FALSE


def _check_stale_flag(flag: str) -> None:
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
    """The first of: `mode=`, a flag, a variable, replay in CI, the setting, and auto."""
    outside = _from_flag_or_variable()
    is_ci = in_ci()
    if _stale_flags[-1] and in_code != CassetteMode.LIVE:
        return ResolvedMode(CassetteMode.REPLAY, _stale_flags[-1], not is_ci, allow_stale=True)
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


@contextmanager
def using_flags(flag: str | None, stale_flag: str) -> Iterator[None]:
    """Apply the mode flag of a run, and the flag that allows stale answers, during a block."""
    with ExitStack() as stack:
        flags.append(CassetteMode(flag) if flag else None)
        stack.callback(flags.pop)
        if stale_flag:
            _check_stale_flag(stale_flag)
        _stale_flags.append(stale_flag)
        stack.callback(_stale_flags.pop)
        yield
