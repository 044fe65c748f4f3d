"""Tell the protocol's own fields, which redaction must leave alone, from what people wrote.

A field is known by its position and not by its name alone. `reason` may be a finish reason, or an
error's words about a customer, and `name` may name a tool or a patient's document.
"""

import re
from enum import Enum
from typing import Any, NamedTuple

from agentic_test.dialects.json_access import Json, objs, text
from agentic_test.dialects.providers import known_providers

# The words and ids that most APIs have. Redacting them would break the next request. Each provider
# lists its own in addition.
_COMMON_FIELDS = frozenset(("id", "type", "role", "model", "object", "status", "format", "event"))
_MCP_FIELDS = (
    *("protocolVersion", "method", "type", "role", "mimeType", "resultType", "cacheScope"),
    *("level", "action", "mode", "stopReason", "server", "$schema", "$ref", "format"),
)
_MCP_USER_DATA = ("arguments", "structuredContent")
_WORD = re.compile(r"[a-z][a-z0-9_.]*")
_SPACE = re.compile(r"\s")
_BASE64 = re.compile(r"(?=.{24})(?:[\w+/-]+=*)", re.ASCII)
_TOOL_ITEM = re.compile(r"tool_use|_call|mcp_approval_request|function_result|^function$")


class Zone(Enum):
    """What kind of data an object holds."""

    # Messages, blocks and the like. Their protocol fields are left alone.
    STRUCTURE = 1
    # Anything else that a provider defines, and schemas. Every text in it is redacted.
    CONTENT = 2
    # Tool arguments and the like. Keys and numbers are redacted too.
    USER_DATA = 3
    # A message of MCP, outside its user data.
    MCP = 4


class Position(NamedTuple):
    """Where a value is: its zone, and the name of the field that it is under."""

    zone: Zone
    field: str = ""

    @property
    def is_user_data(self) -> bool:
        """Whether no field here belongs to the protocol."""
        return self.zone is Zone.USER_DATA

    def of_field(self, holder: Json, key: str) -> "Position":
        """The position of the object or list `holder[key]`, if `holder` is at this position."""
        if self.zone is Zone.MCP:
            return USER_DATA if key in _MCP_USER_DATA else Position(Zone.MCP, key)
        providers = known_providers()
        if isinstance(holder[key], list):
            user_data = key in providers.user_data_lists
        else:
            user_data = key in providers.user_data_fields or any(
                provider.holds_user_data(holder, key) for provider in providers.all
            )
        if user_data or self.is_user_data:
            return USER_DATA
        structure = self.zone is Zone.STRUCTURE and key in providers.structure_fields
        return Position(Zone.STRUCTURE if structure else Zone.CONTENT, key)

    def is_protocol(self, holder: Json, key: str, value: str) -> bool:
        """Whether the text `value` under `holder[key]` belongs to the protocol, or is binary."""
        if self.is_user_data:
            return False
        if self.zone is Zone.MCP:
            is_binary = key in ("data", "blob") and _BASE64.fullmatch(value)
            is_tool = key == "name" and ("inputSchema" in holder or "server" in holder)
            return bool(is_binary or is_tool) or (key in _MCP_FIELDS and not _SPACE.search(value))
        if may_be_binary(key) and holder.get("type") != "text" and _BASE64.fullmatch(value):
            return True
        if is_audio(holder, key):
            return True
        if self.zone is Zone.CONTENT:
            return key == "sha256" or (key == "type" and bool(_WORD.fullmatch(value)))
        providers = known_providers()
        if key == "name":
            named = self.field in providers.named_fields or _is_about_a_tool(holder)
        else:
            named = key in _COMMON_FIELDS or key == "sha256"
            named = named or bool(providers.protocol_field_pattern.fullmatch(key))
        return named and not _SPACE.search(value)


TOP_LEVEL = Position(Zone.STRUCTURE)
USER_DATA = Position(Zone.USER_DATA)
MCP_MESSAGE = Position(Zone.MCP)


def _is_about_a_tool(holder: Json) -> bool:
    is_result = holder.get("role") in ("tool", "function")
    return is_result or bool(_TOOL_ITEM.search(text(holder, "type")))


def is_audio(holder: Json, key: str) -> bool:
    """Whether `holder[key]` is a piece of streamed audio, under a name that text has too."""
    return key == "delta" and text(holder, "type").endswith("audio.delta")


def may_be_binary(key: str) -> bool:
    """Whether a field with this name can hold base64."""
    return key in known_providers().binary_fields


def drop_token_lists(value: Any) -> None:
    """Empty the lists of log probabilities in place. They repeat the text token by token."""
    for item in objs(value):
        for key, inner in item.items():
            if key in known_providers().token_list_fields:
                item[key] = [] if isinstance(inner, list) else None
            elif isinstance(inner, dict | list):
                drop_token_lists(inner)
