"""The frameworks whose agents are handed the conversation, so that attempts can share one."""

import copy
import re
import sys
import uuid
from collections.abc import Callable
from importlib import import_module
from typing import Any

from agentic_test.dialects.json_access import prose
from agentic_test.evals.agents.conversation import (
    USE_A_FUNCTION,
    AgentResult,
    CannotTakeError,
    Conversation,
    UnfinishedTurnError,
    history_of,
    paused,
    waiting_call,
)
from agentic_test.evals.agents.copies import of_class, own_copy
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Answer, Approval, Resume, UserMessage

_DENIED = "The tool call was denied."


def _content(
    message: UserMessage, text_part: Callable[[str], Any], file_part: Callable[[Attachment], Any]
) -> Any:
    """A message's text, or a list of parts if it has files."""
    if not message.attachments:
        return message.text
    text = [text_part(message.text)] if message.text else []
    return [*text, *map(file_part, message.attachments)]


class PydanticAI(Conversation):
    """A pydantic-ai agent. `approve` answers its approvals, and `resume` its external calls."""

    def start(self) -> None:
        self._sdk = sys.modules["pydantic_ai"]
        self._given = {} if self.deps is None else {"deps": self.deps}
        self._messages: list[Any] = []
        # The calls that still wait for an approval or for a result, and the answers to the others.
        self._approvals: list[Any] = []
        self._calls: list[Any] = []
        self._results: Any = None

    async def say(self, message: UserMessage) -> Any:
        prompt = _content(
            message, str, lambda one: self._sdk.BinaryContent(one.data, media_type=one.media_type)
        )
        if self.run.history and not self._messages:
            self._messages = await self._history(prompt)
        return await self._run(prompt)

    async def _history(self, prompt: Any) -> list[Any]:
        """pydantic-ai adds no system prompt to a history, so the history must hold it."""
        if not hasattr(self.agent, "system_prompt_parts"):
            raise CannotTakeError("a case with a history needs a newer version of pydantic-ai.")
        sdk, messages = self._sdk, []
        if system := await self.agent.system_prompt_parts(prompt=prompt, **self._given):
            messages.append(sdk.ModelRequest(system))
        for earlier in self.run.history:
            if earlier.role == "user":
                messages.append(sdk.ModelRequest([sdk.UserPromptPart(earlier.content)]))
            else:
                messages.append(sdk.ModelResponse([sdk.TextPart(earlier.content)]))
        return messages

    async def resume(self, answer: Answer) -> Any:
        if isinstance(answer, Resume):
            if not self._calls:
                raise self.needs_approval()
            self._answer_calls(answer.value)
        elif answer.approved and not self._approvals:
            raise self.needs_value("which runs outside it")
        else:
            for call in self._approvals:
                self._results.approvals[call.tool_call_id] = answer.approved
            self._approvals = []
            if not answer.approved:
                self._answer_calls(_DENIED)
        # pydantic-ai takes all the answers at once.
        return self._pause() or await self._run(None, deferred_tool_results=self._results)

    def _answer_calls(self, result: Any) -> None:
        self._results.calls.update({call.tool_call_id: result for call in self._calls})
        self._calls = []

    def _pause(self) -> AgentResult | None:
        calls = [waiting_call(c.tool_name, c.args) for c in (*self._approvals, *self._calls)]
        return paused(calls) if calls else None

    async def _run(self, prompt: Any, **more: Any) -> Any:
        more |= self._given
        try:
            result = await self.agent.run(prompt, message_history=self._messages, **more)
        except self._sdk.UserError as error:
            if "`DeferredToolRequests` is not among" not in str(
                error
            ):  # It has no class of its own.
                raise
            raise CannotTakeError(
                "a tool call has to wait, but the agent cannot pause. Add DeferredToolRequests to "
                "its output types, as in Agent(..., output_type=[str, DeferredToolRequests])."
            ) from None
        self._messages = result.all_messages()
        if type(result.output) is getattr(self._sdk, "DeferredToolRequests", None):
            self._approvals, self._calls = result.output.approvals, result.output.calls
            self._results = self._sdk.DeferredToolResults()
            return self._pause()
        return result.output


