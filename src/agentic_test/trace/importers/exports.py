"""Read spans and their events from OTLP's JSON and from Jaeger's."""

from collections.abc import Iterator
from sys import intern
from typing import Any, NamedTuple

from agentic_test.dialects.json_access import Json, at, obj, objs, text

_DROPPED = (
    *("droppedAttributesCount", "dropped_attributes_count"),
    *("droppedEventsCount", "dropped_events_count"),
)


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
    name: str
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
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return 0


def _value(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not (isinstance(typed, dict) and typed):
        return None
    if "stringValue" in typed:
        return typed["stringValue"]
    value = typed[kind := next(iter(typed))]
    if kind.startswith("int"):
        return _integer(value)
    if kind.startswith("array"):
        return [_value(item) for item in objs(value, "values")]
    if kind.startswith("kvlist"):
        return _attributes(value, "values")
    return value


def _attributes(holder: Any, key: str = "attributes") -> Json:
    attributes = {}
    for pair in objs(holder, key):
        name, typed = pair.get("key"), pair.get("value")
        if isinstance(name, str) and isinstance(typed, dict) and "stringValue" in typed:
            attributes[intern(name)] = typed["stringValue"]  # Most are texts.
        else:
            attributes[text(name)] = _value(typed)
    return attributes


def _either(holder: Json, camel: str, snake: str) -> Any:
    """Protobuf's JSON may spell a field in both ways."""
    return holder[camel] if camel in holder else holder.get(snake)


def _dropped(holder: Json) -> int:
    if holder.keys().isdisjoint(_DROPPED):
        return 0
    attributes, events = _either(holder, *_DROPPED[:2]), _either(holder, *_DROPPED[2:])
    return _integer(attributes or 0) + _integer(events or 0)


def _otlp_span(span: Json, scope: str) -> Iterator[Span | Event]:
    trace_id = str(_either(span, "traceId", "trace_id") or "")
    id = str(_either(span, "spanId", "span_id") or "")
    events = objs(span.get("events"))
    yield Span(
        trace_id,
        id,
        str(_either(span, "parentSpanId", "parent_span_id") or ""),
        scope,
        text(span, "name"),
        _integer(_either(span, "startTimeUnixNano", "start_time_unix_nano")),
        _integer(_either(span, "endTimeUnixNano", "end_time_unix_nano")),
        _attributes(span),
        at(span, "status", "code") in (2, "STATUS_CODE_ERROR"),
        _dropped(span) + sum(map(_dropped, events)),
    )
    for event in events:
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
        text(span, "operationName"),
        start,
        start + _integer(span.get("duration")) * 1000,
        tags,
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        sum(_integer(tags.get(f"otel.dropped_{what}_count")) for what in ("attributes", "events")),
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
