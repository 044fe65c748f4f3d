"""The agents of the frameworks other than those in `resumable`.

Most keep the conversation in the agent, so each attempt talks to a copy.
"""

import io
import json
import re
import sys
from collections.abc import Sequence
from enum import Enum
from importlib import import_module
from pathlib import PurePath
from typing import Any, get_args
from weakref import WeakKeyDictionary

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents.conversation import (
    AgentResult,
    CannotTakeError,
    Conversation,
    history_of,
)
from agentic_test.evals.agents.copies import of_class, own_copy
from agentic_test.evals.agents.inputs import input_for, named_values
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Answer, Approval, UserMessage

# Each attempt has a store of its own. A random id could reach a prompt, and make its take stale.
_SESSION = "eval"
_USE_A_FUNCTION = "Use a function as the agent"
_USED: WeakKeyDictionary[object, object] = WeakKeyDictionary()


class UnfinishedTurnError(RuntimeError):
    """A framework gave back a failure as if it were an answer."""


def _use_once(store: object, name: str) -> None:
    """Refuse a store outside the process, which we cannot copy, if another attempt has used it."""
    ticket = object()
    if store is not None and _USED.setdefault(store, ticket) is not ticket:
        raise CannotTakeError(
            f"its {name} holds what another attempt did. Use `factory` to make a new agent for "
            f"each attempt, with its own {name}."
        )


def _refuse_memory(*owners: Any) -> None:
    if any(owner.memory for owner in owners):
        raise CannotTakeError(
            "crewai's memory would show each attempt what the others did. Turn it off in evals."
        )


class Smolagents(Conversation):
    """A `CodeAgent` or a `ToolCallingAgent`."""

    def start(self) -> None:
        sdk = import_module("smolagents")
        parts = "AgentMemory", "Monitor", "CallbackRegistry", "LocalPythonExecutor"
        self.agent = own_copy(self.agent, of_class("smolagents", "MultiStepAgent", *parts))
        # A local executor is new by now. A remote one keeps the variables of the model's code.
        _use_once(getattr(self.agent, "python_executor", None), "executor")
        self.agent.memory.reset()
        for earlier in self.run.history:
            step = sdk.TaskStep(earlier.content)
            if earlier.role == "assistant":
                step = sdk.ActionStep(0, sdk.Timing(0, 0), model_output=earlier.content)
            self.agent.memory.steps.append(step)

    def say(self, message: UserMessage) -> Any:
        output = self.agent.run(
            message.text,
            reset=False,
            images=list(map(self._image, message.attachments)) or None,
            additional_args=named_values(self.deps, "smolagents' additional_args"),
            return_full_result=False,
        )
        # Out of steps, it still gives an answer, which may be the text of a model's error.
        if error := getattr(self.agent.memory.steps[-1], "error", None):
            raise UnfinishedTurnError(str(error))
        return str(output) if isinstance(output, str) else output

    @staticmethod
    def _image(file: Attachment) -> Any:
        if not file.is_image:
            raise CannotTakeError(
                f"smolagents takes only images, not {file.name}. {_USE_A_FUNCTION}."
            )
        return import_module("PIL.Image").open(io.BytesIO(file.data))


