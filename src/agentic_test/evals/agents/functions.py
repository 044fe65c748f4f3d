"""An agent that is a function, and the dependencies that an agent is given."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Container
from typing import Any

from agentic_test.evals.agents.conversation import Conversation, history_of
from agentic_test.evals.messages import UserMessage


async def _joined(pieces: AsyncIterator[Any]) -> str:
    return "".join([piece async for piece in pieces])


def _parameters(function: Callable[..., Any]) -> Container[str]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-ins have none.
        return ()


def is_async(agent: Callable[..., Any]) -> bool:
    """Whether a function or a callable object is async."""
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (agent, type(agent).__call__)
    )


class WithFunction(Conversation):
    """The function gets the message, and whatever else its parameters name."""

    def say(self, message: UserMessage) -> Any:
        names = _parameters(self.agent)
        given: dict[str, Any] = {"vars": self.run.vars} if "vars" in names else {}
        if self.deps is not None:
            given["deps"] = self.deps
        if "history" in names:
            given["history"] = history_of(self.run)
        result = self.agent(message.text, **given)
        if inspect.isasyncgen(result):
            return _joined(result)
        return "".join(map(str, result)) if inspect.isgenerator(result) else result


class WithAsyncFunction(WithFunction):
    """The same for a function that needs no thread."""

    async def say(self, message: UserMessage) -> Any:
        return await super().say(message)


def build_deps(deps: Callable[..., Any], values: dict[str, Any]) -> Any:
    """An agent's dependencies. A function gets a case's `vars`, and a class those that it names."""
    if not isinstance(deps, type):
        return deps(values)
    names = _parameters(deps)
    spelled = {re.sub(r"[ -]", "_", name.lower()): value for name, value in values.items()} | values
    try:
        return deps(**{name: value for name, value in spelled.items() if name in names})
    except TypeError as error:
        raise TypeError(f"{error}. The case's vars are: {', '.join(values) or 'none'}") from None
