"""Read the model call that a span reports.

OpenTelemetry's `gen_ai` conventions have put messages in numbered attributes, then in events, and
now in attributes that hold JSON. OpenInference has numbered attributes of its own, and the SDK's
whole answer. A span may use several of these, and none need be complete, so we read them all.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from agentic_test.dialects.conversation import Reply, Usage
from agentic_test.dialects.evidence import TOOL_STOPS
from agentic_test.dialects.json_access import Json, at, obj, objs, text
from agentic_test.trace.importers.calls import LoggedCall
from agentic_test.trace.importers.exports import Event, Span
from agentic_test.trace.importers.messages import (
    AbsentContent,
    LoggedMessage,
    chat_tools,
    read_message,
)
from agentic_test.trace.importers.numbered import Lists, lists_in, unflattened
from agentic_test.trace.importers.replies import combined, fuller_usage, provider_reply, reply_of
from agentic_test.wire.jsontext import NOT_JSON, encode, parse

_GENERATIONS = ("chat", "text_completion", "completion", "generate_content")
_MESSAGE_EVENTS = {
    f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")
}
_TOKEN_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "llm.usage.")
# The names of token counts. Those of the last pattern are a part of the input or the output.
_TOKENS = re.compile(
    r"(?P<sent>input_tokens|prompt(_tokens)?)|(?P<received>output_tokens|completion(_tokens)?)"
    r"|(?P<total>total(_tokens)?)|(?P<written>.*cache_(creation|write).*)"
    r"|(?P<read>.*(cache_read|cached|cache_hit).*)"
    r"|(?P<part>.*(details|reasoning|thought|thinking|audio|image|text|prediction|cache).*)"
)
# Where a provider is, for a span that has only its name. "openai" is not here, because
# instrumentations give that name to every server that OpenAI's SDK calls.
_HOSTS = {
    "anthropic": "api.anthropic.com",
    "aws|bedrock": "bedrock-runtime.us-east-1.amazonaws.com",
    r"az(ure)?\b": "openai.azure.com",
    "cerebras": "api.cerebras.ai",
    "cohere": "api.cohere.com",
    "deepseek": "api.deepseek.com",
    "fireworks": "api.fireworks.ai",
    "gcp|gemini|google|vertex": "generativelanguage.googleapis.com",
    "groq": "api.groq.com",
    "mistral": "api.mistral.ai",
    "moonshot": "api.moonshot.ai",
    "ollama": "localhost",
    "openrouter": "openrouter.ai",
    "perplexity": "api.perplexity.ai",
    "together": "api.together.xyz",
    "x_?ai": "api.x.ai",
}
_PROVIDER_TOOL = re.compile(
    r"web_(search|fetch)|file_search|code_(execution|interpreter)|google_(search|maps)"
    r"|url_context|image_generation|mcp(_toolset)?$"
)
# The ends of the names of instrumentations that report the tools that a provider ran.
_SHOW_PROVIDER_TOOLS = (
    *("genai.openai", "genai.anthropic", "google_genai", "google_adk", "pydantic-ai"),
    *(
        f"openinference.instrumentation.{name}"
        for name in ("openai", "openai_agents", "anthropic", "langchain")
    ),
)
# One copy of a reply: a function that gives its messages, and whether those are choices.
# Otherwise they are the items of one reply.
_Copy = tuple[Callable[[], list[Any]], bool]
# The messages that the requests of one trace have sent so far, by their form in the export. Each
# request repeats those of the one before it.
History = dict[tuple[bool, bytes], tuple[LoggedMessage, list[Json]]]


def is_generation(span: Span) -> bool:
    """Whether a span is one model call, and not an agent, a tool or an embedding."""
    attributes = span.attributes
    if kind := attributes.get("openinference.span.kind"):
        # In llama-index, the method that only builds a request has a span of this kind too.
        return kind == "LLM" and not span.name.endswith("._prepare_chat_with_tools")
    if operation := attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type"):
        return operation in _GENERATIONS
    model = attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model")
    has_content = any(key.startswith(("gen_ai.completion", "gen_ai.output")) for key in attributes)
    return has_content or (bool(model) and "embed" not in str(model))


def first_text(attributes: Json, *names: str) -> str:
    """The first of these attributes that holds a text."""
    for name in names:
        if (value := attributes.get(name)) and isinstance(value, str):
            return value
    return ""


def parsed(value: Any) -> Any:
    """An attribute's value, which may be JSON text. It is NOT_JSON if it is other text."""
    return parse(value) if isinstance(value, str) else value


