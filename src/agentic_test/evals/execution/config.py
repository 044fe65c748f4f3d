"""What the trials of a run are given: the agent, and the settings that they share."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentic_test.cassette.options import Options
from agentic_test.evals.execution.model_choice import ModelChoice
from agentic_test.evals.execution.monitor import Budget
from agentic_test.tools.nodes import NodeSet


@dataclass(frozen=True)
class AgentSpec:
    """The agent under test. `make` returns it, or with `is_factory` a new one, for each trial.

    `deps` builds its dependencies from a case's `vars`. With a `model`, it asks that model instead.
    """

    make: Callable[[], Any]
    handoff_tools: Sequence[str] = ()
    is_factory: bool = False
    deps: Any = None
    model: ModelChoice | None = None


@dataclass(frozen=True)
class RunConfig:
    """What the trials of one run share."""

    options: Options
    nodes: NodeSet
    budget: Budget = field(default_factory=Budget)
    timeout: float | None = None
    retries: int = 0
    # No further trial starts once live calls have cost this many US dollars.
    max_cost: float | None = None
    # A large run of the command would otherwise keep every request in memory.
    keeps_traces: bool = True
    loop: asyncio.AbstractEventLoop | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
