"""Read spans from OTLP's JSON and from Jaeger's, and the model call that a span reports.

OpenTelemetry's `gen_ai` conventions have put messages in numbered attributes, then in events, and
now in attributes that hold JSON. OpenInference has numbered attributes of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from agentic_test.dialects.conversation import Usage
from agentic_test.dialects.json_access import Json, at, count, obj, objs, text
from agentic_test.trace.importers.calls import (
    LoggedCall,
    UnreadableMessage,
    chat_messages,
    chat_tools,
)
from agentic_test.wire.jsontext import NOT_JSON, parse

_GENERATIONS = ("chat", "text_completion", "completion", "generate_content")
# OpenInference writes this in place of what it was told to hide.
_HIDDEN = "__REDACTED__"
_CACHE_READ = ("cache_read.input_tokens", "cache_read_input_tokens", "prompt_details.cache_read")
_CACHE_WRITTEN = (
    *("cache_creation.input_tokens", "cache_write.input_tokens"),
    *("cache_creation_input_tokens", "prompt_details.cache_write"),
)
_MESSAGE_EVENTS = {
    f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")
}


class Event(NamedTuple):
    """An event of a span, or a log record that belongs to one."""

    trace_id: str
    span_id: str
    name: str
    fields: Json


class Span(NamedTuple):
    """One span. `scope` names the instrumentation, and times are in nanoseconds."""

    trace_id: str
    id: str
    parent_id: str
    scope: str
    start: int
    end: int
    attributes: Json
    failed: bool
    # How many attributes and events the SDK dropped, because they were over its limits.
    dropped: int


def is_export(value: Any) -> bool:
    """Whether a value is a batch of OTLP or an answer of Jaeger."""
    if not isinstance(value, dict):
        return False
    otlp = {"resourceSpans", "resource_spans", "resourceLogs", "resourceMetrics", "batches"}
    traces = objs(value, "data") or [value]
    return not otlp.isdisjoint(value) or all("traceID" in t and "spans" in t for t in traces)


def _integer(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        return int(value)
    return 0


def _value(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    kind, value = next(iter(obj(typed).items()), ("", None))
    if kind.startswith("array"):
        return [_value(item) for item in objs(value, "values")]
    if kind.startswith("kvlist"):
        return _attributes(value, "values")
    return _integer(value) if kind.startswith("int") else value


def _attributes(holder: Any, key: str = "attributes") -> Json:
    return {text(pair, "key"): _value(pair.get("value")) for pair in objs(holder, key)}


def _either(holder: Json, camel: str, snake: str) -> Any:
    """Protobuf's JSON may spell a field in both ways."""
    return holder.get(camel, holder.get(snake))


def _otlp_span(span: Json, scope: str) -> Iterator[Span | Event]:
    trace_id = str(_either(span, "traceId", "trace_id") or "")
    id = str(_either(span, "spanId", "span_id") or "")
    yield Span(
        trace_id,
        id,
        str(_either(span, "parentSpanId", "parent_span_id") or ""),
        scope,
        _integer(_either(span, "startTimeUnixNano", "start_time_unix_nano")),
        _integer(_either(span, "endTimeUnixNano", "end_time_unix_nano")),
        _attributes(span),
        at(span, "status", "code") in (2, "STATUS_CODE_ERROR"),
        count(span, "droppedAttributesCount") + count(span, "droppedEventsCount"),
    )
    for event in objs(span, "events"):
        yield Event(trace_id, id, text(event, "name"), _attributes(event))


def _otlp(batch: Json) -> Iterator[Span | Event]:
    for resource in objs(_either(batch, "resourceSpans", "resource_spans") or batch.get("batches")):
        scopes = _either(resource, "scopeSpans", "scope_spans")
        for scope in objs(scopes or resource.get("instrumentationLibrarySpans")):
            name = text(scope, "scope", "name") or text(scope, "instrumentationLibrary", "name")
            for span in objs(scope, "spans"):
                yield from _otlp_span(span, name)
    for resource in objs(batch, "resourceLogs"):
        for record in (r for s in objs(resource, "scopeLogs") for r in objs(s, "logRecords")):
            fields = _attributes(record)
            name = text(record, "eventName") or text(fields, "event.name")
            fields |= obj(_value(record.get("body")))
            yield Event(text(record, "traceId"), text(record, "spanId"), name, fields)


