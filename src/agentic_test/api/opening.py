"""Open a cassette together with the handlers that its options ask for.

Those are imported only if they are asked for.
"""

from contextlib import ExitStack

from agentic_test.cassette.recorder import Recorder
from agentic_test.project.mode_names import CassetteMode


def opened(recorder: Recorder, *, ambient: bool = True) -> Recorder:
    """Start intercepting for a recorder, until its `finish`. `ambient` is as in `Recorder.open`."""
    options = recorder.options
    if not (options.tools or options.mcp or options.include or options.subprocesses):
        return recorder.open(ambient=ambient)
    # They are attached first, so that a worker which borrows the recorder's scope gets them too.
    with ExitStack() as beside:
        tools = route_forks = None
        if options.tools or options.mcp:
            from agentic_test.tools.recording import ToolRecorder

            tools = beside.enter_context(ToolRecorder(recorder).attached())
        if (options.mcp or options.include) and recorder.mode is not CassetteMode.LIVE:
            from agentic_test.tools.mcp.recording import McpRecorder

            beside.enter_context(McpRecorder(recorder).attached())
        if options.subprocesses:
            from agentic_test.api.children import proxying_children

            route_forks = beside.enter_context(proxying_children(recorder))
        recorder.open(ambient=ambient).keep_while_open(beside.pop_all())
    try:
        if route_forks:
            route_forks()
        if tools:  # Their modules may call a model, or need a key, when they are imported.
            recorder.keep_while_open(tools.taking_over_functions())
    except BaseException:
        recorder.finish(succeeded=False, raise_error=False)
        raise
    return recorder
