"""The agents of the frameworks other than those in `resumable`.

Most keep the conversation in the agent, so each attempt talks to a copy.
"""

import io
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from agentic_test.evals.agents.conversation import Conversation
from agentic_test.evals.agents.copies import own_copy
from agentic_test.evals.messages import Attachment, UserMessage


def _images_of(message: UserMessage, agent: str) -> tuple[Attachment, ...]:
    for attachment in message.attachments:
        if not attachment.is_image:
            raise TypeError(
                f"{agent} takes only images, and {attachment.name} is {attachment.media_type}. "
                "Use a function as the agent, and pass the file on there."
            )
    return message.attachments


def _named_values(deps: Any, used_as: str) -> dict[str, Any]:
    if deps is not None and not isinstance(deps, Mapping):
        raise TypeError(f"deps become {used_as}, so give a dict, not a {type(deps).__name__}")
    return own_copy(dict(deps or {}))


class Smolagents(Conversation):
    """A `CodeAgent` or a `ToolCallingAgent`."""

    def start(self) -> None:
        sdk = import_module("smolagents")
        parts = sdk.AgentMemory, sdk.Monitor, sdk.CallbackRegistry, sdk.LocalPythonExecutor
        self.agent = own_copy(self.agent, sdk.MultiStepAgent, *parts)
        self.agent.memory.reset()
        for earlier in self.run.history:
            step = sdk.TaskStep(earlier.content)
            if earlier.role == "assistant":
                step = sdk.ActionStep(0, sdk.Timing(0, 0), model_output=earlier.content)
            self.agent.memory.steps.append(step)

    def say(self, message: UserMessage) -> Any:
        images = [
            import_module("PIL.Image").open(io.BytesIO(image.data))
            for image in _images_of(message, "An agent of smolagents")
        ]
        output = self.agent.run(
            message.text,
            reset=False,
            images=images or None,
            additional_args=_named_values(self.deps, "smolagents' additional_args"),
            return_full_result=False,
        )
        # Out of steps, it makes up an answer, which may be the text of a model's error.
        if error := getattr(self.agent.memory.steps[-1], "error", None):
            raise error
        return str(output) if isinstance(output, str) else output
