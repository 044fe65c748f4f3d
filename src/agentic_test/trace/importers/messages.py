"""Read one logged message, in whichever convention it was written.

One rule holds for all. Each text and tool call is read, or is listed here as harmless, or makes the
message unreadable. What the log has left out is unknown, and not empty.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

from agentic_test.dialects.bedrock.converse import BedrockConverse
from agentic_test.dialects.conversation import ToolRequest
from agentic_test.dialects.google.gemini import Gemini
from agentic_test.dialects.json_access import Json, at, obj, objs, text
from agentic_test.dialects.openai.chat import read_tool_requests, write_tool_request
from agentic_test.dialects.openai.responses import OpenAIResponses
from agentic_test.wire.jsontext import compact

# The arguments of a call that was logged without them. Another copy of the call may have them.
UNKNOWN_ARGUMENTS = "(not in the log)"
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "function": "tool",
    "model": "assistant",
}
_RESULTS = frozenset(("tool_result", "tool_call_response", "toolResult"))
_TEXT_FIELDS = ("text", "content", "refusal", "transcript")
_TEXT_BLOCK = frozenset(("type", *_TEXT_FIELDS))
_ARGUMENT_FIELDS = ("arguments", "input", "args")
_CALL_FIELDS = frozenset(("tool_calls", "toolCalls", "function_call", "executed_tools"))
# Fields of a reply, or of a block of text, that we read or that hold nothing for the user.
_KNOWN_FIELD = re.compile(
    r"role|content|parts|text|refusal|audio|transcript|tool_plan|function_call|tool_calls"
    r"|executed_tools|(.*_)?(id|name|type|model|reason|status|metadata|usage|error|at|time|date)"
    r"|timestamp|(reasoning|thinking|thought).*|annotations|citations|logprobs|images"
    r"|provider_specific_fields"
)
_REASONING = ("reason", "think", "redacted_thinking")
_MEDIA_BLOCK = re.compile(
    r"(input_|output_)?(image|video|audio|file|document)(_url|-url)?|blob|uri|binary"
    r"|(inline|file)(Data|_data)"
)
# Other blocks that hold nothing for the user: media, sources, and what a provider's tool returned.
_HARMLESS_BLOCK = re.compile(
    rf"{_MEDIA_BLOCK.pattern}"
    r"|compaction|citation|container_upload|mcp_list_tools|.*_(result|response|call_output)"
    r"|reasoningContent|codeExecutionResult|cachePoint"
)
# Instrumentations name a built-in tool of the Responses API by the type of its item.
_BUILT_IN_CALL = re.compile(
    r"((web|file|tool)_search|code_interpreter|image_generation|computer|(local_)?shell"
    r"|apply_patch)_call"
)
# What instrumentations write in place of a text, or of its end.
_REMOVED = re.compile(
    r"(?i)^(__REDACTED__|redacted-by-litellm)$|\.\.\. ?truncated$"
    r"|[\[<(](truncated|[^\[<(]*\d[^\[<(]*truncated)[^\]>)]{0,30}[\]>)]$"
)
_MAY_BE_REMOVED = re.compile("redacted|truncated")
_SENTENCE = re.compile(r"[^\W\d]{2},? [^\W\d]")


class UnreadableMessage(Exception):
    """A message may hold a text or a tool call, in a form that we do not know."""


class AbsentContent(UnreadableMessage):
    """The log has left out a part of a message. Another copy of the message may be whole."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. Have the instrumentation capture content, in full")


class LoggedMessage(Struct):
    """What a message holds. `results` are messages of Chat Completions."""

    role: str
    texts: list[str] = field(default_factory=list)
    commentary: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    asks: list[ToolRequest] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    # A user's images and other files, as the blocks that the log has.
    media: list[Json] = field(default_factory=list)
    refused: bool = False
    # True if it has no content at all, not even an empty one.
    is_blank: bool = False
    # A field that we do not know, and that may hold a text or a tool call.
    unread_field: str = ""

    def as_history(self) -> list[Json]:
        """The message as Chat Completions takes it. Each tool result becomes its own."""
        written: Json = {"role": self.role, "content": "".join(self.commentary + self.texts)}
        if self.results and not (written["content"] or self.asks):
            return self.results
        if self.media:
            written["media"] = self.media
        for ask in self.asks:
            if ask.by_provider:
                ran = {"type": ask.name, "arguments": ask.arguments_text}
                written.setdefault("executed_tools", []).append(ran)
            else:
                written.setdefault("tool_calls", []).append(write_tool_request(ask))
        return [*self.results, written]