class Agno(Conversation):
    """An `Agent` or a `Team`. Its sessions are kept in memory, and not in its database."""

    def start(self) -> None:
        db = import_module("agno.db.in_memory").InMemoryDb()

        def adjust(part: Any) -> None:
            if getattr(part, "db", None):
                part.db = db
            if hasattr(part, "telemetry"):
                part.telemetry = False

        parts = of_class("agno", "Agent", "Team", "MemoryManager", "SessionSummaryManager")
        agent = self.agent = own_copy(self.agent, parts, adjust)
        agent.db, agent.session_id = db, agent.session_id or _SESSION
        if not agent.add_history_to_context:
            agent.add_history_to_context, agent.num_history_runs = True, sys.maxsize
        make = import_module("agno.models.message").Message
        if earlier := [make(**said, add_to_agent_memory=False) for said in history_of(self.run)]:
            agent.additional_input = [*(agent.additional_input or ()), *earlier]
        if values := named_values(self.deps, "agno's dependencies"):
            agent.dependencies = (agent.dependencies or {}) | values

    async def say(self, message: UserMessage) -> Any:
        media, images, files = import_module("agno.media"), [], []
        for file in message.attachments:
            given = {"content": file.data, "mime_type": file.media_type, "id": file.name}
            if file.is_image:
                images.append(media.Image(**given, format=file.media_type.partition("/")[2]))
            else:
                files.append(media.File(**given, filename=file.name))
        sent = {"images": images or None, "files": files or None}
        return self._reply(await self.agent.arun(message.text, stream=False, **sent))

    async def resume(self, answer: Answer) -> Any:
        for need in self._last.active_requirements:
            if need.needs_confirmation != isinstance(answer, Approval):
                right = "{approve: true}" if need.needs_confirmation else "{resume: VALUE}"
                raise CannotTakeError(f"{need.tool_execution.tool_name} waits for {right}")
            if isinstance(answer, Approval):
                (need.confirm if answer.approved else need.reject)()
            elif need.needs_user_input:
                need.provide_user_input(answer.value)
            else:
                need.set_external_execution_result(answer.value)
        return self._reply(await self.agent.acontinue_run(self._last, stream=False))

    def _reply(self, result: Any) -> Any:
        self._last: Any = result
        if result.is_paused:
            calls = [need.tool_execution for need in result.active_requirements]
            waits_for = [{"tool": call.tool_name, "arguments": call.tool_args} for call in calls]
            return AgentResult(status="paused", waits_for=waits_for)
        if result.status != "COMPLETED":
            raise UnfinishedTurnError(f"agno's run ended in {result.status}: {result.content}")
        expects_object = self.agent.output_schema and self.agent.parse_response
        if expects_object and isinstance(result.content, str):
            raise UnfinishedTurnError(f"the answer does not fit output_schema: {result.content}")
        return result.content


def _gemini_parts(message: UserMessage) -> list[Any]:
    part = import_module("google.genai.types").Part
    files = [part.from_bytes(data=f.data, mime_type=f.media_type) for f in message.attachments]
    return [part(text=message.text), *files] if message.text or not files else files


def _gemini_content(role: str, text: str) -> Any:
    make = import_module("google.genai.types").Content
    return make(role="user" if role == "user" else "model", parts=[{"text": text}])


class GenAIChat(Conversation):
    """A `Chat` of google-genai, which calls its functions itself."""

    def start(self) -> None:
        if self.deps is not None:
            raise CannotTakeError(f"a chat of google-genai takes no deps. {_USE_A_FUNCTION}.")
        self.agent = own_copy(self.agent, of_class("google", "Chat", "AsyncChat"))
        earlier = [_gemini_content(said.role, said.content) for said in self.run.history]
        for curated in (True, False):
            self.agent.get_history(curated).extend(earlier)

    def say(self, message: UserMessage) -> Any:
        return self._reply(self.agent.send_message(_gemini_parts(message)))

    def _reply(self, response: Any) -> Any:
        if calls := response.function_calls:
            raise UnfinishedTurnError(
                f"the chat did not run {calls[0].name}. It has no such function, its automatic "
                "calls are off, or it reached maximum_remote_calls."
            )
        if not response.candidates:
            raise UnfinishedTurnError(f"the model gave no answer: {response.prompt_feedback}")
        if not response.text and (reason := response.candidates[0].finish_reason) != "STOP":
            raise UnfinishedTurnError(f"the model gave no answer: {reason}")
        return response.text if response.parsed is None else response.parsed


class AsyncGenAIChat(GenAIChat):
    """An `AsyncChat`."""

    async def say(self, message: UserMessage) -> Any:
        return self._reply(await self.agent.send_message(_gemini_parts(message)))


