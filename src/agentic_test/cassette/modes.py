"""The five modes, and which source of a mode wins."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import NamedTuple

from agentic_test.cassette.placeholders import Placeholders
from agentic_test.errors import SettingsError
from agentic_test.settings import Project

_FALSE = ("", "0", "false", "no", "off")
_TRUE = ("1", "true", "yes", "on")


class CassetteMode(StrEnum):
    AUTO = "auto"
    REPLAY = "replay"
    RECORD = "record"
    UPDATE = "update"
    LIVE = "live"


_BY_NAME = {mode.value: mode for mode in CassetteMode}
# What `--cassette-mode` or `--mode` said. The last is in force; runs may nest in one process.
flags: list[CassetteMode | None] = [None]


class ResolvedMode(NamedTuple):
    mode: CassetteMode
    source: str
    # False in CI, unless whoever started the run asked for live calls.
    may_spend: bool


def parse_mode(value: object, source: str) -> CassetteMode:
    if mode := _BY_NAME.get(str(value)):
        return mode
    from agentic_test.validation_messages import did_you_mean

    hint = did_you_mean(str(value), CassetteMode)
    raise SettingsError(f"{source}: {value!r} is no cassette mode.{hint}")


def _from_outside() -> tuple[CassetteMode, str] | None:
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


def resolve_mode(in_code: CassetteMode | str | None, project: Project) -> ResolvedMode:
    outside = _from_outside()
    in_ci = os.environ.get("CI", "").strip().lower() not in _FALSE
    may_spend = not in_ci or (outside is not None and outside[0] is not CassetteMode.REPLAY)
    if in_code is not None:
        return ResolvedMode(parse_mode(in_code, "mode="), "mode=", may_spend)
    if outside:
        return ResolvedMode(*outside, may_spend)
    if in_ci:
        return ResolvedMode(CassetteMode.REPLAY, "CI", may_spend)
    if "mode" in project.table:
        return ResolvedMode(
            parse_mode(project.table["mode"], project.place("mode")), "settings", True
        )
    return ResolvedMode(CassetteMode.AUTO, "default", True)


@contextmanager
def whole_run(flag: str | None, project: Project) -> Iterator[None]:
    """Apply a run's flag. A run that only replays has its keys before any import needs them."""
    flags.append(CassetteMode(flag) if flag else None)
    try:
        with ExitStack() as stack:
            if resolve_mode(None, project).mode is CassetteMode.REPLAY:
                more = (
                    project.settings.placeholder_env if "placeholder_env" in project.table else []
                )
                stack.enter_context(Placeholders().held(more))
            yield
    finally:
        flags.pop()
