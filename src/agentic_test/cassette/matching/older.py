"""Reduce a call of a tool, a function or an MCP server to what an older recording holds of it.

An older recording left out an argument that held an object, and had only the name of an object
inside a list or a dict. It had no class names, and it did hold the fields that a model excludes.
Of an MCP server it had only the label, and of a client's reply only the answer.
"""

from typing import Any

from msgspec.structs import replace

from agentic_test.cassette.interactions import Invocation
from agentic_test.wire.bodies import JsonBody

# In arguments: the key for the name of an object's class, and what stands for a private value.
CLASS, EXCLUDED = "$class", "<excluded>"
# An MCP request has one of these beside the label of its server.
SERVER_SCRIPT, SERVER_QUERY = "server_script", "server_query"


def holds(value: Any, key: str) -> bool:
    """Whether a JSON value has this key at any depth."""
    if isinstance(value, dict):
        return key in value or any(holds(inner, key) for inner in value.values())
    return isinstance(value, list) and any(holds(inner, key) for inner in value)


def has_only_label(request: Invocation) -> bool:
    """Whether an MCP request knows its server by the label alone."""
    return request.body.fields.keys().isdisjoint((SERVER_SCRIPT, SERVER_QUERY))


def _was_left_out(name: str, value: Any) -> bool:
    return holds(value, CLASS) or (name in ("ctx", "context") and value is None)


def _reduced(actual: Any, stored: Any) -> Any:
    if actual == EXCLUDED:
        return stored
    if isinstance(actual, list) and isinstance(stored, list) and len(actual) == len(stored):
        return list(map(_reduced, actual, stored))
    if not isinstance(actual, dict):
        return actual
    if CLASS in actual and stored == f"<{actual[CLASS]}>":
        return stored
    if not isinstance(stored, dict):
        return actual
    if CLASS in actual:
        names = {name.lstrip("_"): name for name in stored if name not in actual}
        actual = {names.get(key, key): inner for key, inner in actual.items() if key != CLASS}
    return {key: _reduced(inner, stored.get(key)) for key, inner in actual.items()}


def as_recorded_in(stored: Invocation, request: Invocation) -> Invocation:
    """The request without what the stored one lacks because of its age."""
    ours, fields = stored.body.fields, request.body.fields
    if request.method == "MCP":
        if not has_only_label(stored):
            return request
        fields = {k: v for k, v in fields.items() if k not in (SERVER_SCRIPT, SERVER_QUERY)}
        if request.name.startswith("reply to "):
            fields = {k: v for k, v in fields.items() if k in ("server", "result", "error")}
    elif holds(ours, CLASS):
        return request
    else:
        kept = {k: v for k, v in fields.items() if k in ours or not _was_left_out(k, v)}
        fields = _reduced(kept, ours)
    if fields == request.body.fields:
        return request
    return replace(request, body=JsonBody(fields))
