"""The parts of a conversation, in a form that is the same for every dialect."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from agentic_test.dialects.json_access import at
from agentic_test.wire.jsontext import NOT_JSON, compact, parse


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Input includes the tokens read from and written to a cache, and output includes
    reasoning.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """A model's request to run a tool.

    `arguments` is the model's text if that was not a JSON object. `by_provider` is true for a tool
    that the provider ran itself, such as a web search. `namespace` is the group that offers it.
    `is_error` is true if the provider ran it and says that it failed.
    """

    id: str
    name: str
    arguments: dict[str, Any] | str
    by_provider: bool = False
    namespace: str = ""
    is_error: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def read(cls, id: Any, name: Any, arguments: Any, by_provider: bool = False) -> "ToolRequest":
        """Make one from the values on the wire, where the arguments may be JSON text or absent."""
        value = parse(arguments) if isinstance(arguments, str) else arguments
        if arguments in (None, "") or value is None:  # How providers call a tool with no inputs.
            value = {}
        elif not isinstance(value, dict):
            value = arguments if isinstance(arguments, str) else compact(arguments)
        return cls(str(id or ""), str(name or ""), value, by_provider)

    @property
    def full_name(self) -> str:
        """Its name, after its namespace and a dot if it has one."""
        return ".".join(filter(None, (self.namespace, self.name)))

    @property
    def arguments_text(self) -> str:
        """The arguments as JSON text."""
        return self.arguments if isinstance(self.arguments, str) else compact(self.arguments)


def with_failures(
    asks: Iterable[ToolRequest], failed_ids: Container[str]
) -> tuple[ToolRequest, ...]:
    """The tool calls, with `is_error` set on those that have one of these ids."""
    return tuple(replace(ask, is_error=ask.id in failed_ids) for ask in asks)


def is_failed_mcp_result(value: Any) -> bool:
    """Whether a value is an MCP server's failure, passed on as it came or inside a wrapper."""
    holders = (value, at(value, "result"), at(value, "output"))
    return any(at(holder, flag) is True for holder in holders for flag in ("isError", "is_error"))


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool returned. `id` is that of the `ToolRequest`."""

    id: str
    name: str
    value: Any
    is_error: bool = False

    @classmethod
    def read(cls, id: Any, name: Any, value: Any, is_error: bool = False) -> "ToolResult":
        """Make one from the values on the wire. Text that holds JSON is parsed."""
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
            value = value[0].get("text", value[0].get("json", value))
        if isinstance(value, str) and value.lstrip().startswith(("{", "[", "null")):
            parsed = parse(value)
            if parsed is not NOT_JSON:
                value = parsed
        return cls(str(id or ""), str(name or ""), value, is_error or is_failed_mcp_result(value))


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation.

    `role` is system, user, assistant or tool. `asks` holds the tool calls that the message asks
    for, and `results` the tool results that it carries.
    """

    role: str
    text: str = ""
    asks: tuple[ToolRequest, ...] = ()
    results: tuple[ToolResult, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answered. `asks` holds its tool calls. `usage` is None if none was reported."""

    text: str = ""
    asks: tuple[ToolRequest, ...] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    model: str = ""
    id: str = ""
    refused: bool = False
    # True if the provider is still generating it in the background.
    pending: bool = False
    # True if its text is unknown: a log did not keep it, or it is speech without a transcript.
    content_missing: bool = False
    # What it wrote for the user beside a final answer. `text` is then that answer alone.
    commentary: str = ""

    @property
    def own_asks(self) -> tuple[ToolRequest, ...]:
        """The tool calls that the agent is to run, without those that the provider runs."""
        return tuple(ask for ask in self.asks if not ask.by_provider)

    def with_commentary(self, texts: Iterable[str]) -> "Reply":
        """A copy with more texts that the model wrote for the user, beside its answer."""
        commentary = "\n\n".join(filter(None, (self.commentary, *texts)))
        if commentary == self.commentary:
            return self
        return replace(self, commentary=commentary)
