"""The keys of `[tool.agentic-test]`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentic_test import masks
from agentic_test.project.mode_names import CassetteMode


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _shaped(pattern: str, problem: str) -> AfterValidator:
    """Checks that a text matches a pattern. `problem` has {} for the text."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.S):
            raise ValueError(problem.format(f'"{value}"'))
        return value

    return AfterValidator(check)


_IMPORT_PATH = _shaped(
    r"\w+(\.\w+)*:\w+(\.\w+)*", '{} is not an import path; write it as "package.module:name".'
)
_MODULE_NAME = _shaped(
    r"\w+(\.\w+)*(?<!\.py)", '{} is not the name of a module; write it as "package.module".'
)
_URL = _shaped(r"https?://[^/\s].*", "{} is not a URL; it must start with http:// or https://.")
_MODEL = _shaped(r"[\w.-]+:\S+", 'write {} as "provider:model" or as "module:attribute".')
_JSON_LINES_NAME = _shaped(
    r".*\.jsonl", "{} must end in .jsonl: the file has one JSON object a line."
)


def _variables(names: list[str]) -> list[str]:
    if wrong := [name for name in names if not re.fullmatch(r"[^=\0]+", name)]:
        raise ValueError(f'"{wrong[0]}" is not the name of a variable. Give the name alone.')
    return names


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
ImportPath = Annotated[str, _IMPORT_PATH]


class Table(BaseModel):
    """A table of the settings: types must be exact, and an unknown key is an error."""

    # Deferred, because a table inside the settings needs no validator of its own.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Node(Table):
    """A function or a webhook that evals can watch and mock."""

    type: str = Field(
        description="`webhook`, or a word of your own such as `function` or `subAgent`."
    )
    url: str | None = Field(default=None, description="For a webhook: a glob of its URL.")
    target: ImportPath | None = Field(
        default=None, description="The function, as `module:function`."
    )
    label: str | None = Field(default=None, description="A name for reports.")

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.url is None) == (self.target is None):
            raise ValueError('a node needs exactly one of "url" and "target".')
        if self.url is not None and self.type != "webhook":
            raise ValueError(f'a node with a "url" has the type "webhook", not "{self.type}".')
        return self


class Agent(Table):
    """An agent under test, and how to reach it."""

    target: ImportPath | None = Field(
        default=None,
        description="The agent, as `module:attribute`. Give one of `target`, `factory`, `url` and "
        "`command`.",
    )
    factory: ImportPath | None = Field(
        default=None, description="A function that builds a new agent for each attempt."
    )
    url: Annotated[str, _URL] | None = Field(
        default=None, description="An HTTP endpoint that is sent each message."
    )
    command: Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, description="A program and its arguments. It is started for each turn."
    )
    deps: ImportPath | None = Field(
        default=None,
        description="A function or class that builds a framework's dependencies from a case's "
        "`vars`.",
    )
    handoff_tools: Texts = Field(
        default=[], description="Globs of the tools that end a turn as `handed_off`."
    )
    prompts: Texts = Field(default=[], description="The only files that `improve` may edit.")

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(way is not None for way in (self.target, self.factory, self.url, self.command)) != 1:
            raise ValueError('an agent needs exactly one of "target", "factory", "url", "command".')
        return self


class Variant(Table):
    """Another way to run the same cases. `variables` are set in the environment."""

    agent: str | None = Field(
        default=None, description="Another agent: a name from the settings, or `module:attribute`."
    )
    model: str | None = Field(default=None, description="Another model, as for `--model`.")
    vars: dict[str, Any] = Field(
        default={}, description="Values that are added to each case's `vars`."
    )
    variables: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], str] = Field(
        default={}, description="Environment variables that are set while the variant runs."
    )


