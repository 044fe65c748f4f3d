"""Read a conversation that was logged as a list of messages."""

from typing import Any

from agentic_test.dialects.json_access import Json, text
from agentic_test.dialects.openai.chat import read_tool_requests
from agentic_test.errors import InputError
from agentic_test.trace.importers.calls import Conversation, LoggedCall, conversation_of
from agentic_test.trace.importers.messages import UnreadableMessage, chat_messages, chat_tools

# Each reply is read with all the messages before it, so the time grows with the square of this.
MAX_MESSAGES = 2_000


def is_message(value: Any) -> bool:
    """Whether a value has the form of one message."""
    return isinstance(value, dict) and "role" in value


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, bare or under `messages`."""
    if isinstance(value, dict):
        return isinstance(value.get("messages"), list)
    return isinstance(value, list) and any(map(is_message, value))


def _unasked(messages: list[Json], asked: set[str]) -> str | None:
    """Note the calls in these messages, and say so if one is the result of no earlier call."""
    for message in messages:
        asked |= {key for ask in read_tool_requests(message) for key in (ask.id, ask.name)}
        given = text(message, "tool_call_id") or text(message, "name")
        if message["role"] == "tool" and (given not in asked if given else not asked):
            return "the log has the result of a tool, and lacks the call that asked for it"
    return None


def read_conversation(value: Any, number: int, place: str) -> Conversation:
    """Each message of the assistant is one model call. `place` says where it is, for errors."""
    outer: Json = value if isinstance(value, dict) else {"messages": value}
    if len(outer["messages"]) > MAX_MESSAGES:
        raise InputError(f"{place} has over {MAX_MESSAGES:,} messages. Split the conversation.")
    model, tools = text(outer, "model"), chat_tools(outer.get("tools"))
    system = {"role": "system", "content": outer.get("system")}
    history, calls = chat_messages(system) if system["content"] else [], []
    asked: set[str] = set()
    doubt = None
    for position, message in enumerate(outer["messages"], 1):
        try:
            *results, last = chat_messages(message)
        except UnreadableMessage as error:
            raise InputError(
                f"{place}, message {position}: {error}. Log it as OpenAI's Chat Completions or "
                "Anthropic's Messages API takes it."
            ) from None
        history += results
        doubt = doubt or _unasked([*results, last], asked)
        if last["role"] == "assistant":
            calls.append(LoggedCall(list(history), [last], model, tools, doubt=doubt))
        history.append(last)
    if history and history[-1]["role"] == "tool":  # The model never answered these results.
        calls.append(LoggedCall(history, None, model, tools, error=""))
    given = (outer.get(key) for key in ("id", "conversation_id", "session_id", "thread_id"))
    name = next((str(id) for id in given if isinstance(id, str | int)), f"conversation {number}")
    return conversation_of(name, calls)
