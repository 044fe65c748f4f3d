"""What the trials of a run are given: the agent, and the settings that they share."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentic_test.cassette.options import Options
from agentic_test.evals.execution.monitor import Budget
from agentic_test.tools.nodes import NodeSet


@dataclass(frozen=True)
class AgentSpec:
    """The agent under test. `make` returns it, or a new one, for each trial."""

    make: Callable[[], Any]
    handoff_tools: Sequence[str] = ()


@dataclass(frozen=True)
class RunConfig:
    """What the trials of one run share."""

    options: Options
    nodes: NodeSet
    budget: Budget = field(default_factory=Budget)
    timeout: float | None = None
    priced: bool = False
    loop: asyncio.AbstractEventLoop | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
