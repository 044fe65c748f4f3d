"""Tell the protocol's own fields, which redaction must leave alone, from what people wrote."""

import re
from typing import Any

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.providers import known_providers

# The words, ids and signatures that most APIs have. Redacting them would break the next request.
# Each provider lists its own in addition.
_COMMON_PROTOCOL_FIELD = re.compile(
    r"(?:\w+_)?(?:id|type|signature|reason|fingerprint)|[a-z]\w*(?:Id|Type|Signature|Reason)"
    r"|role|model|object|status|format|event|sha256"
)
_USER_IDS = ("user_id", "userId")
_BASE64 = re.compile(r"(?=.{24})(?:[\w+/-]+=*)", re.ASCII)


def is_protocol(holder: Json, key: str) -> bool:
    """Whether `holder[key]` belongs to the protocol."""
    if key == "name":  # It is a tool's name, unless it names the speaker of a message.
        return holder.get("role") not in ("user", "system", "assistant", "developer")
    patterns = _COMMON_PROTOCOL_FIELD, known_providers().protocol_field_pattern
    return key not in _USER_IDS and any(pattern.fullmatch(key) for pattern in patterns)


def holds_user_data(holder: Json, key: str) -> bool:
    """Whether `holder[key]` is the user's data, in which no field belongs to the protocol."""
    providers = known_providers()
    return key in providers.user_data_fields or any(
        provider.holds_user_data(holder, key) for provider in providers.all
    )


def list_holds_user_data(key: str) -> bool:
    """Whether the items of the list under this key are the user's data."""
    return key in known_providers().user_data_lists


def may_be_binary(key: str) -> bool:
    """Whether a field with this name can hold base64."""
    return key in known_providers().binary_fields


def is_binary(holder: Json, key: str, value: str) -> bool:
    """Whether `holder[key]` is binary data in base64."""
    return may_be_binary(key) and holder.get("type") != "text" and bool(_BASE64.fullmatch(value))


def drop_token_lists(value: Any) -> None:
    """Empty the lists of log probabilities in place. They repeat the text token by token."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            for key, inner in item.items():
                if key in known_providers().token_list_fields:
                    item[key] = [] if isinstance(inner, list) else None
                elif isinstance(inner, dict | list):
                    drop_token_lists(inner)
