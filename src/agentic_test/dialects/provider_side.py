"""What a request leaves to the provider: state that it keeps, and tools that it runs.

Gateways pass one provider's fields through another's API, so these rules are for all dialects.
"""

import re

from agentic_test.dialects.json_access import Json, obj, objs, text

_STATE_FIELDS = ("conversation", "conversation_id", "container", "cachedContent", "background")
_TOOL_FIELDS = re.compile(r"mcp_servers|connectors|plugins|data_?[sS]ources|(.*_)?search(_.*)?")
# The objects in a request that may have a list of tools of their own.
_NESTED = ("toolConfig", "additionalModelRequestFields")
_CHOICES = ("tool_choice", "toolChoice")
# The start of the types of the tools that the application runs.
_OWN_TOOL = re.compile(
    r"function|custom|namespace|toolSpec|cachePoint|computer|local_shell|apply_patch"
    r"|(bash|text_editor|memory)_\d"
)


def _stored_part(item: Json) -> str | None:
    if item.get("type") == "item_reference":
        return "a stored item"
    for block in objs(item, "content") + objs(item, "parts"):
        holders = (block, obj(block, "file"), obj(block, "source"))
        uri = text(block, "fileData", "fileUri") or text(block, "fileData", "file_uri")
        if any(holder.get("file_id") for holder in holders) or "/files/" in uri:
            return "an uploaded file"
    return None


def stored_state(request: Json, history_field: str) -> str | None:
    """What a request refers to by an id, if anything."""
    if name := next((name for name in _STATE_FIELDS if request.get(name)), None):
        return name
    if obj(request, "prompt").get("id"):
        return "a stored prompt"
    return next(filter(None, map(_stored_part, objs(request, history_field))), None)


def _own_part(tool: Json, removed: list[str]) -> Json:
    """As much of a tool's definition as the application runs."""
    kind = text(tool, "type")
    if not kind and "name" not in tool:  # Each key is a kind of tool.
        removed += [key for key in tool if not _OWN_TOOL.match(key)]
        return {key: value for key, value in tool.items() if _OWN_TOOL.match(key)}
    is_local = text(tool, "environment", "type") == "local" or tool.get("execution") == "client"
    if not kind or is_local or _OWN_TOOL.match(kind):
        return _with_own_tools(tool, removed)
    removed.append(text(tool, "name") or kind)
    return {}


def _with_own_tools(holder: Json, removed: list[str]) -> Json:
    if not objs(holder, "tools"):
        return holder
    return holder | {
        "tools": [own for t in objs(holder, "tools") if (own := _own_part(t, removed))]
    }


def _without_tools(holder: Json, removed: list[str]) -> Json:
    fields = [name for name in holder if _TOOL_FIELDS.fullmatch(name)]
    removed.extend(fields)
    before = len(removed)
    holder = _with_own_tools({k: v for k, v in holder.items() if k not in fields}, removed)
    if len(removed) == before:
        return holder
    if not holder["tools"]:
        about_tools = ("tools", "parallel_tool_calls", *_CHOICES)
        return {key: value for key, value in holder.items() if key not in about_tools}
    # The request must not insist on a tool that is gone.
    gone = [k for k in _CHOICES if any(f"'{name}'" in str(holder.get(k)) for name in removed)]
    return {key: value for key, value in holder.items() if key not in gone}


def without_tools(request: Json, history_field: str) -> tuple[Json, list[str]]:
    """The request without the tools that the provider would run, and their names."""
    removed: list[str] = []
    request = _without_tools(request, removed)
    for name in _NESTED:
        if (inner := obj(request, name)) and (kept := _without_tools(inner, removed)) != inner:
            request = {k: kept if k == name else v for k, v in request.items() if kept or k != name}
    if isinstance(history := request.get(history_field), list):
        # An item of the history may add tools. What an MCP server once listed is only a record.
        request[history_field] = [
            item if text(item, "type") == "mcp_list_tools" else _with_own_tools(item, removed)
            for item in history
        ]
    return request, removed
