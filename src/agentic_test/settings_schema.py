"""The keys of `[tool.agentic-test]`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentic_test import masks
from agentic_test.mode_names import CassetteMode


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _import_path(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        raise ValueError(f'"{value}" is not an import path; write it as "package.module:name".')
    return value


def _module_name(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*", value) or value.endswith(".py"):
        raise ValueError(f'"{value}" is not the name of a module; write it as "package.module".')
    return value


def _url(value: str) -> str:
    if not re.match(r"https?://[^/\s]", value):
        raise ValueError(f'"{value}" is not a URL; it must start with http:// or https://.')
    return value


def _model(value: str) -> str:
    if not re.fullmatch(r"[\w.-]+:\S+", value):
        raise ValueError(f'write "{value}" as "provider:model" or as "module:attribute".')
    return value


def _variables(names: list[str]) -> list[str]:
    if wrong := [name for name in names if not re.fullmatch(r"[^=\0]+", name)]:
        raise ValueError(f'"{wrong[0]}" is not the name of a variable. Give the name alone.')
    return names


def _json_lines_name(value: str) -> str:
    if not value.endswith(".jsonl"):
        raise ValueError(f'"{value}" must end in .jsonl: the file has one JSON object a line.')
    return value


def _blocking(value: Any) -> Any:
    if not (isinstance(value, bool) or value == "all"):
        raise ValueError('block_network must be true, false or "all".')
    return value


def check_pattern(value: str) -> str:
    """Return the value if it is a valid regular expression, and raise ValueError if not."""
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f'"{value}" is not a regular expression: {error}.') from None
    return value


Texts = Annotated[list[str], BeforeValidator(_listed)]
ImportPath = Annotated[str, AfterValidator(_import_path)]


class Table(BaseModel):
    """A table of the settings: types must be exact, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Node(Table):
    """A function or a webhook that evals can watch and mock."""

    type: str
    url: str | None = None
    target: ImportPath | None = None
    label: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.url is None) == (self.target is None):
            raise ValueError('a node needs exactly one of "url" and "target".')
        if self.url is not None and self.type != "webhook":
            raise ValueError(f'a node with a "url" has the type "webhook", not "{self.type}".')
        return self


class Agent(Table):
    """An agent under test, and how to reach it."""

    target: ImportPath | None = None
    factory: ImportPath | None = None
    url: Annotated[str, AfterValidator(_url)] | None = None
    command: Annotated[list[str], Field(min_length=1)] | None = None
    deps: ImportPath | None = None
    handoff_tools: Texts = []
    prompts: Texts = []

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(way is not None for way in (self.target, self.factory, self.url, self.command)) != 1:
            raise ValueError('an agent needs exactly one of "target", "factory", "url", "command".')
        return self


class Variant(Table):
    """Another way to run the same cases. `variables` are set in the environment."""

    agent: str | None = None
    model: str | None = None
    vars: dict[str, Any] = {}
    variables: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], str] = {}


class Settings(Table):
    """The table `[tool.agentic-test]`."""

    mode: Annotated[CassetteMode, Field(strict=False)] | None = None
    redact: ImportPath | None = None
    mask: Annotated[
        list[Annotated[str, AfterValidator(check_pattern)]], BeforeValidator(_listed)
    ] = []
    ignore: Texts = []
    include: Texts = []
    exclude: Texts = []
    strict: bool = False
    vcr_marker: bool = False
    tools: Texts = []
    mcp: bool = False
    shared: str | None = None
    subprocesses: bool = False
    setup: ImportPath | None = None
    placeholder_env: Annotated[Texts, AfterValidator(_variables)] = []
    block_network: Annotated[bool | Literal["all"], BeforeValidator(_blocking)] = False
    allow_hosts: Texts = []
    agent: str | None = None
    agents: dict[str, Agent] = {}
    nodes: dict[str, Node] = {}
    judge: Annotated[str, AfterValidator(_model)] | None = None
    judge_votes: Annotated[int, Field(ge=1, le=9)] = 1
    model: Annotated[str, AfterValidator(_model)] | None = None
    embedder: Annotated[str, AfterValidator(_model)] | None = None
    variants: dict[str, Variant] = {}
    retries: Annotated[int, Field(ge=0)] = 3
    evals: Texts = ["evals"]
    cassettes: str = "cassettes"
    labels: Annotated[str, AfterValidator(_json_lines_name)] = "labels.jsonl"
    timeout: Annotated[float, Field(gt=0)] = 300
    plugins: Annotated[
        list[Annotated[str, AfterValidator(_module_name)]], BeforeValidator(_listed)
    ] = []
    upstreams: dict[str, Annotated[str, AfterValidator(_url)]] = {}

    @property
    def mask_patterns(self) -> list[str | re.Pattern[str]]:
        """The masks, with names such as DATES replaced by the patterns in `agentic_test.masks`."""
        return [getattr(masks, mask) if mask in masks.__all__ else mask for mask in self.mask]
