"""Tell the protocol's own fields, which redaction must leave alone, from what people wrote."""

import re
from typing import Any

from agentic_test.dialects.json_access import Json

# The protocol's own words, ids and signatures. Redacting them would break the next request.
_PROTOCOL = re.compile(
    r"(?:\w+_)?(?:id|type|signature|reason|fingerprint)|[a-z]\w*(?:Id|Type|Signature|Reason)"
    r"|role|model|modelVersion|object|status|format|event|encrypted_\w+|redactedContent"
    r"|anthropic_version|service_tier|createTime|created_at|obfuscation|sha256"
)
_USER_IDS = ("user_id", "userId")
# Beneath these keys, an object is the user's data, and its `id` or `type` is like any field.
USER_DATA = (
    *("args", "arguments", "input", "json", "metadata", "labels", "requestMetadata"),
    *("documents", "variables"),
)
BINARY_KEYS = ("data", "bytes", "b64_json", "embedding", "file_data", "images", "result")
_BASE64 = re.compile(r"(?=.{24})(?:[\w+/-]+=*)", re.ASCII)


def is_protocol(holder: Json, key: str) -> bool:
    if key == "name":  # A tool's name, unless it is that of a person who speaks.
        return holder.get("role") not in ("user", "system", "assistant", "developer")
    return key not in _USER_IDS and bool(_PROTOCOL.fullmatch(key))


def is_binary(holder: Json, key: str, value: str) -> bool:
    return key in BINARY_KEYS and holder.get("type") != "text" and bool(_BASE64.fullmatch(value))


def drop_token_lists(value: Any) -> None:
    """Log probabilities spell the text out again, token by token."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            for key, inner in item.items():
                if key in ("logprobs", "logprobsResult"):
                    item[key] = [] if isinstance(inner, list) else None
                elif isinstance(inner, dict | list):
                    drop_token_lists(inner)
