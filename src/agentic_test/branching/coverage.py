"""Refuse to branch if a tool could then run for real with damaged or steered arguments."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from agentic_test.branching.recorded_tools import (
    RecordedTools,
    carries,
    listed_name,
    short_name,
    values_in,
)
from agentic_test.branching.steps import read_steps
from agentic_test.cassette.interactions import Interaction, RecordedRequest, ToolRun
from agentic_test.cassette.options import Options
from agentic_test.dialects.json_access import text
from agentic_test.errors import SettingsError
from agentic_test.tools.guard import offered_tools
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.tools.targets import (
    ToolSelection,
    find_import_path,
    find_imported,
)
from agentic_test.tools.typed_values import is_of_a_library
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.wire import scope
from agentic_test.wire.tool_dispatch import Reach

# The tools that libraries without a hook of ours add to carry the answer, each with its library.
_OUTPUT = {
    "final_answer": "smolagents",
    "json_tool_call": "litellm",
    "set_model_response": "google.adk",
}
# How openai-agents and LangGraph's libraries describe a tool that only hands off.
_HAND_OFF = re.compile(r"Handoff to the .* agent to handle the request\.|Ask agent '.*' for help")


def offered_in(requests: Iterable[RecordedRequest]) -> list[str]:
    """The tools that some requests offer, apart from those that only act inside the provider."""
    names = (name for one in requests for name in offered_tools(one.route.dialect, one.body.fields))
    return list(dict.fromkeys(names))


def _names_of(import_path: str) -> Iterator[str]:
    """The name of a function, and that of the tool which a decorator has made of it."""
    yield short_name(import_path)
    if isinstance(name := getattr(find_imported(import_path), "name", None), str):
        yield name


def _import_path(name: str, beside: Iterable[str] = ()) -> str | None:
    """The project's function with a tool's name, or the tool that a decorator has made of one."""
    if found := find_import_path(name, beside):
        return found
    for module_name, module in sys.modules.copy().items():
        tool = getattr(module, "__dict__", {}).get(name)
        if tool is None or is_of_a_library(module_name):
            continue
        if getattr(tool, "name", None) == name and hasattr(tool, "description"):
            return f"{module_name}:{name}"
    return None


def _nodes_and_mocks(
    mocked: Collection[str], options: Options, reach: Mapping[str, Reach] | None
) -> tuple[dict[str, str], set[str], set[str]]:
    """The nodes' targets, all names of the mocks that apply, and the mocks that nothing reaches."""
    nodes = {}
    if options.project and options.project.table:
        nodes = dict(options.project.settings.nodes)
    names, by_name = set(mocked), set[str]()
    for watcher in scope.inherited():
        if isinstance(watcher, NodeWatcher):
            names.update(watcher.mocks)
            by_name |= watcher.named.tool_names & watcher.mocks.keys()
            nodes |= watcher.named.nodes
    idle = {name for name in by_name if reach is not None and reach.get(name) != "watched"}
    targets = {name: node.target for name, node in nodes.items() if node.target}
    paths = [path for name in names if ":" in (path := targets.get(name, name))]
    return targets, (names - idle).union(*map(_names_of, paths)), idle


def _is_whole_call(run: Interaction, call: ToolCall, named: Collection[str]) -> bool:
    """Whether a named function took a tool's arguments and gave its result, as no helper does."""
    if not isinstance(run, ToolRun) or short_name(run.request.name) not in named:
        return False
    given = run.request.body.fields
    # A function with the tool's name is the tool, unless this is a dispatcher, told that name.
    if _import_path(call.name) and not carries(given, call.name):
        return False
    if not carries(given, call.arguments):
        return False
    if run.ending != "returned":
        return carries(given, call.name)
    gave_result = carries(run.result, call.result) or str(run.result) == call.result
    return gave_result and any(values_in(run.result)) and any(values_in(call.result))


def _behind_another_name(
    recorded: RecordedTools, recordings: Sequence[Interaction], named: Collection[str]
) -> set[str]:
    """The tools of which each answered call in the recording was that of a named function."""
    is_whole: dict[str, bool] = {}
    for step in recorded.steps:
        runs = [recordings[number] for number in recorded.after(step)]
        others = [r for r in runs if getattr(r.request, "name", "") not in recorded.asked]
        for call in step.calls:
            if call.has_result and is_whole.get(call.name, True):
                is_whole[call.name] = any(_is_whole_call(run, call, named) for run in others)
    return {name for name in is_whole if is_whole[name]}


def _may_do_no_work(name: str, recorded: RecordedTools) -> bool:
    """Whether a framework might say of a tool, once it runs, that it only ends or hands off."""
    calls = [call for step in recorded.steps for call in step.calls if call.name == name]
    if not calls:
        return name.startswith(("final_result", "transfer_to_")) or not name.islower()
    results = [call.result for call in calls if call.has_result]
    return len(results) < len(calls) or any(
        isinstance(result, dict) and list(result) == ["assistant"] for result in results
    )


