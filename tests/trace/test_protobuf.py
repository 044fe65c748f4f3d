"""OTLP's protobuf form reads as its JSON form does."""

import base64
import gzip
import json
import re
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.command import command

from agentic_test import load_traces
from agentic_test.errors import InputError
from agentic_test.trace.importers import loading

EXPORTS = Path(__file__).parent / "exports"
REQUESTS = {
    "resourceSpans": ExportTraceServiceRequest,
    "resourceLogs": ExportLogsServiceRequest,
    "resourceMetrics": ExportMetricsServiceRequest,
}
METRIC = {"name": "sixteen_letters_", "description": "8 of 'em", "gauge": {"dataPoints": [{}]}}
METRICS = json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": [METRIC]}]}]})


def bodies(text):
    """The request for each batch of an export in JSON Lines."""
    text = re.sub(
        r'("(?:trace|span|parentSpan)Id": ?")(\w+)',
        lambda found: found[1] + base64.b64encode(bytes.fromhex(found[2])).decode(),
        text,
    )
    batches = [item for line in text.splitlines() for item in json.loads(line).items()]
    return [ParseDict({key: value}, REQUESTS[key]()).SerializeToString() for key, value in batches]


def with_sizes(messages):
    return b"".join(len(message).to_bytes(4, "big") + message for message in messages)


def saved(data):
    Path("export").write_bytes(data)
    return Path("export")


def content(path):
    return [
        (name, trace.usage, trace.missing_evidence, [(c.request, c.text) for c in trace.calls],
         [(c.name, c.arguments, c.result, c.is_error) for c in trace.tool_calls])
        for name, trace in loading.read_conversations(path)
    ]  # fmt: skip


@pytest.fixture
def body():
    return bodies((EXPORTS / "chat-otel.json").read_text())[0]


def test_each_export_gives_the_same_conversations_in_a_collectors_file():
    paths = [path for path in EXPORTS.glob("*.json") if ".cassette" not in path.name]
    assert any("resourceLogs" in path.read_text() for path in paths)
    for path in paths:
        data = with_sizes([b"", *bodies(METRICS), *bodies(path.read_text())])
        assert content(saved(data)) == content(path), path.name


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_commands_take_a_requests_body(body, pack):
    shown = command("cassette", "show", EXPORTS / "chat-otel.json").stdout
    assert command("cassette", "show", saved(pack(body))).stdout == shown != ""
    Path("checks.yaml").write_text("did_not_call_tool: get_order")
    assert command("score", "export", "--checks", "checks.yaml").returncode == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_json_that_starts_with_line_breaks_is_not_taken_for_protobuf(encoding):
    text = "\n\n\n" + (EXPORTS / "chat-otel.json").read_text()
    assert len(load_traces(saved(text.encode(encoding)))) == 1


def test_a_file_that_is_cut_anywhere_is_refused(body):
    for whole in (body, with_sizes([body]), gzip.compress(body)):
        for size in range(20, len(whole), 97):
            with pytest.raises(InputError, match=r"cut|ends before"):
                load_traces(saved(whole[:size]))
    with pytest.raises(InputError, match=f"Keep only its first {len(body) + 4:,} bytes"):
        load_traces(saved(with_sizes([body, body])[: len(body) + 6]))


def test_a_damaged_batch_is_not_skipped(body):
    damaged = body.replace(b"gen_ai.", b"\xffen_ai.", 1)
    with pytest.raises(InputError, match=f"batch at byte {len(body) + 4:,}: .* damaged"):
        load_traces(saved(with_sizes([body, damaged])))


def test_zstd_and_a_file_that_unpacks_to_too_much_are_refused(monkeypatch):
    with pytest.raises(InputError, match="compressed with zstd"):
        load_traces(saved(with_sizes([b"\x28\xb5\x2f\xfd..."])))
    monkeypatch.setattr(loading, "MAX_FILE_SIZE", 1000)
    with pytest.raises(InputError, match="once it is unpacked"):
        load_traces(saved(gzip.compress(b" " * 1001)))


def test_without_the_extra_the_message_has_the_command(body, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.proto.trace.v1.trace_pb2", None)
    with pytest.raises(InputError, match=r'pip install "path/to/clone\[otlp\]"'):
        load_traces(saved(body))
