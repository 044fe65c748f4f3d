"""The frameworks whose agents take named inputs, where the others take messages."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, get_args, get_origin, get_type_hints

from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.agents.conversation import (
    CannotTakeError,
    Conversation,
    UnfinishedTurnError,
    history_of,
)
from agentic_test.evals.agents.copies import of_class
from agentic_test.evals.attachments import Attachment
from agentic_test.evals.messages import UserMessage


def _input_for(text: str, names: Sequence[str], values: Mapping[str, Any]) -> str:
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


class DSPy(Conversation):
    """A module. Its inputs are those of its signature, or the parameters of its own `forward`."""

    _NOT_THE_ANSWER = ("reasoning", "trajectory", "history", "termination_reason")

    def start(self) -> None:
        self._sdk = import_module("dspy")
        agent = self.agent = self.own_agent(of_class("dspy", "Module", "Tool", "History"))
        self._is_custom = not type(agent).forward.__module__.startswith("dspy.")
        self._signature = getattr(getattr(agent, "predict", agent), "signature", None)
        self._is_react = isinstance(agent, self._sdk.ReAct) and "submit" in agent.tools
        self._types, required = self._inputs()
        given = self.vars_and_deps("the module's inputs")
        self._values = {name: given[name] for name in self._types if name in given}
        named = ["history"] if self._is_react or "history" in self._types else []
        self._history_input = next(iter(self._taking(self._sdk.History) + named), None)
        others = [self._history_input, *self._taking(self._sdk.Image, self._sdk.File)]
        texts = [name for name in self._types if name not in others]
        self._texts = [name for name in texts if name in required] or texts[:1]
        self._events: list[dict[str, Any]] = []

    def _inputs(self) -> tuple[dict[str, Any], list[str]]:
        """The type of each input, and which inputs have no default."""
        if not self._is_custom and self._signature:
            fields = self._signature.input_fields
            required = [name for name, field in fields.items() if field.is_required()]
            return {name: field.annotation for name, field in fields.items()}, required
        forward, hints = type(self.agent).forward, {}
        with suppress(NameError):
            hints = get_type_hints(forward)
        _, *parameters = inspect.signature(forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty]
        return {p.name: hints.get(p.name) for p in named}, required

    def _taking(self, *kinds: type) -> list[str]:
        return [
            name
            for name, hint in self._types.items()
            if any(kind in (hint, *get_args(hint)) for kind in kinds)
        ]

    def say(self, message: UserMessage) -> Any:
        if not self.run.turns:
            self._input = _input_for(message.text, self._texts, self._values)
            self._events = self._earlier_events()
        inputs = self._values | {self._input: message.text} | self._files(message.attachments)
        history = {}
        if self._history_input:
            history[self._history_input] = self._sdk.History(messages=self._events)
        elif self.run.history or (self.run.turns and not self._is_custom):
            raise CannotTakeError(
                "the module cannot see earlier messages. Give it a dspy.History input."
            )
        result = self.agent(**inputs | history)
        if not isinstance(result, self._sdk.Prediction):
            self._events += [inputs | {self._output_name(): result}]
            return result
        fields = dict(result.items())
        if fields.get("termination_reason") == "forced_submit":
            raise UnfinishedTurnError(
                "ReAct forced an answer, since the model had not called submit. It reached "
                "max_iters or its context window, or gave a reply with no readable tool call."
            )
        if isinstance(fields.get("history"), self._sdk.History):
            self._events = list(fields["history"].messages)
        else:
            self._events += [inputs | fields]
        answer = {k: v for k, v in fields.items() if k not in self._NOT_THE_ANSWER} or fields
        return next(iter(answer.values())) if len(answer) == 1 else answer

    def _output_name(self) -> str:
        """The field in which a history holds a reply."""
        outputs = [name for p in self.agent.predictors() for name in p.signature.output_fields]
        if "next_thought" in outputs:  # ReAct shows the model no other text of an earlier turn.
            return "next_thought"
        return str(outputs[-1]) if outputs else "answer"

    def _earlier_events(self) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for earlier in self.run.history:
            name = self._input if earlier.role == "user" else self._output_name()
            if earlier.role == "user" or not events or name in events[-1]:
                events.append({})
            events[-1][name] = earlier.content
        return events

    def _files(self, attachments: Sequence[Attachment]) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for file in attachments:
            if file.is_image:
                value = self._sdk.Image(url=file.data_url)
            else:
                value = self._sdk.File(file_data=file.data_url, filename=file.name)
            for name in self._taking(type(value)):
                if get_origin(self._types[name]) is list:
                    inputs.setdefault(name, []).append(value)
                    break
                if inputs.setdefault(name, value) is value:
                    break
            else:
                kind = type(value).__name__
                raise CannotTakeError(f"the module has no free dspy.{kind} input for {file.name}")
        return inputs


def _refuse_memory(*owners: Any) -> None:
    if any(owner.memory for owner in owners):
        raise CannotTakeError(
            "crewai's memory would show each attempt what the others did. Turn it off in evals."
        )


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
        if values := self.vars_and_deps("crewai's inputs"):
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
        self._values = self.vars_and_deps("crewai's inputs")

    def say(self, message: UserMessage) -> Any:
        crew = self.agent.copy()
        crew.stream = False
        if not self.run.turns:
            names = [name for name in crew.fetch_inputs() if re.fullmatch(r"[\w-]+", name)]
            self._input = _input_for(message.text, sorted(names), self._values)
        inputs = self._values | {self._input: message.text}
        if earlier := history_of(self.run):
            inputs["crew_chat_messages"] = json.dumps(earlier)
        result = crew.kickoff(inputs, **_crewai_files(self.run, message))
        return result.pydantic or result.json_dict or result.raw