def _is_own_loop(recorded: RecordedTools, expected: Iterable[str], named: Collection[str]) -> bool:
    """Whether the recording shows tools that ran, and none that a framework dispatched."""
    if recorded.mcp_names:
        return False
    if any(run.call_id or short_name(run.request.name) not in named for run in recorded.runs):
        return False
    ran = {call.name for step in recorded.steps for call in step.calls if call.has_result}
    return bool(recorded.runs) or not ran.isdisjoint(expected)


def require_covered(
    requests: Sequence[RecordedRequest],
    options: Options,
    mocked: Collection[str] = (),
    recordings: Sequence[Interaction] = (),
    reach: Mapping[str, Reach] | None = None,
) -> None:
    """Raise unless each tool that the requests offer is recorded, mocked, or allowed by its name.

    `reach` is what the frameworks have said of the tools of a run. Without it this only refuses
    early what no run could clear, and each request must be checked again when it is sent.
    """
    chosen, to_run = ToolSelection(options.tools), ToolSelection(options.run_tools)
    named = {name for path in chosen.import_paths + to_run.import_paths for name in _names_of(path)}
    targets, mocks, idle = _nodes_and_mocks(mocked, options, reach)
    names = [
        name
        for name in offered_in(requests)
        if not (name in named | mocks or chosen.excludes(name) or to_run.matches(name))
    ]
    if not names:
        return
    recorded = RecordedTools(read_steps(recordings), recordings)
    sent = {
        (text(tool, "name"), text(tool, "description"))
        for request in requests
        for tool in request.route.dialect.tools(request.body.fields)
    }
    foreign = [name for name in names if not find_import_path(name)]
    exempt = _behind_another_name(recorded, recordings, named)
    exempt.update(name for name, target in targets.items() if short_name(target) in named)
    exempt.update(name for name, said in sent if name in foreign and _HAND_OFF.match(said))
    exempt.update(name for name in foreign if _OUTPUT.get(name) in sys.modules)
    if options.mcp or options.include:
        exempt.update(name for name in foreign if listed_name(name, recorded.mcp_names))
        # The server's own module may be imported here, and then its tools have namesakes.
        listed = {(text(one, "name"), text(one, "description")) for one in recorded.of_mcp}
        exempt.update(name for name, _ in sent & listed)
    by_glob = [name for name in names if name not in exempt and chosen.matches(name)]
    if reach is not None:
        exempt.update(name for name in names if reach.get(name) == "exempt")
        exempt.update(name for name in by_glob if reach.get(name) == "watched")
    else:
        exempt.update(name for name in foreign if _may_do_no_work(name, recorded))
        if not _is_own_loop(recorded, by_glob, named):
            exempt.update(by_glob)
    if not (names := [name for name in names if name not in exempt]):
        return
    entries = {name: targets.get(name) or _import_path(name, chosen.import_paths) for name in names}
    entries |= {n: n for n in names if not entries[n] and reach and reach.get(n) == "watched"}
    notes = [_refusal(entries)]
    if unknown := [name for name in names if not entries[name]]:
        others = sorted(set(targets.values()) - set(entries.values())) or ["module:function"]
        notes.append(
            f"We know no function named {', '.join(unknown)}. To record one of another name, add "
            f"it to tools, as in {json.dumps(others)[1:-1]}, and allow the tool that only calls it."
        )
    if unreached := [name for name in names if name in by_glob]:
        notes.append(
            f"A pattern cannot choose {', '.join(unreached)}, which no known framework runs."
        )
    for name in names:
        if name in idle:
            notes.append(
                f"The tool {name} would run without its mock, because no framework that we know "
                f"runs it. Give its function as the target of [tool.agentic-test.nodes.{name}]."
            )
        elif (function := recorded.functions.get(name)) in named:
            notes.append(f'If {function} does all the work of {name}, "!{name}" is safe.')
    raise SettingsError(" ".join(notes))


def _refusal(entries: Mapping[str, str | None]) -> str:
    """`entries` has, for each tool, what records it in `tools=`, if that is known."""
    subject, pronoun = f"The tool {', '.join(entries)}", "it"
    if len(entries) > 1:
        subject, pronoun = f"The tools {', '.join(entries)}", "them"
    record = f"Record {pronoun}"
    if tools := list(filter(None, entries.values())):
        record += f" with tools={json.dumps(tools)}"
    allowed = json.dumps([f"!{name}" for name in entries])[1:-1]
    return (
        f"{subject} would run for real, many times and with arguments that you did not choose. "
        f"{record}, mock {pronoun}, or allow {pronoun} with {allowed} in tools."
    )