def _decoded(value: Any) -> Any:
    if (read := parsed(value)) is NOT_JSON:
        raise AbsentContent("its messages are not JSON; a limit on attributes may have cut them")
    return read


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _uncut(attributes: Json, items: list[Json]) -> list[Json]:
    """The items of a numbered list of messages. Raises AbsentContent if one was cut."""
    # A limit cuts each value at the same length, and leaves no mark but JSON that is broken.
    lengths = {len(one) for item in items for one in item.values() if isinstance(one, str)}
    for name, kind in (("input.value", "input.mime_type"), ("output.value", "output.mime_type")):
        if attributes.get(kind) == "application/json":
            value = text(attributes.get(name))
            if len(value) in lengths and parse(value) is NOT_JSON:
                raise AbsentContent("a limit on attributes has cut its messages")
    return items


def _flat_replies(attributes: Json, items: list[Json]) -> list[Any]:
    return [unflattened(item, "assistant") for item in _uncut(attributes, items)]


def _event_message(event: Event, has_json_content: bool) -> Json:
    fields = event.fields
    # An event of a span has no body, so instrumentations put that in an attribute.
    if "gen_ai.event.content" in fields:
        fields = obj(_decoded(fields["gen_ai.event.content"]))
    if event.name == "gen_ai.choice":
        given = _decoded(fields.get("message"))
        fields = given if isinstance(given, dict) else {"content": given}
    elif has_json_content:
        fields = fields | {"content": _decoded(fields.get("content"))}
    role = _MESSAGE_EVENTS.get(event.name, "assistant")
    return {"role": role} | fields | {"tool_calls": _decoded(fields.get("tool_calls"))}


def _event_messages(attributes: Json, events: Sequence[Event], *names: str) -> list[Any]:
    has_json_content = attributes.get("gen_ai.system") == "strands-agents"
    return [_event_message(event, has_json_content) for event in events if event.name in names]


def _json_messages(holder: Json, name: str) -> list[Any]:
    if not holder.get(name):
        return []
    return _listed(_decoded(holder[name]))


def _framework_messages(answer: Json) -> list[Any]:
    """The messages in a framework's own value: one message, or LangChain's generations."""
    if "tool_calls" in answer and "choices" not in answer:
        return [{"role": "assistant"} | answer]
    messages = []
    for generations in _listed(answer.get("generations")):
        for fields in (obj(one, "message", "kwargs") for one in objs(generations)):
            calls = objs(fields, "tool_calls") + objs(fields, "invalid_tool_calls")
            refusal = at(fields, "additional_kwargs", "refusal")
            message = {"role": "assistant", "tool_calls": calls, "refusal": refusal}
            messages.append(message | {"content": fields.get("content")})
    return messages


def _given(attributes: Json, lists: Lists, events: Sequence[Event]) -> tuple[list[Any], bool]:
    """The first copy of the request's messages, and whether they are flat."""
    for name in ("gen_ai.input.messages", "gen_ai.prompt"):
        if given := _json_messages(attributes, name):
            return given, False
    if items := lists.get("llm.input_messages") or lists.get("gen_ai.prompt"):
        return _uncut(attributes, items), True
    return _event_messages(attributes, events, *_MESSAGE_EVENTS), False


def _sent(
    attributes: Json, lists: Lists, events: Sequence[Event], history: History
) -> list[Json] | None:
    """The request's messages. Raises UnreadableMessage."""
    given, are_flat = _given(attributes, lists, events)
    if not given:
        return None
    sent: list[Json] = []
    system = attributes.get("gen_ai.system_instructions")
    if system and text(given[0], "role") != "system":
        parts = parsed(system)
        prompt = {"role": "system", "parts": parts if isinstance(parts, list) else system}
        sent += read_message(prompt).as_history()
    blanks = []
    for one in given:
        if (key := (are_flat, encode(one))) not in history:
            message = read_message(unflattened(one, "user") if are_flat else one)
            history[key] = message, message.as_history()
        message, written = history[key]
        # What we learn of a result later is noted in it, and is about one request.
        sent += map(dict.copy, written) if message.results else written
        if message.role == "user":
            blanks.append(message.is_blank)
    if blanks and all(blanks):
        raise AbsentContent("a message has no content")
    return sent


