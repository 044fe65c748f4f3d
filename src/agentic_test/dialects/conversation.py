"""What every dialect reads from the wire and writes to it."""

from dataclasses import dataclass
from typing import Any

from agentic_test.wire.jsontext import NOT_JSON, compact, parse


@dataclass(frozen=True, slots=True)
class Usage:
    """Input includes the tokens read from and written to a cache; output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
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
    """A model's request to run a tool. `arguments` is text where it was no JSON object."""

    id: str
    name: str
    arguments: dict[str, Any] | str
    by_provider: bool = False

    @classmethod
    def read(cls, id: Any, name: Any, arguments: Any, by_provider: bool = False) -> "ToolRequest":
        value = parse(arguments) if isinstance(arguments, str) else arguments
        if arguments in (None, "") or value is None:  # How providers call a tool with no inputs.
            value = {}
        elif not isinstance(value, dict):
            value = arguments if isinstance(arguments, str) else compact(arguments)
        return cls(str(id or ""), str(name or ""), value, by_provider)

    @property
    def arguments_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else compact(self.arguments)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool returned. Text that holds a JSON object, array or null is read as that."""

    id: str
    name: str
    value: Any

    @classmethod
    def read(cls, id: Any, name: Any, value: Any) -> "ToolResult":
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
            value = value[0].get("text", value[0].get("json", value))
        if isinstance(value, str) and value.lstrip().startswith(("{", "[", "null")):
            value = value if (parsed := parse(value)) is NOT_JSON else parsed
        return cls(str(id or ""), str(name or ""), value)


@dataclass(frozen=True, slots=True)
class Message:
    """`role` is system, user, assistant or tool."""

    role: str
    text: str = ""
    asks: tuple[ToolRequest, ...] = ()
    results: tuple[ToolResult, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    asks: tuple[ToolRequest, ...] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    model: str = ""
    id: str = ""
    refused: bool = False
