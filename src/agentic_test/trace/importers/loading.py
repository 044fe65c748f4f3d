"""Find out the layout of a file of traces, and read its conversations."""

import gc
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec.json

from agentic_test.errors import InputError
from agentic_test.files import decode_text, shown
from agentic_test.trace.importers import protobuf
from agentic_test.trace.importers.calls import Conversation, read_conversation
from agentic_test.trace.importers.exports import is_export, spans_and_events
from agentic_test.trace.importers.grouping import Export

MAX_FILE_SIZE = 2**28
KNOWN_LAYOUTS = (
    "The known layouts are an OpenTelemetry export (OTLP JSON with resourceSpans, as one batch, a "
    "list of batches or JSON Lines, or OTLP protobuf), Jaeger JSON, and a message log (JSON or "
    "JSON Lines, each conversation a list of OpenAI or Anthropic messages, bare or under "
    '"messages").'
)
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


def _bytes_of(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    too_large = f"{shown(path)} is over the limit of {MAX_FILE_SIZE // 2**20} MB"
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise InputError(f"{too_large}. Split it.")
        if (data := path.read_bytes()).startswith(_GZIP):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_SIZE + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{shown(path)} is a cut or damaged gzip file. Export it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {shown(path)}: {error.strerror}.") from None
    if len(data) > MAX_FILE_SIZE:
        raise InputError(f"{too_large} once it is unpacked. Split it.")
    if _ZSTD in (data[:4], data[4:8]):  # The collector may compress each batch, after its size.
        raise InputError(
            f"{shown(path)} is compressed with zstd. Export it without `compression`, or with gzip."
        )
    return data


def _documents(path: Path) -> Iterator[tuple[Any, str]]:
    """Each JSON value or protobuf batch in the file, with its place. JSON Lines has several."""
    file = shown(path)
    if protobuf.is_protobuf(data := _bytes_of(path)):
        yield from protobuf.batches(data, file)
        return
    try:
        text, decoder = decode_text(data), json.JSONDecoder()
    except UnicodeError:
        raise InputError(f"{file} is not text in UTF-8. {KNOWN_LAYOUTS}") from None
    del data  # It may be large.
    start, end, line, is_lines = 0, 0, 1, True
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if is_lines:
            # msgspec is faster, but takes one strict value. What it refuses ends this short cut.
            end = text.find("\n", start) + 1 or len(text)
            try:
                value = msgspec.json.decode(text[start:end])
            except ValueError:
                is_lines = False
        try:
            if not is_lines:
                value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise InputError(
                f"{file}:{getattr(error, 'lineno', line)}: this is not JSON "
                f"({str(error).partition(': line')[0].removesuffix(' starting at')}). If the "
                f"file was cut, remove its last line. {KNOWN_LAYOUTS}"
            ) from None
        yield value, f"{file}:{line}"


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, bare or under `messages`."""
    if isinstance(value, dict):
        return isinstance(value.get("messages"), list)
    return isinstance(value, list) and any(map(_is_message, value))


def _read(path: Path) -> list[Conversation]:
    export, conversations, loose = Export(), list[Conversation](), []
    for document, start in _documents(path):
        is_list = isinstance(document, list) and not _is_conversation(document)
        items = document if is_list else [document]
        for number, item in enumerate(items, 1):
            place = f"{start}, item {number}" if is_list else start
            if is_export(item):
                export.add(spans_and_events(item))
            elif _is_conversation(item):
                conversations.append(read_conversation(item, len(conversations) + 1, place))
            elif _is_message(item):  # One conversation, with a message on each line.
                loose.append(item)
            elif item != {}:  # That is how OTLP writes an empty batch.
                raise InputError(f"{place}: the layout is unknown. {KNOWN_LAYOUTS}")
    if loose:
        conversations.append(read_conversation(loose, len(conversations) + 1, shown(path)))
    conversations += export.conversations()
    if export.spans and not conversations:
        raise InputError(
            f"{shown(path)}: none of its {export.spans:,} spans is a model call in the gen_ai or "
            "the OpenInference conventions."
        )
    if not conversations:
        raise InputError(f"{shown(path)} holds no conversation. {KNOWN_LAYOUTS}")
    return conversations


def read_conversations(path: Path) -> list[Conversation]:
    """The conversations of an export or a message log. Raises InputError if there is none."""
    # Parsing makes millions of objects and no cycle. Each collection would visit them all.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _read(path)
    except RecursionError:
        raise InputError(f"{shown(path)} is nested too deeply to be read.") from None
    finally:
        if was_collecting:
            gc.enable()
