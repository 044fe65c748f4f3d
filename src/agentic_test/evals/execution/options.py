"""What the attempts of a run are given: the agent, and the options that they share."""

import asyncio
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from agentic_test.cassette.options import Arguments, Options, resolve_options
from agentic_test.errors import SettingsError
from agentic_test.evals.agents.remote import CommandAgent
from agentic_test.evals.budget import Budget
from agentic_test.evals.execution.variants import ModelChoice
from agentic_test.project.settings import Project
from agentic_test.tools.nodes import NodeSet
from agentic_test.trace.ledger import Ledger


@dataclass(frozen=True)
class AgentSpec:
    """The agent under test. With `is_factory`, `target` makes a new one for each attempt.

    `deps` builds its dependencies from a case's `vars`. With a `model`, it asks that model instead.
    """

    target: Any
    handoff_tools: Sequence[str] = ()
    deps: Any = None
    is_factory: bool = False
    model: ModelChoice | None = None

    @property
    def kind(self) -> Literal["python", "url", "command"]:
        if isinstance(self.target, str):
            return "url"
        return "command" if isinstance(self.target, CommandAgent) else "python"


@dataclass(frozen=True)
class RunOptions:
    """The options of one run, from a suite's arguments or the command's flags.

    `cassette` and `nodes` are resolved from the settings once, when they are first read. They may
    import the user's code, and an eval file's agent must be imported first, under its cassette.
    """

    project: Project
    arguments: Arguments = field(default_factory=lambda: Arguments())
    # The command that updates a stale take. By default it is the running test or script.
    remedy: str | None = None
    concurrency: int = 1
    timeout: float | None = None
    budget: Budget = field(default_factory=Budget)
    # None stands for the setting.
    retries: int | None = None
    # No further call is made once live calls have cost this many US dollars.
    max_cost: float | None = None
    # These three override what a case says.
    repeats: int | None = None
    min_pass_rate: float | None = None
    strict_mocks: bool = False
    # Whether some of the cases that share the set-up may be left out.
    is_partial: bool = True
    # A large run of the command would otherwise keep every request in memory.
    keeps_traces: bool = True
    loop: asyncio.AbstractEventLoop | None = None
    # Whether the model is live, and only takes and mocks answer the tools.
    frozen_tools: bool = False

    def __post_init__(self) -> None:
        limits = self.repeats, self.concurrency, self.timeout
        if any(limit is not None and limit <= 0 for limit in limits):
            raise ValueError("repeat, concurrency and timeout must be greater than 0.")
        if (self.retries or 0) < 0 or not (self.max_cost is None or self.max_cost > 0):
            raise ValueError("retries must be 0 or more, and max_cost greater than 0.")
        for name in ("mode", "faults"):
            if self.frozen_tools and self.arguments.get(name):
                raise SettingsError(
                    f"frozen_tools=True calls the model live and records nothing, so it cannot go "
                    f"with {name}=. Give one of the two."
                )

    @cached_property
    def cassette(self) -> Options:
        """The options of every take."""
        return resolve_options(self.arguments, self.project)._replace(remedy=self.remedy)

    @cached_property
    def nodes(self) -> NodeSet:
        """The nodes that the settings name."""
        return NodeSet(self.project)

    @cached_property
    def ledger(self) -> Ledger:
        """What the run spends, from its set-up on."""
        return Ledger(self.max_cost)

    def with_cassette(self, cassette: Options) -> "RunOptions":
        """The options of the same run, with its ledger, for an attempt whose take differs."""
        _ = self.nodes, self.ledger
        changed = copy.copy(self)
        vars(changed)["cassette"] = cassette
        return changed

    def resolve(self) -> None:
        """Resolve `cassette` and `nodes` now, in this thread. Raises if a setting is wrong."""
        _ = self.cassette, self.nodes

    @property
    def retry_limit(self) -> int:
        """How often a failed call is sent again."""
        return self.project.settings.retries if self.retries is None else self.retries
