"""A cassette's arguments, checked and filled in from the settings."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from agentic_test.cassette.modes import CassetteMode, ResolvedMode, resolve_mode
from agentic_test.errors import SettingsError
from agentic_test.settings import Project, find_project
from agentic_test.wire.messages import Request

if TYPE_CHECKING:
    from jsonpath import CompoundJSONPath, JSONPath

RedactFunction = Callable[[str], str]
Mask = str | re.Pattern[str]


class Arguments(TypedDict, total=False):
    mode: CassetteMode | str | None
    redact: RedactFunction | None
    mask: Mask | Iterable[Mask] | None
    ignore: str | Iterable[str] | None
    include: str | Iterable[str] | None


class Options(NamedTuple):
    resolved_mode: ResolvedMode
    redact: RedactFunction | None = None
    masks: tuple[re.Pattern[str], ...] = ()
    ignore: "tuple[JSONPath | CompoundJSONPath, ...]" = ()
    include: tuple[str, ...] = ()
    placeholder_env: tuple[str, ...] = ()
    block_network: bool = False
    allow_hosts: tuple[str, ...] = ()
    # The command that records again, where it is not that of the running test or script.
    remedy: str | None = None

    def includes(self, request: Request) -> bool:
        return any(url_matches(request, glob) for glob in self.include)

    def blocks(self, request: Request) -> bool:
        if not self.block_network or request.loopback:
            return False
        return not any(fnmatch.fnmatchcase(request.host, glob.lower()) for glob in self.allow_hosts)


def url_matches(request: Request, glob: str) -> bool:
    """A glob need not mention the query."""
    urls = request.plain_url, f"{request.plain_url}?{request.parts.query}"
    return any(fnmatch.fnmatchcase(url, glob) for url in urls)


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | re.Pattern) else tuple(value or ())


def _mask(mask: Mask) -> re.Pattern[str]:
    try:
        return re.compile(mask)
    except (re.error, TypeError) as error:
        raise SettingsError(f"mask: {mask!r} is no regular expression: {error}") from None


def _json_path(path: str) -> "JSONPath | CompoundJSONPath":
    import jsonpath

    try:
        compiled = jsonpath.compile(path)
    except jsonpath.JSONPathError as error:
        raise SettingsError(f"ignore: {path!r} is no JSONPath, such as $.user: {error}") from None
    if path.strip() in ("", "$"):
        raise SettingsError(f"ignore: {path!r} is the whole request. Name a field, as in $.user.")
    return compiled


def resolve_options(arguments: Arguments, project: Project | None = None) -> Options:
    if unknown := arguments.keys() - Arguments.__annotations__.keys():
        from agentic_test.validation_messages import did_you_mean

        name = min(unknown)
        raise TypeError(
            f"unexpected argument {name!r}.{did_you_mean(name, Arguments.__annotations__)}"
        )
    project = project or find_project()
    resolved_mode = resolve_mode(arguments.get("mode"), project)
    if not project.table and arguments.keys() <= {"mode"}:
        return Options(resolved_mode)
    values: dict[str, Any] = {}
    if project.table:
        settings = project.settings
        values = dict(settings) | {"mask": settings.mask_patterns}
        if settings.redact and not arguments.get("redact"):
            values["redact"] = project.load(settings.redact)
    values |= {name: value for name, value in arguments.items() if value is not None}
    redact = values.get("redact")
    if redact is not None and not callable(redact):
        raise SettingsError(f"redact must be a function from text to text, not {redact!r}.")
    return Options(
        resolved_mode,
        redact,
        tuple(map(_mask, _several(values.get("mask")))),
        tuple(map(_json_path, _several(values.get("ignore")))),
        _several(values.get("include")),
        _several(values.get("placeholder_env")),
        bool(values.get("block_network")),
        _several(values.get("allow_hosts")),
    )