def _without_thoughts(copies: Sequence[list[LoggedMessage]]) -> None:
    """Remove the reasoning that one copy marks from the copies that give it as text."""
    thoughts = {thought for copy in copies for message in copy for thought in message.thoughts}
    if not thoughts:
        return
    for message in (message for copy in copies for message in copy if not message.thoughts):
        *before, last = message.texts or [""]
        message.texts = [*(said for said in before if said not in thoughts), last]


def _copies(
    span: Span, attributes: Json, lists: Lists, events: Sequence[Event], answer: Json
) -> Iterator[_Copy]:
    """The copies of its reply that a span has, apart from a provider's own answer."""
    choices = attributes.get("gen_ai.request.choice.count")
    has_choices = str(choices or 1) != "1" or len(objs(answer.get("choices"))) > 1
    if "tool_calls" in answer or "generations" in answer:
        yield partial(_framework_messages, answer), True
    if items := lists.get("llm.output_messages"):
        yield partial(_flat_replies, attributes, items), has_choices
    holders = [span.attributes, *[event.fields for event in events]]
    for name, are_choices in (("gen_ai.output.messages", has_choices), ("gen_ai.completion", True)):
        for holder in holders:
            if name in holder:
                yield partial(_json_messages, holder, name), are_choices
    if items := lists.get("gen_ai.completion"):
        yield partial(_flat_replies, attributes, items), True
    if events:
        yield partial(_event_messages, attributes, events, "gen_ai.choice"), True


def _read_reply(
    call: LoggedCall, span: Span, attributes: Json, lists: Lists, events: Sequence[Event]
) -> None:
    """Give the call all that the span's copies of its reply hold."""
    answer: Json = {}
    shown = text(attributes.get("output.value"))
    # That is the SDK's value, unless it only repeats JSON that the model wrote.
    holders = (key for key, value in attributes.items() if value == shown)
    if shown and not any(key.startswith("llm.output_m") for key in holders):
        answer = obj(parse(shown))
    read: list[tuple[list[LoggedMessage], bool]] = []
    reading = call.reading(f"the span {span.id}")
    if answer:
        with reading:
            call.received = provider_reply(answer)
    if call.received:
        call.usage = fuller_usage(call.usage, call.received.usage)
    for copy, are_choices in _copies(span, attributes, lists, events, answer):
        with reading:
            if given := copy():
                read.append((list(map(read_message, given)), are_choices))
    _without_thoughts([messages for messages, _ in read])
    for messages, are_choices in read:
        with reading:
            reply = reply_of(messages, call.usage, are_choices=are_choices)
            call.received = combined(call.received, reply)
    shown = shown.removeprefix("assistant: ")
    is_text = shown and not shown.startswith(("{", "[", "__REDACTED__"))
    if is_text and call.received and call.received.text:
        call.received = combined(call.received, Reply(shown))


def _tools(attributes: Json, lists: Lists) -> list[Json]:
    functions = lists.get("llm.request.functions", ())
    return chat_tools(
        parsed(attributes.get("gen_ai.tool.definitions"))
        or [parsed(tool.get("tool.json_schema")) for tool in lists.get("llm.tools", ())]
        or [tool | {"parameters": obj(parsed(tool.get("parameters")))} for tool in functions]
    )


@lru_cache(maxsize=8192)
def _kind_of_tokens(key: str) -> str | None:
    """The kind of tokens that an attribute counts, if it does."""
    if not key.startswith(_TOKEN_PREFIXES):
        return None
    if found := _TOKENS.fullmatch(name := key.split(".", 2)[2]):
        return found.lastgroup
    return "unknown" if "token" in name else None


def _usage(attributes: Json) -> Usage | None:
    counts: dict[str | None, int] = {}
    for key in filter(_kind_of_tokens, attributes):
        kind, digits = _kind_of_tokens(key), str(attributes[key]).removesuffix(".0")
        if digits.isdecimal() and len(digits) < 16:
            counts[kind] = max(int(digits), counts.get(kind, 0))
    if not {"sent", "received"} <= counts.keys():
        return None
    sent, received, total = counts["sent"], counts["received"], counts.get("total", 0)
    if not sent + received or (counts.get("unknown") and not total):
        return None
    read, written = counts.get("read", 0), counts.get("written", 0)
    # The conventions count cached tokens as input. These figures cannot have done so.
    if sent < read + written or total == sent + read + written + received:
        sent += read + written
    # Some count reasoning in the total alone.
    return Usage(sent, max(received, total - sent), read, written)


