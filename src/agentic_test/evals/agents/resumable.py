"""The agents of the frameworks whose turns can pause for a person."""

import sys
import uuid
from typing import Any

from agentic_test.dialects.json_access import prose
from agentic_test.evals.agents.conversation import Conversation
from agentic_test.evals.messages import UserMessage


class PydanticAI(Conversation):
    """A pydantic-ai agent."""

    def start(self) -> None:
        self._messages: list[Any] = []

    async def say(self, message: UserMessage) -> Any:
        given = {} if self.deps is None else {"deps": self.deps}
        result = await self.agent.run(message.text, message_history=self._messages, **given)
        self._messages = result.all_messages()
        return result.output


class LangGraph(Conversation):
    """A compiled graph."""

    def start(self) -> None:
        self._messages: list[Any] = []
        self._config = {"configurable": {"thread_id": str(uuid.uuid4())}}

    async def say(self, message: UserMessage) -> Any:
        given = {} if self.deps is None else {"context": self.deps}
        earlier = [] if self.agent.checkpointer else self._messages
        sent = {"messages": [*earlier, {"role": "user", "content": message.text}]}
        state = await self.agent.ainvoke(sent, self._config, **given)
        self._messages = history = list(state["messages"])
        if state.get("structured_response") is not None:
            return state["structured_response"]
        last = history[-1] if isinstance(history[-1], dict) else vars(history[-1])
        spoke = last.get("type") == "ai" or last.get("role") == "assistant"
        return prose(last.get("content")) if spoke else None


class OpenAIAgents(Conversation):
    """An agent of openai-agents. After a hand-off, the next message goes to the new agent."""

    def start(self) -> None:
        self._items: list[Any] = []

    async def say(self, message: UserMessage) -> Any:
        items = [*self._items, {"role": "user", "content": message.text}]
        result = await sys.modules["agents"].Runner.run(self.agent, items, context=self.deps)
        self.agent, self._items = result.last_agent, result.to_input_list()
        return result.final_output
