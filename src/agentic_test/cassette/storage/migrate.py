"""Bring what earlier releases stored into today's form. No other module knows their formats.

- Version 1 has no request headers and no short `?key=` values. It may hold an SDK's login, and a
  model call or an MCP session that `include=` recorded as plain HTTP.
- Version 2 has all of these stored properly, and `via` in some requests. But exchanges of version 1
  were copied into it unmarked, so its exchanges get the same allowances.
- In both, a reference counts exchanges backwards, and the result of a `cassette_function` has tags
  of its own for its types.
- The first release kept a suite's takes without a folder for the suite.
"""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from agentic_test.cassette.interactions import (
    Allowance,
    FunctionCall,
    HttpExchange,
    Interaction,
)
from agentic_test.dialects.routing import DIALECTS, UNREAD, asks_for_token
from agentic_test.files import safe_name


def drop_retired_keys(top: dict[str, Any]) -> None:
    """Remove from the JSON of an old file what today's schema would refuse."""
    if isinstance(exchanges := top.get("exchanges"), list):
        for exchange in exchanges:
            if isinstance(exchange, dict) and isinstance(exchange.get("request"), dict):
                exchange["request"].pop("via", None)


def locate(back: str, holder: int) -> int:
    """The number of the exchange that a reference of an old file leads to."""
    if not -holder <= int(back) < 0:
        raise IndexError(back)
    return holder + int(back)


def _typed_value(value: Any) -> Any:
    """The result of a `cassette_function` in the form of `tools.typed_values`."""
    if isinstance(value, list):
        return [_typed_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$model" in value:
        return {"$type": value["$model"], "$value": {"json": value.get("fields")}}
    if "$tuple" in value:
        return {"$type": "tuple", "$value": _typed_value(value["$tuple"])}
    if not isinstance(value := value.get("$dict", value), dict):
        raise ValueError('"$dict" must hold an object')
    fields = {key: _typed_value(inner) for key, inner in value.items()}
    if "$type" in fields or "$base64" in fields:  # These were plain keys then.
        return {"$type": "pairs", "$value": [list(pair) for pair in fields.items()]}
    return fields


def upgraded(interaction: Interaction) -> Interaction:
    """An interaction of an old file, with what it is allowed because of its age."""
    if isinstance(interaction, FunctionCall) and interaction.request.name == "function":
        return replace(interaction, result=_typed_value(interaction.result))
    if not isinstance(interaction, HttpExchange):
        return interaction
    request = interaction.request
    if DIALECTS[request.dialect].all_parameters_in_body:
        return interaction
    allows: list[Allowance] = ["any_parameters"]
    if request.is_service_call:
        allows.append("other_kind")
    path = urlsplit(request.url).path
    if request.dialect == UNREAD.name and asks_for_token(request.method, path, request.body):
        allows.append("unused")
    return replace(interaction, allows=tuple(allows))


def first_folder_of_takes(cassettes: Path, case: str) -> Path:
    """Where the first release put the takes of a case of a Python suite."""
    return cassettes / safe_name(case)
