"""The cassettes of a run with frozen tools.

The branches are imported on first use, because most runs have none.
"""

from agentic_test.cassette.options import Options
from agentic_test.errors import SettingsError
from agentic_test.evals.agents.simulated_user import SimulatedUser
from agentic_test.evals.cases import EvalCase, Step
from agentic_test.evals.execution.options import AgentSpec, RunOptions
from agentic_test.evals.messages import Answer
from agentic_test.evals.takes import CaseTakes


def _frozen(options: Options) -> Options:
    return options.only_replaying("frozen tools", may_spend=True)


def _answers_pauses(step: Step) -> bool:
    if isinstance(step, SimulatedUser):
        return step.approve is not None
    return isinstance(step, Answer)


def for_setup(options: Options) -> Options:
    """The options of a cassette of set-up."""
    from agentic_test.branching.frozen import FrozenSetup

    return _frozen(options)._replace(
        branch=lambda recorder: FrozenSetup(recorder, has_left=True).attached()
    )


def for_case(case: EvalCase, agent: AgentSpec, takes: CaseTakes, run: RunOptions) -> RunOptions:
    """The options of a case's attempts. Raises SettingsError if a tool could run for real."""
    from agentic_test.branching.frozen import FrozenBranch, require_takes_covered

    if agent.kind == "url":
        raise SettingsError(
            f'The tools of the case "{case.name}" cannot be frozen: its agent is at a URL, where '
            "we cannot keep a tool from running. Give it as a Python object, or use the mode live."
        )
    options, mocked = _frozen(run.cassette), set(case.mocks)
    if agent.kind == "command":  # Nothing in another process is recorded or mocked.
        allowed = tuple(entry for entry in options.tools if entry.strip().startswith("!"))
        options, mocked = options._replace(tools=allowed), set()
    # A denied call has a result and no run, just like a tool that we cannot watch. Its take then
    # proves nothing, and only the check of each request as it is sent can tell.
    if not any(map(_answers_pauses, case.steps)):
        require_takes_covered(takes.own(), options, mocked)
    pool = takes.of_all_variants()
    return run.with_cassette(
        options._replace(
            branch=lambda recorder: FrozenBranch(recorder, pool, mocked, has_left=True).attached()
        )
    )