class GoogleADK(Conversation):
    """An agent, an `App` or a `Runner`. Sessions and artifacts are kept in memory."""

    def start(self) -> None:
        sdk = import_module("google.adk.runners")
        stores = "InMemoryArtifactService", "InMemoryMemoryService"
        runner = own_copy(self.agent, of_class("google", "BaseAgent", "App", "Runner", *stores))
        if isinstance(runner, sdk.Runner):
            runner.session_service = import_module("google.adk.sessions").InMemorySessionService()
            in_memory = import_module("google.adk.artifacts").InMemoryArtifactService
            if not isinstance(runner.artifact_service, in_memory | None):
                runner.artifact_service = in_memory()
        elif of_class("google", "App")(runner):
            runner = sdk.InMemoryRunner(app=runner)
        else:
            runner = sdk.InMemoryRunner(runner)
        self._runner = runner
        self._waiting: dict[str, Any] = {}  # The calls that wait for a person, by their id.

    async def _open_session(self) -> None:
        runner, event = self._runner, import_module("google.adk.events").Event
        state = self.run.vars | named_values(self.deps, "the session's state")
        session = await runner.session_service.create_session(
            app_name=runner.app_name, user_id="user", session_id=_SESSION, state=state
        )
        for said in self.run.history:
            author = "user" if said.role == "user" else runner.agent.name
            earlier = event(author=author, content=_gemini_content(said.role, said.content))
            await runner.session_service.append_event(session, earlier)

    async def say(self, message: UserMessage) -> Any:
        if not self.run.turns:
            await self._open_session()
        return await self._send(_gemini_parts(message))

    async def resume(self, answer: Answer) -> Any:
        parts = []
        for call_id, call in self._waiting.items():
            name = call.name
            is_confirmation = name == "adk_request_confirmation"
            response: dict[str, Any]
            if isinstance(answer, Approval):
                if not is_confirmation:
                    raise CannotTakeError(f"{name} waits for {{resume: VALUE}}")
                response = {"confirmed": answer.approved}
            elif is_confirmation:
                response = {"confirmed": True, "payload": answer.value}
            elif isinstance(answer.value, dict):
                response = answer.value
            else:
                response = {"result": answer.value}
            parts.append({"function_response": {"id": call_id, "name": name, "response": response}})
        return await self._send(parts)

    async def _send(self, parts: list[Any]) -> Any:
        content = import_module("google.genai.types").Content(role="user", parts=parts)
        run = self._runner.run_async(user_id="user", session_id=_SESSION, new_message=content)
        reply, self._waiting = None, {}
        for event in [event async for event in run]:
            if event.error_code:
                raise UnfinishedTurnError(f"{event.error_code}: {event.error_message}")
            for call in event.get_function_calls():
                if call.id in (event.long_running_tool_ids or ()):
                    self._waiting[call.id] = call
            for result in event.get_function_responses():
                self._waiting.pop(result.id, None)
                if event.actions.skip_summarization and reply is None:
                    reply = result.response.get("result", result.response)
            if event.is_final_response() and event.content:
                said = [part.text or "" for part in event.content.parts or () if not part.thought]
                reply = "".join(said) or reply
        if not self._waiting:
            return reply
        return AgentResult(
            status="paused", waits_for=list(map(self._asked, self._waiting.values()))
        )

    @staticmethod
    def _asked(call: Any) -> dict[str, Any]:
        """A request for confirmation stands for the call that it is about."""
        asked = (call.args or {}).get(
            "originalFunctionCall", {"name": call.name, "args": call.args}
        )
        return {"tool": asked["name"], "arguments": asked.get("args")}


def _crewai_files(run: AgentRun, message: UserMessage) -> dict[str, Any]:
    """The files of the whole conversation, since each kickoff starts anew."""
    messages = [*(turn.said for turn in run.turns), message]
    attached = [f for said in messages if isinstance(said, UserMessage) for f in said.attachments]
    if not attached:
        return {}
    try:
        sdk = import_module("crewai_files")
    except ImportError:
        raise CannotTakeError(
            "crewai needs the package crewai-files for images and files"
        ) from None
    files = {
        f"{number}-{file.name}": sdk.File(source=sdk.FileBytes(data=file.data, filename=file.name))
        for number, file in enumerate(attached, 1)
    }
    return {"input_files": files}


class CrewAIAgent(Conversation):
    """One agent, whose role, goal and backstory may name the case's vars."""

    def start(self) -> None:
        _refuse_memory(self.agent)
        self.agent = self.agent.copy()
        if values := self.run.vars | named_values(self.deps, "crewai's inputs"):
            self.agent.interpolate_inputs(values)

    def say(self, message: UserMessage) -> Any:
        messages = [*history_of(self.run), {"role": "user", "content": message.text}]
        result = self.agent.kickoff(messages, **_crewai_files(self.run, message))
        return result.pydantic or result.raw


