"""Read the runs of tools in a cassette, as the hooks reported them when it was recorded."""

from collections.abc import Iterable

from agentic_test.cassette.interactions import HttpExchange, Interaction, McpCall, ToolRun
from agentic_test.dialects.json_access import obj, text
from agentic_test.tools.known import without_classes
from agentic_test.tools.typed_values import TYPE, VALUE, without_types
from agentic_test.trace.tool_calls import Run, ToolLog, is_same_call


def _of_tool(stored: ToolRun) -> Run:
    # A key in brackets, such as "(resumed with)", is no argument.
    fields = stored.request.body.fields.items()
    given = without_classes({key: value for key, value in fields if not key.startswith("(")})
    name = stored.request.name
    if stored.source.endswith(f":{name}"):  # It is a function's path, which may have a class.
        name = name.rpartition(".")[2]
    run = Run(name, given, stored.call_id, not stored.call_id, given=given, ending=stored.ending)
    if stored.before_pause:  # pydantic-ai's pause is stored as the error that it is.
        run.ending, run.before_pause = "paused", stored.before_pause
    elif stored.ending == "returned":
        run.result = without_types(stored.result)
    elif stored.ending == "raised":
        kind = text(stored.result, TYPE).replace(":", ".").rpartition(".")[2]
        run.result = f"{kind}: {text(stored.result, VALUE, 'message')}"
    return run


def _of_mcp(stored: McpCall) -> Run:
    fields = stored.request.body.fields
    given = obj(fields, "arguments")
    run = Run(text(fields, "name"), given, given=given, is_mcp=True)
    for message in stored.messages:
        if message.get("error"):
            run.ending, run.result = "raised", text(message, "error", "message")
        elif "result" in message:
            run.ending, run.result = "returned", message["result"]
    return run


def log_of(interactions: Iterable[Interaction]) -> ToolLog:
    """The log of the tools that ran among these interactions."""
    log, after = ToolLog(), 0
    log.is_in_order = False
    # The tools since the last model call. One that runs in replay may have made an MCP call.
    tools: list[Run] = []
    for item in interactions:
        if isinstance(item, HttpExchange) and not item.purpose:
            after, tools = after + 1, []
        elif isinstance(item, ToolRun):
            tools.append(run := _of_tool(item))
            run.after, run.is_agents = after, not item.purpose
            log.add(run)
            log.add_inside(run, item.calls)
        elif isinstance(item, McpCall) and item.request.name.startswith("tools/call "):
            run = _of_mcp(item)
            run.after, run.is_agents = after, not item.purpose
            if outer := next((one for one in tools if is_same_call(one, run)), None):
                tools.remove(outer)
            else:
                log.add(run)
    return log