def _jaeger(span: Json) -> Iterator[Span | Event]:
    def pairs(holder: Json, key: str) -> Json:
        return {text(pair, "key"): pair.get("value") for pair in objs(holder, key)}

    tags, trace_id, id = pairs(span, "tags"), text(span, "traceID"), text(span, "spanID")
    references = objs(span, "references")
    parents = (text(one, "spanID") for one in references if one.get("refType") == "CHILD_OF")
    start = _integer(span.get("startTime")) * 1000
    yield Span(
        trace_id,
        id,
        next(parents, text(span, "parentSpanID")),
        text(tags, "otel.scope.name") or text(tags, "otel.library.name"),
        start,
        start + _integer(span.get("duration")) * 1000,
        tags,
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        _integer(tags.get("otel.dropped_attributes_count")),
    )
    for log in objs(span, "logs"):
        fields = pairs(log, "fields")
        yield Event(trace_id, id, text(fields, "event"), fields)


def spans_and_events(export: Json) -> Iterator[Span | Event]:
    """Everything in one batch, in the order of the file."""
    yield from _otlp(export)
    for trace in objs(export, "data") or [export]:
        for span in objs(trace, "spans"):
            yield from _jaeger(span)


def is_generation(attributes: Json) -> bool:
    """Whether a span is one model call, and not an agent, a tool or an embedding."""
    if kind := attributes.get("openinference.span.kind"):
        return bool(kind == "LLM")
    if operation := attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type"):
        return operation in _GENERATIONS
    model = attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model")
    has_content = any(key.startswith(("gen_ai.completion", "gen_ai.output")) for key in attributes)
    return has_content or (bool(model) and "embed" not in str(model))


def _parsed(value: Any) -> Any:
    return parse(value) if isinstance(value, str) else value


def _decoded(value: Any) -> Any:
    if (parsed := _parsed(value)) is NOT_JSON:
        raise UnreadableMessage("they are not JSON; a limit on attributes may have cut them")
    return parsed


def _numbered(attributes: Json, prefix: str) -> list[Json]:
    """The items of a list that was flattened into keys such as `prefix.0.name`."""
    items: dict[int, Json] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            number, _, rest = key[len(prefix) :].partition(".")
            if number.isdecimal() and len(number) < 9:
                items.setdefault(int(number), {})[rest] = value
    return [items[number] for number in sorted(items)]


def _openinference_message(item: Json) -> Json:
    blocks = _numbered(item, "message.contents.")
    if _HIDDEN in item.values():
        raise UnreadableMessage("the instrumentation has hidden them")
    # Anthropic's instrumentation lists each call both among the contents and by itself.
    calls = _numbered(item, "message.tool_calls.") or [b for b in blocks if "tool_call.id" in b]
    texts = (b for b in blocks if text(b, "message_content.type") in ("text", ""))
    return {
        "role": item.get("message.role"),
        "name": item.get("message.name"),
        "tool_call_id": item.get("message.tool_call_id"),
        "content": item.get("message.content")
        or "".join(text(b, "message_content.text") for b in texts),
        "function_call": {
            "name": item.get("message.function_call_name"),
            "arguments": item.get("message.function_call_arguments_json"),
        },
        "tool_calls": [
            {
                "id": call.get("tool_call.id"),
                "name": call.get("tool_call.function.name"),
                "arguments": call.get("tool_call.function.arguments"),
            }
            for call in calls
        ],
    }


def _numbered_message(item: Json, role: str) -> Json:
    content = item.get("content")
    if isinstance(content, str) and content.startswith("[{") and item.get("role") != "tool":
        blocks = parse(content)  # Content blocks are written as JSON.
        if isinstance(blocks, list) and all(text(block, "type") for block in blocks):
            content = blocks
    fields = ("name", "arguments")
    function = {key: item.get(f"function_call.{key}") for key in fields}
    calls = _numbered(item, "tool_calls.")
    for call in calls:
        call |= {key: call[f"function.{key}"] for key in fields if f"function.{key}" in call}
    if not (item.keys() - {"role", "finish_reason"} or role == "user"):
        raise UnreadableMessage("a message has no content")
    item = item | {"content": content, "tool_calls": calls, "function_call": function}
    return {"role": role} | item


def _event_fields(event: Event) -> Json:
    """An event of a span has no body, so instrumentations put that in an attribute."""
    body = event.fields.get("gen_ai.event.content")
    return event.fields if body is None else obj(_decoded(body))


def _event_message(fields: Json, role: str) -> Json:
    calls = _decoded(fields.get("tool_calls"))
    has_arguments = all("arguments" in (obj(call, "function") or call) for call in objs(calls))
    if not (has_arguments and ("content" in fields or calls)):
        raise UnreadableMessage("its events have no content. Have the instrumentation capture it")
    return {"role": role} | fields | {"tool_calls": calls}


