"""Set up a run of pytest or of the command."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import check_stale_flag, resolve_mode
from agentic_test.project.run import Run, running
from agentic_test.project.settings import Project


@contextmanager
def whole_run(
    flag: str | None,
    project: Project,
    stale_flag: str = "",
    *,
    rerun_tools: bool = False,
    is_ours: Callable[[], bool] = lambda: True,
) -> Iterator[bool]:
    """Set up a run of pytest or of the command: apply its mode flag and load the plugins.

    A run that only replays gets its placeholder keys now, before any import needs them,
    unless `is_ours` says that the project does not use us. It yields whether it has got them.
    `stale_flag` is the name of the flag that allows stale answers, if that was given.
    """
    with ExitStack() as stack:
        stack.enter_context(
            running(Run(CassetteMode(flag) if flag else None, stale_flag, rerun_tools))
        )
        if stale_flag:
            check_stale_flag(stale_flag)
        has_placeholders = resolve_mode(None, project).mode is CassetteMode.REPLAY and is_ours()
        if has_placeholders:
            # Not at the top: every pytest run imports this module, and most never need it.
            from agentic_test.dialects.placeholders import placeholders_for_run

            stack.enter_context(placeholders_for_run(project.placeholder_env))
            if project.load_plugins():
                stack.enter_context(placeholders_for_run())  # A plugin may have added a provider.
        else:
            project.load_plugins()
        yield has_placeholders