class _KeepObjects:
    """A checkpointer's serializer that keeps values as they are. A state may hold anything."""

    def dumps_typed(self, value: Any) -> tuple[str, Any]:
        return "object", copy.copy(value) if isinstance(value, list | dict) else value

    def loads_typed(self, kept: tuple[str, Any]) -> Any:
        return None if kept[0] == "empty" else self.dumps_typed(kept[1])[1]


def _reviewed_calls(value: Any) -> list[Any]:
    """The tool calls in an interrupt of LangChain's HumanInTheLoopMiddleware, if it is one."""
    match value:
        case {"action_requests": list(actions), "review_configs": _}:
            return [
                waiting_call(one["name"], one.get("args"))
                | ({"question": one["description"]} if one.get("description") else {})
                for one in actions
            ]
        case {"type": "tool_approval", "tool_call_id": _, "name": name, "args": arguments}:
            return [waiting_call(name, arguments)]
    return []


def _resume_value(answer: Answer, asked: Any) -> Any:
    """What `interrupt(asked)` returns. A denial is False, since any word for it would be truthy."""
    if isinstance(answer, Resume):
        return answer.value
    if not (calls := _reviewed_calls(asked)):
        return answer.approved
    decision = {"type": "approve" if answer.approved else "reject"}
    return {"decisions": [decision] * len(calls)} if "action_requests" in asked else decision


def _langchain_block(one: Attachment) -> dict[str, Any]:
    if one.is_image:
        return {"type": "image_url", "image_url": {"url": one.data_url}}
    return {"type": "file", "base64": one.base64, "mime_type": one.media_type, "filename": one.name}


def _fields(message: Any) -> dict[str, Any]:
    return message if isinstance(message, dict) else vars(message)


class LangGraph(Conversation):
    """A compiled graph.

    One with no checkpointer borrows ours, as it would get one from LangGraph's server. Each message
    then has a new thread, and so nothing but the messages lasts from one to the next.
    """

    def start(self) -> None:
        self._remembers = bool(self.agent.checkpointer)
        self._messages: list[Any] = []
        # What goes before the next message: the history, or the results of denied calls.
        self._unsent: list[Any] = history_of(self.run)
        self._interrupts: dict[str, Any] = {}
        self._config = {"configurable": {"thread_id": str(uuid.uuid4())}}

    async def say(self, message: UserMessage) -> Any:
        content = _content(message, lambda text: {"type": "text", "text": text}, _langchain_block)
        sent, self._unsent = [*self._unsent, {"role": "user", "content": content}], []
        if not self._remembers:
            memory = import_module("langgraph.checkpoint.memory")
            self.agent = copy.copy(self.agent)
            self.agent.checkpointer = memory.MemorySaver(serde=_KeepObjects())
            sent = [*self._messages, *sent]
        return await self._run({"messages": sent})

    async def resume(self, answer: Answer) -> Any:
        if self._interrupts:
            values = {id: _resume_value(answer, asked) for id, asked in self._interrupts.items()}
            try:
                return await self._run(sys.modules["langgraph.types"].Command(resume=values))
            except (TypeError, AttributeError, ValueError) as error:
                if not (isinstance(answer, Approval) and re.search(r"\bbool\b", str(error))):
                    raise
                raise self.needs_value(
                    f"and `approve` made interrupt() return {answer.approved}, which led to "
                    f"{type(error).__name__}: {error}"
                ) from None
        if not isinstance(answer, Approval):
            raise self.needs_approval()
        if answer.approved:
            return await self._run(None)
        # A static interrupt has no way to say no, other than to leave the graph stopped.
        self._unsent = [
            {"role": "tool", "content": _DENIED, "tool_call_id": call["id"]}
            for call in self._open_calls()
        ]
        return None

    def _is_tool_node(self, name: str) -> bool:
        return of_class("langgraph", "ToolNode")(self.agent.nodes[name].bound)

    def _open_calls(self) -> list[Any]:
        return [c for last in self._messages[-1:] for c in _fields(last).get("tool_calls") or ()]

    async def _run(self, sent: Any) -> Any:
        given = {} if self.deps is None else {"context": self.deps}
        state = await self.agent.ainvoke(sent, self._config, **given)
        self._messages = list(state["messages"])
        self._interrupts = {one.id: one.value for one in state.get("__interrupt__", ())}
        snapshot = await self.agent.aget_state(self._config)
        calls = [waiting_call(c.get("name"), c.get("args")) for c in self._open_calls()]
        if asked := self._interrupts.values():
            # Of several calls, nothing says which one asks.
            in_tool = len(calls) == 1 and all(map(self._is_tool_node, snapshot.next))
            items = []
            for value in asked:
                item = calls[0] | {"question": value} if in_tool and snapshot.next else value
                items += _reviewed_calls(value) or [item]
            return paused(items)
        if nodes := snapshot.next:
            return paused(calls or [{"node": node} for node in nodes])
        if state.get("structured_response") is not None:
            return state["structured_response"]
        last = _fields(self._messages[-1])
        spoke = last.get("type") == "ai" or last.get("role") == "assistant"
        return prose(last.get("content")) if spoke else None