class Settings(Table):
    """The table `[tool.agentic-test]`."""

    mode: Annotated[CassetteMode, Field(strict=False)] | None = Field(
        default=None, description="The cassette mode, unless a flag, a variable or CI sets it."
    )
    redact: ImportPath | None = Field(
        default=None,
        description="A function from text to text that hides private data, as `module:function`.",
    )
    mask: Annotated[
        list[Annotated[str, AfterValidator(check_pattern)]], BeforeValidator(_listed)
    ] = Field(
        default=[],
        description="Regular expressions, or `DATES`, `UUIDS` and `TMP_PATHS`, that matching "
        "ignores.",
    )
    ignore: Texts = Field(
        default=[], description="JSONPaths of request fields that matching ignores."
    )
    include: Texts = Field(default=[], description="Globs of other URLs to record.")
    exclude: Texts = Field(default=[], description="Globs of URLs that are not model calls.")
    strict: bool = Field(
        default=False,
        description="Make `cassette check` stricter, and overrule the `match_on` of a test marked "
        "`vcr`.",
    )
    vcr_marker: bool = Field(
        default=False,
        description="Run the tests that are marked `vcr`, in place of pytest-recording or "
        "pytest-vcr.",
    )
    tools: Texts = Field(
        default=[],
        description="The tools to record: globs of their names, or `module:function`. `!name` "
        "leaves one out.",
    )
    run_tools: Texts = Field(
        default=[],
        description="The tools that really run in replay, while the agent gets their recorded "
        "results. It takes the same entries as `tools`, and wins over it.",
    )
    mcp: bool = Field(default=False, description="Record the sessions with MCP servers.")
    shared: str | None = Field(
        default=None, description="A cassette for the embeddings and similar calls of all tests."
    )
    subprocesses: bool = Field(
        default=False, description="Record the model calls of child processes."
    )
    setup: ImportPath | None = Field(
        default=None,
        description="A function that is called once before the attempts of `run`, as "
        "`module:function`.",
    )
    placeholder_env: Annotated[Texts, AfterValidator(_variables)] = Field(
        default=[],
        description="Further variables that get a placeholder in replay if they are unset.",
    )
    block_network: Annotated[bool | Literal["all"], BeforeValidator(_blocking)] = Field(
        default=True,
        description="In replay, refuse HTTP, WebSocket, gRPC and SMTP calls to other machines. "
        '`"all"` refuses other TCP connections too.',
    )
    allow_hosts: Texts = Field(
        default=[], description="Globs of the hosts that `block_network` allows."
    )
    agent: str | None = Field(
        default=None,
        description="The agent for eval files that name none: a name from `agents`, "
        "`module:attribute` or a URL.",
    )
    agents: dict[str, Agent] = Field(default={}, description="The agents, by name.")
    nodes: dict[str, Node] = Field(
        default={}, description="The functions and webhooks that evals can watch and mock, by name."
    )
    judge: Annotated[str, _MODEL] | None = Field(
        default=None, description="The judge, as `provider:model` or `module:attribute`."
    )
    judge_votes: Annotated[int, Field(ge=1, le=9)] = Field(
        default=1, description="How often the judge is asked each question."
    )
    model: Annotated[str, _MODEL] | None = Field(
        default=None,
        description="The model for simulated users, `generate` and `improve`. The default is the "
        "judge.",
    )
    embedder: Annotated[str, _MODEL] | None = Field(
        default=None, description="The embedding model for the check `similar`."
    )
    variants: dict[str, Variant] = Field(
        default={}, description="Other ways to run the same cases, by name."
    )
    retries: Annotated[int, Field(ge=0)] = Field(
        default=3,
        description="How often a live call is sent again after a rate limit or an outage.",
    )
    evals: Texts = Field(
        default=["evals"],
        description="The folders of eval files. A folder named `resolido-tests` is searched too, "
        "so that a suite which is kept there needs no setting.",
    )
    cassettes: str = Field(
        default="cassettes", description="The folder for the recordings of eval files."
    )
    labels: Annotated[str, _JSON_LINES_NAME] = Field(
        default="labels.jsonl",
        description="The file in which `serve` saves labels, and that `calibrate` reads.",
    )
    timeout: Annotated[float, Field(gt=0)] = Field(
        default=300, description="The seconds that the agent may take in one attempt."
    )
    plugins: Annotated[list[Annotated[str, _MODULE_NAME]], BeforeValidator(_listed)] = Field(
        default=[], description="Modules that add checks, providers or report formats."
    )
    upstreams: dict[str, Annotated[str, _URL]] = Field(
        default={},
        description="Where `exec` and `drift` send requests, by provider or by variable.",
    )

    @property
    def mask_patterns(self) -> list[str | re.Pattern[str]]:
        """The masks, with names such as DATES replaced by the patterns in `agentic_test.masks`."""
        return [getattr(masks, mask) if mask in masks.__all__ else mask for mask in self.mask]
