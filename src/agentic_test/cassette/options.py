"""A cassette's arguments, checked and filled in from the settings."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from agentic_test.errors import SettingsError
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import ResolvedMode, resolve_mode
from agentic_test.project.settings import Project, find_project
from agentic_test.redaction import RedactFunction
from agentic_test.validation_messages import did_you_mean
from agentic_test.wire.known_traffic import is_download
from agentic_test.wire.messages import Request

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathQuery

Mask = str | re.Pattern[str]


class Arguments(TypedDict, total=False):
    """The keyword arguments that every way of opening a cassette takes."""

    mode: CassetteMode | str | None
    redact: RedactFunction | None
    mask: Mask | Iterable[Mask] | None
    ignore: str | Iterable[str] | None
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    tools: str | Iterable[str] | None
    run_tools: str | Iterable[str] | None
    mcp: bool | None
    shared: str | os.PathLike[str] | None
    subprocesses: bool | None
    faults: Mapping[int, str] | None


class Options(NamedTuple):
    """All that a recorder needs to know besides its path."""

    resolved_mode: ResolvedMode
    redact: RedactFunction | None = None
    masks: tuple[re.Pattern[str], ...] = ()
    ignore: "tuple[JSONPathQuery, ...]" = ()
    include: tuple[str, ...] = ()
    placeholder_env: tuple[str, ...] = ()
    block_network: bool | Literal["all"] = True
    allow_hosts: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    mcp: bool = False
    shared: Path | None = None
    subprocesses: bool = False
    project: Project | None = None
    # The command that records the cassette again. By default it is the running test or script.
    remedy: str | None = None
    run_tools: tuple[str, ...] = ()
    # Globs of the URLs of the webhooks that the settings declare.
    webhooks: tuple[str, ...] = ()
    # The faults to fire, by step, and what else may make the replay branch. It gets the recorder.
    faults: Mapping[int, str] | None = None
    branch: Callable[[Any], AbstractContextManager[object]] | None = None
    # Globs of the tools and URLs that may run twice after a fault.
    safe_to_repeat: tuple[str, ...] = ()

    @property
    def is_branch(self) -> bool:
        """Whether the run leaves its recording, and so must not change it."""
        return bool(self.faults or self.branch)

    def only_replaying(self, source: str, *, may_spend: bool = False) -> "Options":
        """These options in the mode replay, as a branch needs them. `source` is for messages."""
        return self._replace(resolved_mode=ResolvedMode(CassetteMode.REPLAY, source, may_spend))

    def allowing_repeats(self, globs: str | Iterable[str] | None) -> "Options":
        """These options with more that is safe to repeat."""
        return self._replace(safe_to_repeat=self.safe_to_repeat + _as_tuple(globs))

    def includes(self, request: Request) -> bool:
        """Whether `include=` asks for this request to be recorded, or it goes to a webhook."""
        return any(map(request.matches, self.include + self.webhooks))

    def may_reach(self, request: Request) -> bool:
        """Whether the request's host is local, or is in `allow_hosts`."""
        if request.is_local:
            return True
        return any(fnmatch.fnmatchcase(request.host, glob.lower()) for glob in self.allow_hosts)

    def blocks(self, request: Request) -> bool:
        """Whether `block_network` forbids this request during replay."""
        if not self.block_network or self.may_reach(request):
            return False
        if request.protocol == "TCP" and self.block_network != "all":
            return False
        if request.protocol == "gRPC" and not request.parts.path:
            return False  # A new channel connects only for its first call.
        return not is_download(request)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | re.Pattern) else tuple(value or ())


def _mask(mask: Mask) -> re.Pattern[str]:
    try:
        return re.compile(mask)
    except (re.error, TypeError) as error:
        raise SettingsError(f"mask: {mask!r} is not a regular expression: {error}") from None


def _json_path(path: str) -> "JSONPathQuery":
    from agentic_test.json_paths import compile_path

    if path.strip() in ("", "$"):
        raise SettingsError(f"ignore: {path!r} is the whole request. Name a field, as in $.user.")
    try:
        return compile_path(path)
    except ValueError as error:
        raise SettingsError(
            f"ignore: {path!r} is not a JSONPath, such as $.user: {error}"
        ) from None


def _tools(value: Any) -> tuple[str, ...]:
    entries = () if isinstance(value, bool) else _as_tuple(value)
    if value is True or not all(isinstance(entry, str) and entry.strip("!") for entry in entries):
        raise SettingsError(
            f'tools: {value!r} is not a list of names, such as ["send_*", "app.clock:today"]. '
            'Write "*" for all tools.'
        )
    return entries


def _flag(name: str, values: dict[str, Any]) -> bool:
    if not isinstance(value := values.get(name, False), bool):
        raise SettingsError(f"{name} must be True or False, not {value!r}.")
    return value


def resolve_options(
    arguments: Arguments, project: Project | None = None, *, import_late: bool = False
) -> Options:
    """Check a cassette's arguments, and fill in from the settings those that were not given.

    With `import_late`, the setting `redact` is imported only when it is first needed.
    """
    if unknown := arguments.keys() - Arguments.__annotations__.keys():
        name = min(unknown)
        raise TypeError(
            f"unexpected argument {name!r}.{did_you_mean(name, Arguments.__annotations__)}"
        )
    project = project or find_project()
    project.load_plugins()
    resolved_mode = resolve_mode(arguments.get("mode"), project)
    if not project.table and arguments.keys() <= {"mode"}:
        return Options(resolved_mode, project=project)
    values: dict[str, Any] = {}
    if project.table:
        settings = project.settings
        values = dict(settings) | {"mask": settings.mask_patterns}
        values["webhooks"] = [node.url for node in settings.nodes.values() if node.url]
        values["shared"] = settings.shared and project.root / settings.shared
        if settings.redact and not arguments.get("redact"):
            load = partial(project.load, settings.redact)
            values["redact"] = (lambda text: load()(text)) if import_late else load()
    values |= {name: value for name, value in arguments.items() if value is not None}
    redact = values.get("redact")
    if redact is not None and not callable(redact):
        raise SettingsError(f"redact must be a function from text to text, not {redact!r}.")
    options = Options(
        resolved_mode,
        redact,
        tuple(map(_mask, _as_tuple(values.get("mask")))),
        tuple(map(_json_path, _as_tuple(values.get("ignore")))),
        _as_tuple(values.get("include")),
        _as_tuple(values.get("placeholder_env")),
        values.get("block_network", True),
        _as_tuple(values.get("allow_hosts")),
        _as_tuple(values.get("exclude")),
        _tools(values.get("tools")),
        _flag("mcp", values),
        Path(shared).absolute() if (shared := values.get("shared")) else None,
        _flag("subprocesses", values),
        project,
        run_tools=_tools(values.get("run_tools")),
        webhooks=_as_tuple(values.get("webhooks")),
        faults=values.get("faults"),
    )
    if options.faults:
        remedy = "run it once with AGENTIC_RECORD=1 and without faults="
        return options.only_replaying("faults=")._replace(remedy=remedy)
    return options
