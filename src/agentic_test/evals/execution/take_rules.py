"""What an attempt's take may replay, and why it is stale."""

import sys
from collections.abc import Callable

from agentic_test.cassette.options import Options
from agentic_test.errors import (
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    CassetteNotExhaustedError,
)
from agentic_test.evals.results.records import DifferenceRecord
from agentic_test.project.settings import Project
from agentic_test.tools.targets import ToolSelection, functions_in


def without_agent_as_tool(options: Options, agent: object, project: Project) -> Options:
    """The agent under test is never replayed, even if `tools` names its function."""
    if not (options.tools and (functions := set(functions_in(agent)))):
        return options
    paths = ToolSelection(options.tools).import_paths
    # A module that is not yet imported may need the take, and does not hold the agent.
    paths = [path for path in paths if path.partition(":")[0] in sys.modules]
    own = {path for path in paths if functions.intersection(functions_in(project.load(path)))}
    tools = tuple(entry for entry in options.tools if entry.strip() not in own)
    if own and all(entry.startswith("!") for entry in tools):
        tools = ()  # Exclusions alone would choose every other tool.
    return options._replace(tools=tools)


def cause_of(problem: CassetteError | None) -> str | None:
    """Why a take is stale, in a few words that attempts with the same problem share."""
    if isinstance(problem, CassetteMismatchError):
        return problem.cause or None
    if isinstance(problem, CassetteMissingError):
        return "there is no take"
    if isinstance(problem, CassetteNotExhaustedError):
        return "fewer calls were made than were recorded"
    return None


def differences_of(
    problem: CassetteError | None, redact: Callable[[str], str]
) -> list[DifferenceRecord]:
    """Where a request differs from its take. The texts are redacted, compared, and then cut."""
    if not isinstance(problem, CassetteMismatchError):
        return []
    from agentic_test.project.edits import digest_of
    from agentic_test.project.word_diff import shortened

    found = []
    for path, old, new in problem.texts:
        parts = list(shortened(redact(old), redact(new)))
        found.append(DifferenceRecord(path=redact(path), digest=digest_of(parts), parts=parts))
    return found