class Crew(Conversation):
    """A crew. The message fills the one `{placeholder}` that the case's vars leave."""

    def start(self) -> None:
        _refuse_memory(self.agent, *self.agent.agents)
        if any(task.human_input for task in self.agent.tasks):
            raise CannotTakeError(
                "a task with human_input waits at the terminal. Turn it off in evals."
            )
        self._values = self.run.vars | named_values(self.deps, "crewai's inputs")

    def say(self, message: UserMessage) -> Any:
        crew = self.agent.copy()
        crew.stream = False
        if not self.run.turns:
            names = [name for name in crew.fetch_inputs() if re.fullmatch(r"[\w-]+", name)]
            self._input = input_for(message.text, sorted(names), self._values)
        inputs = self._values | {self._input: message.text}
        if earlier := history_of(self.run):
            inputs["crew_chat_messages"] = json.dumps(earlier)
        result = crew.kickoff(inputs, **_crewai_files(self.run, message))
        return result.pydantic or result.json_dict or result.raw


class Strands(Conversation):
    """An agent of strands."""

    _SHARED = (
        *("models", "sandbox", "storage", "session", "memory"),
        *("telemetry.tracer", "tools.mcp", "tools.watcher"),
    )
    _REPLIES = (
        *("end_turn", "stop_sequence", "tool_use"),
        *("refusal", "guardrail_intervened", "content_filtered"),
    )

    def start(self) -> None:
        def adjust(part: Any) -> None:
            _use_once(vars(part).get("_session_manager"), "session_manager")
            _use_once(vars(part).get("memory_manager"), "memory_manager")

        self.agent = own_copy(self.agent, self._is_part, adjust)
        for said in self.run.history:
            self.agent.messages.append({"role": said.role, "content": [{"text": said.content}]})

    def _is_part(self, value: Any) -> bool:
        """Its state is spread over its own objects: registries, plugins and agents as tools."""
        package, _, module = type(value).__module__.partition(".")
        if package != "strands":
            return isinstance(value, sys.modules["strands"].Agent)
        is_shared = module.startswith(self._SHARED) or isinstance(value, Enum | BaseException)
        return hasattr(value, "__dict__") and not is_shared

    async def say(self, message: UserMessage) -> Any:
        text = [{"text": message.text}] if message.text else []
        return await self._send([*text, *map(self._block, message.attachments)])

    async def resume(self, answer: Answer) -> Any:
        value = answer.approved if isinstance(answer, Approval) else answer.value
        answers = [{"interruptId": waiting.id, "response": value} for waiting in self._interrupts]
        return await self._send([{"interruptResponse": given} for given in answers])

    @staticmethod
    def _block(file: Attachment) -> dict[str, Any]:
        source, path = {"bytes": file.data}, PurePath(file.name)
        if file.is_image:
            return {"image": {"format": file.media_type.partition("/")[2], "source": source}}
        formats = get_args(import_module("strands.types.media").DocumentFormat)
        if (suffix := path.suffix[1:].lower()) not in formats:
            raise CannotTakeError(f"strands takes images and {', '.join(formats)}, not {file.name}")
        name = re.sub(r"[^A-Za-z0-9]+", "-", path.stem)  # Bedrock allows little else.
        return {"document": {"format": suffix, "name": name, "source": source}}

    async def _send(self, blocks: list[dict[str, Any]]) -> Any:
        state = named_values(self.deps, "strands' invocation_state")
        result = await self.agent.invoke_async(blocks, invocation_state=state)
        self._interrupts: Sequence[Any] = result.interrupts
        if result.stop_reason == "interrupt":
            waits_for = [waiting.reason or waiting.name for waiting in result.interrupts]
            return AgentResult(status="paused", waits_for=waits_for)
        if result.stop_reason not in self._REPLIES:
            raise UnfinishedTurnError(f"strands stopped with {result.stop_reason}")
        return result.structured_output or str(result).removesuffix("\n")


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
            if values := named_values(self.deps, "the agent's state"):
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
                        f"{_USE_A_FUNCTION}, and send the answer there."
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