def _sent(attributes: Json, events: Sequence[Event]) -> list[Any]:
    if given := attributes.get("gen_ai.input.messages") or attributes.get("gen_ai.prompt"):
        system = attributes.get("gen_ai.system_instructions")
        parts = _parsed(system)
        opening = [{"role": "system", "parts": parts if isinstance(parts, list) else system}]
        return [*opening[: bool(system)], *_listed(_decoded(given))]
    return (
        [_openinference_message(item) for item in _numbered(attributes, "llm.input_messages.")]
        or [_numbered_message(item, "user") for item in _numbered(attributes, "gen_ai.prompt.")]
        or [
            _event_message(_event_fields(event), _MESSAGE_EVENTS[event.name])
            for event in events
            if event.name in _MESSAGE_EVENTS
        ]
    )


def _received(attributes: Json, events: Sequence[Event]) -> list[Any]:
    if given := attributes.get("gen_ai.output.messages") or attributes.get("gen_ai.completion"):
        return _listed(_decoded(given))
    choices = (_event_fields(event) for event in events if event.name == "gen_ai.choice")
    return (
        [_openinference_message(item) for item in _numbered(attributes, "llm.output_messages.")]
        or [_numbered_message(i, "assistant") for i in _numbered(attributes, "gen_ai.completion.")]
        or [_event_message(obj(_decoded(c.get("message"))), "assistant") for c in choices]
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tools(attributes: Json) -> list[Json]:
    functions = _numbered(attributes, "llm.request.functions.")
    return chat_tools(
        _parsed(attributes.get("gen_ai.tool.definitions"))
        or [_parsed(tool.get("tool.json_schema")) for tool in _numbered(attributes, "llm.tools.")]
        or [tool | {"parameters": obj(_parsed(tool.get("parameters")))} for tool in functions]
    )


def _tokens(attributes: Json, *names: str) -> int | None:
    for name in names:
        value = attributes.get(f"gen_ai.usage.{name}", attributes.get(f"llm.token_count.{name}"))
        if (digits := str(value).removesuffix(".0")).isdecimal() and len(digits) < 16:
            return int(digits)
    return None


def _usage(attributes: Json) -> Usage | None:
    sent = _tokens(attributes, "input_tokens", "prompt_tokens", "prompt")
    received = _tokens(attributes, "output_tokens", "completion_tokens", "completion")
    if sent is None or received is None or not sent + received:
        return None
    read, written = _tokens(attributes, *_CACHE_READ), _tokens(attributes, *_CACHE_WRITTEN)
    cached = (read or 0) + (written or 0)
    # The conventions count cached tokens as input. An input below them cannot have done so.
    return Usage(sent if sent >= cached else sent + cached, received, read or 0, written or 0)


def read_call(span: Span, events: Sequence[Event]) -> LoggedCall:
    """The model call that a span reports."""
    attributes = span.attributes
    for event in events:
        if event.name.startswith(("gen_ai.content.", "gen_ai.client.inference")):
            attributes = event.fields | attributes
    names = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model")
    reasons = _listed(
        attributes.get("gen_ai.response.finish_reasons") or attributes.get("llm.finish_reason")
    )
    call = LoggedCall(
        model=next(filter(None, (text(attributes, name) for name in names)), ""),
        tools=_tools(attributes),
        usage=_usage(attributes),
        finish_reason=str(reasons[0]) if reasons[0] else None,
        reply_id=text(attributes, "gen_ai.response.id"),
    )
    if span.failed:
        call.error = f"an error ({text(attributes, 'error.type') or 'see its span'})"
    for field, read in (("sent", _sent), ("received", _received)):
        try:
            messages = [one for given in read(attributes, events) for one in chat_messages(given)]
            setattr(call, field, messages or None)
        except UnreadableMessage as error:
            call.doubt = f"the messages of the span {span.id} cannot be read: {error}"
    if span.dropped:
        call.doubt = (
            f"the span {span.id} has lost attributes or events. Raise OTEL_ATTRIBUTE_COUNT_LIMIT"
        )
    has_calls = any("tool_calls" in message for message in call.received or ())
    ended_in_a_call = any(str(reason).startswith(("tool_call", "tool_use")) for reason in reasons)
    if call.received and ended_in_a_call and not has_calls:
        call.doubt = f"the span {span.id} ended in a tool call that it does not hold"
    return call
