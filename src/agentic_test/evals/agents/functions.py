"""An agent that is a function, and the dependencies that an agent is given."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from agentic_test.evals.agents.conversation import CannotTakeError, Conversation, history_of
from agentic_test.evals.messages import Answer, Approval, UserMessage


async def _joined(pieces: AsyncIterator[Any]) -> str:
    return "".join([piece async for piece in pieces])


# Reading a signature costs more than calling a quick agent.
_signatures: WeakKeyDictionary[FunctionType, inspect.Signature] = WeakKeyDictionary()


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if isinstance(function, FunctionType):
        if (signature := _signatures.get(function)) is None:
            signature = _signatures[function] = inspect.signature(function)
        return signature.parameters
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-ins have none.
        return {}


def is_async(agent: Callable[..., Any]) -> bool:
    """Whether a function or a callable object is async."""
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (agent, type(agent).__call__)
    )


class Function(Conversation):
    """The function gets the message, and whatever else its parameters name."""

    takes_message_while_paused = True

    def say(self, message: UserMessage) -> Any:
        if message.attachments:
            return self._call(message.text, {"attachments": list(message.attachments)})
        return self._call(message.text, {})

    def resume(self, answer: Answer) -> Any:
        if isinstance(answer, Approval):
            return self._call("", {"approve": answer.approved})
        return self._call("", {"resume": answer.value})

    def _call(self, text: str, given: dict[str, Any]) -> Any:
        """Call the function, which must have a parameter for each of `given`."""
        names = _parameters(self.agent)
        for name in [*given, "history"] if self.run.history else given:
            if name not in names:
                raise CannotTakeError(
                    f"the case gives the agent `{name}`, but its function has no parameter of that "
                    "name. Add one."
                )
        if "vars" in names:
            given["vars"] = self.run.vars
        if self.deps is not None:
            given["deps"] = self.deps
        if "history" in names:
            given["history"] = history_of(self.run, lambda attachment: attachment)
        if "waits_for" in names and self.run.waits_for:
            given["waits_for"] = list(self.run.waits_for)
        unused: dict[str, Any] = {
            "attachments": [],
            "waits_for": [],
            "approve": None,
            "resume": None,
        }
        for name in list(names)[1:]:
            if name in unused and names[name].default is inspect.Parameter.empty:
                given.setdefault(name, unused[name])
        result = self.agent(text, **given)
        if inspect.isasyncgen(result):
            return _joined(result)
        return "".join(map(str, result)) if inspect.isgenerator(result) else result


class AsyncFunction(Function):
    """The same for a function that needs no thread."""

    async def say(self, message: UserMessage) -> Any:
        return await super().say(message)

    async def resume(self, answer: Answer) -> Any:
        return await super().resume(answer)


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
