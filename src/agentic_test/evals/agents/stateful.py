"""The frameworks whose agents keep the conversation, so that each attempt talks to a copy."""

import io
import re
import sys
from collections.abc import Sequence
from enum import Enum
from importlib import import_module
from pathlib import PurePath
from typing import Any, get_args
from weakref import WeakKeyDictionary

from agentic_test.evals.agents.conversation import (
    USE_A_FUNCTION,
    CannotTakeError,
    Conversation,
    UnfinishedTurnError,
    history_of,
    paused,
    waiting_call,
)
from agentic_test.evals.agents.copies import of_class
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import Answer, Approval, UserMessage

# Each attempt has a store of its own. A random id could reach a prompt, and make its take stale.
_SESSION = "eval"
_USED: WeakKeyDictionary[object, object] = WeakKeyDictionary()


def _use_once(store: object, name: str) -> None:
    """Refuse a store outside the process, which we cannot copy, if another attempt has used it."""
    ticket = object()
    if store is not None and _USED.setdefault(store, ticket) is not ticket:
        raise CannotTakeError(
            f"its {name} holds what another attempt did. Use `factory` to make a new agent for "
            f"each attempt, with its own {name}."
        )


class Smolagents(Conversation):
    """A `CodeAgent` or a `ToolCallingAgent`."""

    def start(self) -> None:
        sdk = import_module("smolagents")
        parts = "AgentMemory", "Monitor", "CallbackRegistry", "LocalPythonExecutor"
        self.agent = self.own_agent(of_class("smolagents", "MultiStepAgent", *parts))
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
            additional_args=self.named_deps("smolagents' additional_args"),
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
                f"smolagents takes only images, not {file.name}. {USE_A_FUNCTION}."
            )
        return import_module("PIL.Image").open(io.BytesIO(file.data))


