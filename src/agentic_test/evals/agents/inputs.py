"""Give a message, `vars` and `deps` to an agent that takes values by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentic_test.evals.agents.conversation import (
    CannotTakeError,
)
from agentic_test.evals.agents.copies import own_copy


def named_values(deps: Any, used_as: str) -> dict[str, Any]:
    """A copy of `deps`, which must be a mapping if there are any."""
    if deps is not None and not isinstance(deps, Mapping):
        raise CannotTakeError(f"deps become {used_as}, so give a dict, not a {type(deps).__name__}")
    return own_copy(dict(deps or {}))


def input_for(text: str, names: Sequence[str], values: Mapping[str, Any]) -> str:
    """Which of an agent's named inputs takes the message. `values` fill the others."""
    free = [name for name in names if name not in values]
    found = free or [name for name in names if len(names) == 1 or values[name] == text]
    if len(found) != 1:
        raise CannotTakeError(
            "one of the agent's inputs must take the message, and the case's vars must fill the "
            f"others. Its inputs are: {', '.join(names) or 'none'}. Without a value: "
            f"{', '.join(free) or 'none'}."
        )
    return found[0]