def _url(attributes: Json) -> str:
    """Where the call was sent, as far as the span tells."""
    names = ("url.full", "gen_ai.openai.api_base", "openai.api_base", "server.address")
    address = first_text(attributes, *names).partition("?")[0]
    if not address:
        names = ("llm.provider", "gen_ai.provider.name", "gen_ai.system", "llm.system")
        provider = first_text(attributes, *names).lower()
        address = next((host for name, host in _HOSTS.items() if re.match(name, provider)), "")
    if not address or "://" in address:
        return address
    if address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    return f"https://{address}{text(attributes, 'url.path') or '/'}"


def _note_failed_results(call: LoggedCall, attributes: Json) -> None:
    """Conventions have no flag for a failed result, but the provider's own request has."""
    request, failed = text(attributes.get("input.value")), []
    if '"is_error"' in request:
        blocks = (b for one in objs(parse(request), "messages") for b in objs(one, "content"))
        failed = [block.get("tool_use_id") for block in blocks if block.get("is_error") is True]
    is_gemini = "gemini" in call.model
    if not (failed or is_gemini):
        return
    for result in (message for message in call.sent or () if message["role"] == "tool"):
        if result["tool_call_id"] in failed or (
            is_gemini and at(parsed(result["content"]), "error")
        ):
            result["is_error"] = True


def _unwatched_tool(call: LoggedCall, span: Span) -> str | None:
    """A tool that the provider was allowed to run, if the span may leave out its calls."""
    if span.scope.endswith(_SHOW_PROVIDER_TOOLS) or any(ask.by_provider for ask in call.asks):
        return None
    for tool in (obj(one, "function") for one in call.tools):
        if (
            tool.keys().isdisjoint(("parameters", "input_schema"))
            and tool.get("type") != "function"
        ):
            names = [text(tool, "type"), text(tool, "name"), *tool]
            if name := next(filter(_PROVIDER_TOOL.match, names), None):
                return name
    return None


def read_call(span: Span, events: Sequence[Event], history: History | None = None) -> LoggedCall:
    """The model call that a span reports. The spans of one trace may share a `history`."""
    attributes = span.attributes
    for event in events:
        if event.name.startswith(("gen_ai.content.", "gen_ai.client.inference")):
            attributes = event.fields | attributes
    lists = lists_in(attributes)
    given = attributes.get("gen_ai.response.finish_reasons") or attributes.get("llm.finish_reason")
    if isinstance(given, str) and given.startswith('["'):
        given = parsed(given)
    reasons = [reason for reason in _listed(given) if isinstance(reason, str) and reason]
    tiers = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
    call = LoggedCall(
        model=first_text(
            attributes, "gen_ai.response.model", "llm.model_name", "gen_ai.request.model"
        ),
        tools=_tools(attributes, lists),
        usage=_usage(attributes),
        finish_reason=next(iter(reasons), None),
        reply_id=text(attributes, "gen_ai.response.id"),
        url=_url(attributes),
        service_tier=first_text(attributes, *tiers),
    )
    if span.failed:
        call.error = f"an error ({text(attributes, 'error.type') or 'see its span'})"
    with call.reading(f"the span {span.id}"):
        call.sent = _sent(attributes, lists, events, {} if history is None else history)
    _note_failed_results(call, attributes)
    _read_reply(call, span, attributes, lists, events)
    if call.received:
        call.reply_id = call.reply_id or call.received.id
        if call.sent:  # One whole copy is enough.
            call.missing_content = None
    has_ended_in_call = any(reason.lower().startswith(TOOL_STOPS) for reason in reasons)
    if span.dropped:
        call.is_partial = True
        call.missing_content = (
            f"the span {span.id} has lost attributes or events. Raise OTEL_ATTRIBUTE_COUNT_LIMIT"
        )
    elif call.received and has_ended_in_call and not call.asks:
        call.is_partial = True
        call.missing_content = f"the span {span.id} ended in a tool call that it does not hold"
    elif call.received and (tool := _unwatched_tool(call, span)):
        call.missing_content = (
            f"the provider may have run {tool}, which the span {span.id} would not show. Add "
            "OpenTelemetry's or OpenInference's instrumentation of the provider's SDK"
        )
    return call
