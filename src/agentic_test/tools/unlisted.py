"""Find the watched functions that ran inside a recorded tool, and that its recording does not list.

Nothing watched them when it was recorded, so only its fingerprints show that they ran.
"""

from collections.abc import Iterable
from types import FunctionType

from agentic_test.cassette.interactions import ToolRun
from agentic_test.cassette.recorder import Recorder
from agentic_test.project.code import definitions_of
from agentic_test.project.settings import find_project
from agentic_test.project.sources import sources_of
from agentic_test.tools.fingerprint_facts import KIND, read_lines
from agentic_test.tools.nodes import NodeWatcher
from agentic_test.wire.tool_dispatch import ToolUse


def unlisted_in(
    recorder: Recorder, use: ToolUse, recording: ToolRun, functions: Iterable[FunctionType]
) -> set[str]:
    """The names of those among these functions and the nodes of the type "tool"."""
    watched = {function: {function.__name__} for function in functions}
    for named in (handler.named for handler in use.handlers if isinstance(handler, NodeWatcher)):
        for function, node in named.targets.names.items():
            if named.nodes[node].type == "tool":
                watched[function] = {function.__name__, node}
    listed = {use.name, *(call["name"] for call in recording.calls)}
    listed.update(alias for call in recording.calls for alias in call.get("aliases", ()))
    others = [function for function in watched if function.__name__ not in listed]
    if not (others and recording.code):
        return set()
    entry = recorder.lookup.stored_facts.get(KIND, {}).get(recording.code)
    ran = {one.place for one in read_lines(entry, "functions")}
    sources = sources_of((recorder.options.project or find_project()).root)
    names: set[str] = set()
    for function in others:
        file = (code := function.__code__).co_filename
        definitions = definitions_of(code) if sources.users_path(file) else ()
        if any(sources.fingerprint(file, one).place in ran for one in definitions):
            names |= watched[function]
    return names