def _first_of(holder: Json, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def _whole(value: Any) -> Any:
    # The pattern is slow, and few texts can match it.
    if (
        isinstance(value, str)
        and _MAY_BE_REMOVED.search(end := value[-50:].lower())
        and _REMOVED.search(end)
    ):
        raise AbsentContent("the instrumentation has hidden or cut a text")
    return value


def _may_be_output(value: Any) -> bool:
    """Whether a value holds a sentence, or something that looks like a tool call."""
    if isinstance(value, dict):
        is_call = "name" in value and not value.keys().isdisjoint(_ARGUMENT_FIELDS)
        return is_call or any(map(_may_be_output, value.values()))
    if isinstance(value, list):
        return any(map(_may_be_output, value))
    return isinstance(value, str) and bool(_SENTENCE.search(value))


@lru_cache(maxsize=1024)
def _is_known_field(name: str) -> bool:
    return bool(_KNOWN_FIELD.fullmatch(name))


def _unread_field(holder: Json) -> str:
    for key, value in holder.items():
        if value and not _is_known_field(key) and _may_be_output(value):
            return key
    return ""


def _blocks(message: Json) -> list[Json]:
    """The blocks of a message, and those that Chat Completions has fields for."""
    parts, content = message.get("parts"), message.get("content", message.get("text"))
    blocks = []
    for given in (parts, None if content == parts else content):
        if given is not None:
            for item in given if isinstance(given, list) else (given,):
                if isinstance(item, dict):
                    blocks.append(item)
                elif item is not None:
                    blocks.append({"type": "text", "text": item})
    if refusal := message.get("refusal"):
        blocks.append({"type": "refusal", "refusal": refusal})
    if "audio" in message and (transcript := at(message, "audio", "transcript")):
        blocks.append({"type": "text", "text": transcript})
    if plan := message.get("tool_plan"):
        blocks.append({"type": "text", "text": plan, "phase": "commentary"})
    return blocks


def _call(given: Json) -> ToolRequest:
    """A tool call. Its name and arguments are beside its id, or in an object of their own."""
    if "custom" in given and text(given, "custom", "name"):
        return read_tool_requests({"tool_calls": [given]})[0]
    call = given | obj(given, "function") if "function" in given else given
    id, name = _first_of(call, ("call_id", "id")), text(call.get("name"))
    if not name:
        raise UnreadableMessage("its tool calls are in an unknown form")
    ask = ToolRequest.read(id, name, _whole(_first_of(call, _ARGUMENT_FIELDS)))
    if call.keys().isdisjoint(_ARGUMENT_FIELDS):
        ask = replace(ask, arguments=UNKNOWN_ARGUMENTS)
    if _BUILT_IN_CALL.fullmatch(name):
        (built_in,) = _calls_in({"type": name})
        ask = replace(ask, name=built_in.name, by_provider=built_in.by_provider)
    elif call.get("builtin") is True or ask.id.startswith("srvtoolu_"):
        ask = replace(ask, by_provider=True)
    if call.get("namespace"):
        ask = replace(ask, namespace=text(call, "namespace"))
    return ask


def _provider_call(block: Json) -> ToolRequest:
    """OpenTelemetry's conventions leave the form of `server_tool_call` to each provider."""
    if body := obj(block, "server_tool_call"):
        rest = {key: value for key, value in body.items() if key not in ("type", "status")}
        arguments = _first_of(body, (*_ARGUMENT_FIELDS, "action")) or rest
        block = {"name": body.get("type")} | block | {"arguments": arguments}
    failed = bool(body.get("error")) or body.get("status") == "failed"
    return replace(_call(block), by_provider=True, is_error=failed)


def _calls_in(block: Json) -> tuple[ToolRequest, ...]:
    """The tool calls in a block that is in a provider's own form."""
    if "type" in block:
        reply = OpenAIResponses().read_answer({"output": [block]})
    elif "toolUse" in block:
        reply = BedrockConverse().read_answer({"output": {"message": {"content": [block]}}})
    else:
        reply = Gemini().read_answer({"candidates": [{"content": {"parts": [block]}}]})
    return tuple(ask for ask in (reply.asks if reply else ()) if ask.name)


def _result(given: Json, *keys: str) -> Json:
    """A tool's result, whose value is under one of these keys."""
    # Anthropic's API takes a result with no content as an empty one.
    if given.keys().isdisjoint((*keys, "tool_use_id")):
        raise AbsentContent("a tool's result has no content")
    value = _whole(_first_of(given, keys))
    blocks = objs(value) if isinstance(value, list) else []
    if blocks and all(b.keys() == {"type", "content"} for b in blocks):
        value = [{"type": block["type"], "text": block["content"]} for block in blocks]
    id = _first_of(given, ("tool_call_id", "tool_use_id", "toolUseId", "id"))
    result = {"role": "tool", "tool_call_id": id, "name": given.get("name"), "content": value}
    if given.get("is_error") in (True, "true") or given.get("status") == "error":
        result["is_error"] = True
    return result


def _kind(block: Json) -> str:
    """Gemini's and Bedrock's blocks have no type, and are known by their field."""
    if block.get("thought") is True:
        return "reasoning"
    if (kind := block.get("type")) and isinstance(kind, str):
        return kind
    if "type" not in block and "text" in block:
        return "text"
    return next(iter(block), "")


def media_in(message: Json) -> list[Json]:
    """The blocks with an image or another file, in a message as it was sent or imported."""
    blocks = [block for block in _blocks(message) if _MEDIA_BLOCK.fullmatch(_kind(block))]
    images = message.get("images")  # As Ollama takes them.
    bare = [{"data": image} for image in images] if isinstance(images, list) else []
    return [*objs(message, "media"), *blocks, *bare]


def _read_text(block: Json, read: LoggedMessage) -> None:
    said = _whole(_first_of(block, _TEXT_FIELDS))
    if said is None:
        raise AbsentContent("a text has no content")
    if not isinstance(said, str):
        said = compact(said)
    if block.get("phase") == "commentary":
        read.commentary.append(said)
    else:
        read.texts.append(said)
    read.refused = read.refused or block.get("type") == "refusal"
    if not (read.unread_field or _TEXT_BLOCK.issuperset(block)):
        read.unread_field = _unread_field(block)


def _read_block(block: Json, read: LoggedMessage) -> None:
    kind, is_reply = _kind(block), read.role == "assistant"
    if kind.startswith(_REASONING):
        read.thoughts.append(text(block, "text") or text(block, "content"))
    elif kind.endswith("text") or kind == "refusal" or "transcript" in block:
        _read_text(block, read)
    elif kind in ("tool_use", "tool_call"):
        read.asks.append(_call(block))
    elif kind.endswith(("_tool_use", "server_tool_call")):
        read.asks.append(_provider_call(block))
    elif kind in _RESULTS and not (is_reply and block.get("builtin")):
        given = obj(block, "toolResult") or block
        read.results.append(_result(given, "response", "result", "content"))
    elif read.role == "user" and _MEDIA_BLOCK.fullmatch(kind):
        read.media.append(block)
    elif is_reply and (asks := _calls_in(block)):
        read.asks += asks
    elif is_reply and not _HARMLESS_BLOCK.fullmatch(kind):
        raise UnreadableMessage(f'it has a block of the unknown type "{kind[:40]}"')


def _listed_calls(message: Json) -> list[ToolRequest]:
    """The tool calls that are in fields of the message, and not among its blocks."""
    listed, calls = message.get("tool_calls"), objs(message, "tool_calls")
    is_all = not listed or calls in (listed, [listed])
    if not is_all or message.get("toolCalls"):
        raise UnreadableMessage("its tool calls are in an unknown form")
    calls += [call for call in objs(message, "function_call") if any(call.values())]
    asks = list(map(_call, calls))
    if ran := message.get("executed_tools"):
        asks += read_tool_requests({"executed_tools": ran})
    return asks


def read_message(message: Any) -> LoggedMessage:
    """Read a message of OpenAI, Anthropic or OpenTelemetry. Raises UnreadableMessage."""
    if not isinstance(message, dict):
        raise UnreadableMessage("it is not an object")
    if not (role := _ROLES.get(text(message.get("role")).lower())):
        given = compact(message.get("role"))[:40]
        raise UnreadableMessage(f"its role is {given}, and not one of {', '.join(_ROLES)}")
    read, blocks = LoggedMessage(role), _blocks(message)
    if role == "tool" and _RESULTS.isdisjoint(map(_kind, blocks)):
        read.results.append(_result(message, "parts", "content"))
        return read
    for block in blocks:
        _read_block(block, read)
    if not _CALL_FIELDS.isdisjoint(message) and any(map(message.get, _CALL_FIELDS)):
        # Some list each call both among the blocks and by itself.
        among_blocks = [(ask.id, ask.name) for ask in read.asks]
        for ask in _listed_calls(message):
            if (ask.id, ask.name) in among_blocks:
                among_blocks.remove((ask.id, ask.name))
            else:
                read.asks.append(ask)
    if message.get("phase") == "commentary":
        read.texts, read.commentary = [], read.commentary + read.texts
    read.is_blank = not (blocks or read.asks or message.get("content") == [])
    if role == "assistant":
        read.unread_field = read.unread_field or _unread_field(message)
    return read


def chat_tools(tools: Any) -> list[Json]:
    """Tool definitions, with or without OpenAI's wrapper, and out of their namespaces."""
    functions = []
    for tool in objs(tools):
        if tool.get("type") == "namespace" and "tools" in tool:
            functions += [one | {"namespace": text(tool, "name")} for one in objs(tool, "tools")]
        else:
            functions += objs(tool, "function_declarations") or [obj(tool, "function") or tool]
    return [{"type": "function", "function": function} for function in functions]