class Agno(Conversation):
    """An `Agent` or a `Team`. Its sessions are kept in memory, and not in its database."""

    _HISTORY_SETTINGS = (
        *("add_history_to_context", "add_team_history_to_members"),
        *("read_chat_history", "read_tool_call_history"),
    )

    def start(self) -> None:
        db = import_module("agno.db.in_memory").InMemoryDb()

        def adjust(part: Any) -> None:
            if getattr(part, "db", None):
                part.db = db
            if hasattr(part, "telemetry"):
                part.telemetry = False

        parts = of_class("agno", "Agent", "Team", "MemoryManager", "SessionSummaryManager")
        agent = self.agent = self.own_agent(parts, adjust)
        agent.session_id = agent.session_id or _SESSION
        if any(getattr(agent, name, False) for name in self._HISTORY_SETTINGS):
            agent.db = db
            self._store_history()
        elif self.run.history:
            raise CannotTakeError(
                "the agent cannot see earlier messages. Give it add_history_to_context=True."
            )
        if values := self.named_deps("agno's dependencies"):
            agent.dependencies = (agent.dependencies or {}) | values

    def _store_history(self) -> None:
        """Store the history as earlier runs, so that the agent's settings say how much it sees."""
        runs: list[list[dict[str, Any]]] = []
        for said in history_of(self.run):
            if said["role"] == "user" or not runs:
                runs.append([])
            runs[-1].append(said)
        if not runs:
            return
        agent, sessions = self.agent, import_module("agno.session")
        agent.set_id()
        make, owner = sessions.AgentSession, {"agent_id": agent.id}
        if of_class("agno", "Team")(agent):
            make, owner = sessions.TeamSession, {"team_id": agent.id}
        agent.db.upsert_session(make(agent.session_id, user_id=agent.user_id, **owner))
        for number, messages in enumerate(runs):
            run = {"run_id": f"earlier-{number}", "status": "COMPLETED", "messages": messages}
            agent.db.upsert_run(run | owner, agent.session_id, agent.user_id)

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
            if isinstance(answer, Approval):
                if not need.needs_confirmation:
                    raise self.needs_value("which takes more than yes or no")
                (need.confirm if answer.approved else need.reject)()
            elif need.needs_confirmation:
                raise self.needs_approval()
            elif need.needs_user_input and not isinstance(answer.value, dict):
                raise self.needs_value("which takes a mapping from each field to its value")
            elif need.needs_user_input:
                need.provide_user_input(answer.value)
            else:
                need.set_external_execution_result(answer.value)
        return self._reply(await self.agent.acontinue_run(self._last, stream=False))

    def _reply(self, result: Any) -> Any:
        self._last: Any = result
        if result.is_paused:
            calls = [need.tool_execution for need in result.active_requirements]
            return paused([waiting_call(call.tool_name, call.tool_args) for call in calls])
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
            raise CannotTakeError(f"a chat of google-genai takes no deps. {USE_A_FUNCTION}.")
        self.agent = self.own_agent(of_class("google", "Chat", "AsyncChat"))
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

    _CONFIRMATION = "adk_request_confirmation"

    def start(self) -> None:
        sdk = import_module("google.adk.runners")
        stores = "InMemoryArtifactService", "InMemoryMemoryService"
        runner = self.own_agent(of_class("google", "BaseAgent", "App", "Runner", *stores))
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
        # The long-running calls by their id: all of them, and those that wait for an answer.
        self._long_calls: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}
        self._pending: set[str] = (
            set()
        )  # Those that have told the model that their result is to come.

    async def _open_session(self) -> None:
        runner, event = self._runner, import_module("google.adk.events").Event
        state = self.vars_and_deps("the session's state")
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
        parts, calls = [], list(self._waiting.values())
        if isinstance(answer, Approval):
            calls = [call for call in calls if call.name == self._CONFIRMATION]
        if not calls:
            raise self.needs_value("which runs outside it")
        for call in calls:
            response: dict[str, Any]
            if isinstance(answer, Approval):
                response = {"confirmed": answer.approved}
            elif call.name == self._CONFIRMATION:
                response = {"confirmed": True, "payload": answer.value}
            elif isinstance(answer.value, dict):
                response = answer.value
            else:
                response = {"result": answer.value}
            answered = {"id": call.id, "name": call.name, "response": response}
            parts.append({"function_response": answered})
            del self._waiting[call.id]
        return await self._send(parts)

    async def _send(self, parts: list[Any]) -> Any:
        content = import_module("google.genai.types").Content(role="user", parts=parts)
        run = self._runner.run_async(user_id="user", session_id=_SESSION, new_message=content)
        reply = None
        for event in [event async for event in run]:
            if event.error_code:
                raise UnfinishedTurnError(f"{event.error_code}: {event.error_message}")
            for call in event.get_function_calls():
                if call.id in (event.long_running_tool_ids or ()):
                    self._waiting[call.id] = self._long_calls[call.id] = call
            for result in event.get_function_responses():
                self._note_result(result)
                if event.actions.skip_summarization and reply is None:
                    reply = result.response.get("result", result.response)
            if event.is_final_response() and event.content:
                said = [part.text or "" for part in event.content.parts or () if not part.thought]
                reply = "".join(said) or reply
        self.takes_message_while_paused = self._waiting.keys() <= self._pending
        if not self._waiting:
            return reply
        return paused(list(map(self._asked, self._waiting.values())), reply)

    def _note_result(self, result: Any) -> None:
        """What a long-running tool returns is only a status: the application sends its result."""
        if result.id in self._long_calls and "error" not in result.response:
            self._waiting[result.id] = self._long_calls[result.id]
            self._pending.add(result.id)
        else:
            self._waiting.pop(result.id, None)

    @staticmethod
    def _asked(call: Any) -> dict[str, Any]:
        """A request for confirmation stands for the call that it is about."""
        asked = (call.args or {}).get(
            "originalFunctionCall", {"name": call.name, "args": call.args}
        )
        return waiting_call(asked["name"], asked.get("args"))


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

        self.agent = self.own_agent(self._is_part, adjust)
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

    @staticmethod
    def _asked(interrupt: Any, message: Any) -> dict[str, Any]:
        """An interrupt that belongs to a tool call has that call's id in its own."""
        asked = {"interrupt": interrupt.name, "question": interrupt.reason}
        for block in message["content"]:
            if (use := block.get("toolUse")) and f":{use['toolUseId']}:" in interrupt.id:
                return waiting_call(use["name"], use["input"]) | asked
        return asked

    async def _send(self, blocks: list[dict[str, Any]]) -> Any:
        state = self.named_deps("strands' invocation_state")
        result = await self.agent.invoke_async(blocks, invocation_state=state)
        self._interrupts: Sequence[Any] = result.interrupts
        if result.stop_reason == "interrupt":
            return paused([self._asked(one, result.message) for one in result.interrupts])
        if result.stop_reason not in self._REPLIES:
            raise UnfinishedTurnError(f"strands stopped with {result.stop_reason}")
        return result.structured_output or str(result).removesuffix("\n")
