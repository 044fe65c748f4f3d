"""Read OTLP's protobuf form into the batches of its JSON form."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from agentic_test.dialects.json_access import Json, objs
from agentic_test.errors import InputError

# A batch starts with the tag of its first field. The collector's file exporter puts the size of
# each batch before it, in four bytes, and an empty batch has the size 0.
_SIZE_BYTES = 4
_WITH_SIZES = re.compile(rb"(\0{4})*+[\0-\x08]...\n", re.DOTALL)
# That tag is a line break, with which JSON may start too. But JSON cannot hold the next tag.
_ONE_BATCH = re.compile(rb"\n[^\0][^\x12]{0,1000}\x12")
_NEEDS_EXTRA = (
    'is OTLP in protobuf, which needs the "otlp" extra. Install it with pip install '
    '"path/to/clone[otlp]", or pip install "agentic-cassette[otlp] @ git+URL".'
)


def is_protobuf(data: bytes) -> bool:
    """Whether a file starts as OTLP's protobuf form does."""
    return bool(_WITH_SIZES.match(data) or _ONE_BATCH.match(data))


def _messages(data: bytes, file: str) -> Iterator[tuple[bytes, str]]:
    """The bytes of each batch, with its place for errors."""
    if not _WITH_SIZES.match(data):
        yield data, file
        return
    end = 0
    while end < len(data):
        place, start = f"{file}, the batch at byte {end:,}", end + _SIZE_BYTES
        whole, end = end, start + int.from_bytes(data[end:start], "big")
        if end > len(data):
            advice = f"Keep only its first {whole:,} bytes." if whole else "Export it again."
            raise InputError(f"{place}: the file ends before the batch does. {advice}")
        if end > start:
            yield data[start:end], place


def _items(batch: Json, signal: str, key: str) -> list[Json]:
    scopes = (s for one in objs(batch, f"resource{signal}") for s in objs(one, f"scope{signal}"))
    return [item for scope in scopes for item in objs(scope, key)]


def _with_hex_ids(items: list[Json]) -> list[Json]:
    """Protobuf's JSON has bytes in base64, and OTLP's makes an exception of ids."""
    for item in items:
        for key in item.keys() & {"traceId", "spanId", "parentSpanId"}:
            item[key] = base64.b64decode(item[key]).hex()
    return items


def _has_ids(item: Json) -> bool:
    return (len(item.get("traceId", "")), len(item.get("spanId", ""))) == (32, 16)


def _is_log_record(item: Json) -> bool:
    return _has_ids(item) or "timeUnixNano" in item or "observedTimeUnixNano" in item


def _is_metric(item: Json) -> bool:
    kinds = {"gauge", "sum", "histogram", "exponentialHistogram", "summary"}
    return "name" in item and not kinds.isdisjoint(item)


# A batch does not name its signal, and may parse as another. Only its items tell them apart.
_SIGNALS = (
    ("trace", "TracesData", "Spans", "spans", _has_ids),
    ("logs", "LogsData", "Logs", "logRecords", _is_log_record),
    ("metrics", "MetricsData", "Metrics", "metrics", _is_metric),
)


def _batch(message: bytes, place: str) -> Json:
    to_dict = import_module("google.protobuf.json_format").MessageToDict
    for package, name, signal, key, is_item in _SIGNALS:
        kind: Any = getattr(import_module(f"opentelemetry.proto.{package}.v1.{package}_pb2"), name)
        with suppress(import_module("google.protobuf.message").DecodeError, UnicodeError):
            batch: Json = to_dict(kind.FromString(message))
            if all(map(is_item, _with_hex_ids(_items(batch, signal, key)))):
                return batch
    raise InputError(
        f"{place}: this starts as OTLP's protobuf form does, but is no whole batch of spans, log "
        "records or metrics. It may be cut or damaged. Export it again, and copy it as binary data."
    )


def batches(data: bytes, file: str) -> Iterator[tuple[Json, str]]:
    """Each batch in a request's body or in a collector's file, with its place."""
    try:
        for message, place in _messages(data, file):
            yield _batch(message, place), place
    except ImportError:
        raise InputError(f"{file} {_NEEDS_EXTRA}") from None
