"""Match a conversation's tool calls with their results, and with the spans of the tools."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentic_test.dialects.conversation import ToolRequest
from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.openai.chat import read_tool_requests
from agentic_test.trace.importers.calls import LoggedCall
from agentic_test.trace.importers.exports import Span
from agentic_test.trace.importers.spans import first_text, parsed

# Other names are labels, such as google-adk's "(merged tools)". The group is without a namespace.
_TOOL_NAME = re.compile(r"(?:[\w-]+[.:/])*([\w-]+)")
# A tool call, if we know it, and the message with its result.
_Pair = tuple[ToolRequest | None, Json]
# The calls of the latest replies that had any.
_Rounds = deque[Sequence[ToolRequest]]
_MAX_ROUNDS = 50


class ToolRun(NamedTuple):
    """What the span of a tool says. `given` holds its arguments, in a form of the framework's."""

    start: int
    name: str
    call_id: str
    given: Any
    failed: bool


def _short(name: str) -> str:
    found = _TOOL_NAME.fullmatch(name)
    return found[1] if found else ""


def read_tool_run(span: Span) -> ToolRun | None:
    """The run of a tool, if the span reports one."""
    attributes = span.attributes
    name = _short(first_text(attributes, "gen_ai.tool.name", "tool.name"))
    if not name:
        return None
    return ToolRun(
        span.start,
        name,
        first_text(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id"),
        attributes.get("gen_ai.tool.call.arguments", attributes.get("input.value")),
        span.failed or "error.type" in attributes,
    )


def _last_round(sent: Sequence[Json]) -> tuple[list[ToolRequest], list[Json]]:
    """The results after the model's last turn in a history, and the calls that they answer."""
    asks: list[ToolRequest] = []
    results: list[Json] = []
    in_turn = False
    for message in reversed(sent):
        if message["role"] == "assistant":
            if not results:
                break
            in_turn = True
            asks[:0] = (ask for ask in read_tool_requests(message) if not ask.by_provider)
        elif in_turn:
            break
        elif message["role"] == "tool":
            results.insert(0, message)
    return asks, results


def _pairs(asks: Sequence[ToolRequest], results: list[Json], rounds: _Rounds) -> list[_Pair]:
    """Each result with its call, which is one of `asks` in the history and in one of `rounds`.

    An instrumentation may lose or make up ids in any of the three places. Then the order tells, and
    the result gets the id that the call has in its reply.
    """
    ids = [text(result, "tool_call_id") for result in results]
    # With a history that the provider keeps, only the result's id is in the request.
    by_id = {ask.id: ask for earlier in rounds for ask in earlier if ask.id}
    shape = [(ask.name, ask.arguments) for ask in asks]
    same = (one for one in reversed(rounds) if [(a.name, a.arguments) for a in one] == shape)
    replied = asks
    if not {ask.id for ask in asks} <= by_id.keys():
        replied = next(same, asks)
    if len(asks) == len(results) and not ({*ids} == {a.id for a in replied} <= by_id.keys()):
        order = list(range(len(asks)))
        if all(ids) and sorted(ids) == sorted(known := [ask.id for ask in asks]):
            order = list(map(known.index, ids))
        pairs = list(zip(order, results, strict=True))
        if all(text(result, "name") in ("", asks[n].name) for n, result in pairs):
            for n, result in pairs:
                result |= {"tool_call_id": replied[n].id or asks[n].id, "name": asks[n].name}
            return [(asks[n], result) for n, result in pairs]
    by_id |= {ask.id: ask for ask in asks if ask.id}
    return [(by_id.get(id), result) for id, result in zip(ids, results, strict=True)]


def _values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        for inner in value.values():
            yield from _values(inner)


def _results_of(run: ToolRun, pairs: Sequence[_Pair]) -> list[Json]:
    """The results that may be this run's: by its id, or else its arguments, or else its name."""
    if by_id := [
        result for _, result in pairs if run.call_id and result["tool_call_id"] == run.call_id
    ]:
        return by_id
    named = [(ask, result) for ask, result in pairs if ask and _short(ask.name) == run.name]
    given = list(_values(parsed(run.given)))

    def fits(arguments: Any) -> bool:  # LangChain gives a single argument by itself.
        is_alone = isinstance(arguments, dict) and list(map(str, arguments.values())) == [run.given]
        return is_alone or arguments in given

    return [result for ask, result in named if fits(ask.arguments)] or [r for _, r in named]


def account_for_tools(calls: Sequence[tuple[int, LoggedCall]], runs: Sequence[ToolRun]) -> None:
    """Mark the results of tools that failed, and doubt a conversation that lacks a tool call.

    Each call comes with the time at which it began.
    """
    rounds: _Rounds = deque(maxlen=_MAX_ROUNDS)
    asked: set[str] = set()
    failures = [run for run in runs if run.failed]
    for start, call in calls:
        asks, results = _last_round(call.sent or [])
        pairs = _pairs(asks, results, rounds) if results else []
        for run in list(failures):
            if run.start <= start and (failed := _results_of(run, pairs)):
                failures.remove(run)
                for result in failed:
                    result["is_error"] = True
        # A request that ends in tool results shows that a call before it asked for them.
        if call.sent and call.sent[-1]["role"] == "tool":
            names = {_short(ask.name) for ask in asks} or {text(results[-1], "tool_call_id")}
            if not names <= asked and not call.missing_content:
                call.missing_content = "the export lacks the call that asked for a tool"
        if own := [ask for ask in call.asks if not ask.by_provider]:
            rounds.append(own)
        asked |= {key for ask in call.asks for key in (ask.id, _short(ask.name))}
    if not runs:
        return
    offered = {_short(text(tool, "function", "name")) for _, call in calls for tool in call.tools}
    for run in runs:
        # The application may run a tool of its own, which no model knows.
        is_for_model = run.call_id or run.name in offered
        if is_for_model and asked.isdisjoint({run.name, run.call_id} - {""}):
            last = calls[-1][1]
            last.missing_content = (
                last.missing_content
                or f"{run.name} ran, and the export lacks the call that asked for it"
            )