def _responses_part(one: Attachment) -> dict[str, Any]:
    if one.is_image:
        return {"type": "input_image", "image_url": one.data_url, "detail": "auto"}
    return {"type": "input_file", "filename": one.name, "file_data": one.data_url}


class OpenAIAgents(Conversation):
    """An agent of openai-agents. After a hand-off, the next message goes to the new agent."""

    def start(self) -> None:
        self._items: list[Any] = history_of(self.run)
        self._paused_run: Any = None

    async def say(self, message: UserMessage) -> Any:
        content = _content(
            message, lambda text: {"type": "input_text", "text": text}, _responses_part
        )
        items = [*self._items, {"role": "user", "content": content}]
        return await self._run(items, context=self.deps)

    async def resume(self, answer: Answer) -> Any:
        if not isinstance(answer, Approval):
            raise self.needs_approval()
        state = self._paused_run.to_state()
        decide = state.approve if answer.approved else state.reject
        for call in self._paused_run.interruptions:
            decide(call)
        return await self._run(state)  # The state has the context, and the decisions are in that.

    async def _run(self, sent: Any, **more: Any) -> Any:
        result = await sys.modules["agents"].Runner.run(self.agent, sent, **more)
        if calls := getattr(result, "interruptions", None):
            self._paused_run = result
            return paused([waiting_call(call.name, call.arguments) for call in calls])
        self.agent, self._items = result.last_agent, result.to_input_list()
        return result.final_output


class LlamaIndex(Conversation):
    """A `FunctionAgent`, a `ReActAgent` or an `AgentWorkflow`. A `Context` holds its state."""

    def start(self) -> None:
        self._llms = import_module("llama_index.core.llms")
        self._workflow = import_module("llama_index.core.workflow")

    async def say(self, message: UserMessage) -> Any:
        earlier = []
        if not self.run.turns:
            self._context = self._workflow.Context(self.agent)
            earlier = [self._llms.ChatMessage(**said) for said in history_of(self.run)]
            if values := self.named_deps("the agent's state"):
                state = own_copy(self.agent.initial_state) | values
                await self._context.store.set("state", state)
        blocks = [self._llms.TextBlock(text=message.text), *map(self._block, message.attachments)]
        sent = self._llms.ChatMessage(role="user", blocks=blocks)
        running = self.agent.run(user_msg=sent, chat_history=earlier, ctx=self._context)
        try:
            async for event in running.stream_events():
                if isinstance(event, self._workflow.InputRequiredEvent):
                    raise UnfinishedTurnError(
                        "it waits for a person, and an agent of llama-index cannot be resumed. "
                        f"{USE_A_FUNCTION}, and send the answer there."
                    )
            result = await running
        finally:
            if not running.is_done():
                await running.cancel_run()
        if result.structured_response is not None:
            return result.structured_response
        if self.agent.output_cls or self.agent.structured_output_fn:  # It only warns.
            raise UnfinishedTurnError("llama-index could not make the structured output")
        return result.response.content

    def _block(self, file: Attachment) -> Any:
        if file.is_image:
            return self._llms.ImageBlock(image=file.data, image_mimetype=file.media_type)
        return self._llms.DocumentBlock(
            data=file.base64.encode(), document_mimetype=file.media_type, title=file.name
        )
