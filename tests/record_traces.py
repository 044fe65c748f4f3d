"""Export the spans of real instrumentation packages around an agent with a scripted model.

It writes tests/trace/exports/NAME.json, and our own cassette of the same run beside it. The
packages are not in the lock file, so run it in an environment of its own:

    pip install -e . openai anthropic opentelemetry-sdk opentelemetry-exporter-otlp-proto-common \\
        opentelemetry-instrumentation-{openai-v2,openai,anthropic} \\
        openinference-instrumentation-{openai,anthropic} opentelemetry-util-genai==1.1b0

Two exports are in the older conventions. Give their names, with these versions installed:

    openai-otel-logs         opentelemetry-util-genai==0.4b0, and CONTENT set to true
    openai-openllmetry-old   opentelemetry-instrumentation-openai==0.50.1
"""

import importlib
import json
import os
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

from support.environment import DUMMY_KEYS, base_urls
from support.loopback import Loopback, ask, messages_of

from agentic_test import use_cassette

FOLDER = Path(__file__).parent / "trace" / "exports"
PACKAGES = {
    "otel": "opentelemetry.instrumentation.{api}_v2",
    "openllmetry": "opentelemetry.instrumentation.{api}",
    "openinference": "openinference.instrumentation.{api}",
}
CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST = {CONTENT: "span_only", "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}
# Each name is the API, then the instrumentations, then any remark.
RUNS = {
    "openai-otel": LATEST,
    "openai-otel-silent": {},
    "openai-openllmetry": {},
    "openai-openinference": {},
    "openai-otel+openinference": LATEST,
    "openai-openinference+openllmetry": {},
    "anthropic-openllmetry": {},
    "anthropic-openinference": {},
    "anthropic-openllmetry+openinference": {},
}
PROMPT, QUESTIONS = "You are a shop's assistant.", ("Where are orders 7 and 8?", "Thank you.")
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}


def model(request):
    last = messages_of(request)[-1]
    if last.text.startswith("Where"):
        return [ask("get_order", "call_7", order="7"), ask("get_order", "call_8", order="8")]
    return "Both have shipped." if last.results else "You are welcome."


def get_order(order):
    return json.dumps({"order": order, "status": "shipped"})


def openai_agent():
    import openai

    client, messages = openai.OpenAI(), [{"role": "system", "content": PROMPT}]
    tools = [{"type": "function", "function": {"name": "get_order", "parameters": SCHEMA}}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools)
            messages.append(reply.choices[0].message.model_dump(exclude_none=True))
            for call in reply.choices[0].message.tool_calls or ():
                result = get_order(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def anthropic_agent():
    import anthropic

    client, messages = anthropic.Anthropic(), []
    fixed = {"model": "claude-sonnet-4-5", "max_tokens": 99, "system": PROMPT}
    fixed["tools"] = [{"name": "get_order", "input_schema": SCHEMA}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            blocks = client.messages.create(messages=messages, **fixed).content
            said = [block.model_dump(exclude_none=True) for block in blocks]
            messages.append({"role": "assistant", "content": said})
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": get_order(**b.input)}
                for b in blocks
                if b.type == "tool_use"
            ]
            messages += [{"role": "user", "content": results}] if results else []


def as_otlp_json(message):
    """OTLP's JSON has ids in hex, where protobuf's own has base64."""
    from google.protobuf.json_format import MessageToJson

    def with_hex_ids(value):
        ids = value.keys() & {"traceId", "spanId", "parentSpanId"}
        return value | {key: b64decode(value[key]).hex() for key in ids}

    written = MessageToJson(message, use_integers_for_enums=True)
    return json.dumps(json.loads(written, object_hook=with_hex_ids))


def export(name):
    from opentelemetry import logs as log_api
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    api, packages, *_ = name.split("-")
    spans, logs, resource = InMemorySpanExporter(), InMemoryLogRecordExporter(), Resource({})
    trace.set_tracer_provider(tracers := TracerProvider(resource=resource))
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    log_api.set_logger_provider(loggers := LoggerProvider(resource=resource))
    loggers.add_log_record_processor(SimpleLogRecordProcessor(logs))
    for package in packages.split("+"):
        module = importlib.import_module(PACKAGES[package].format(api=api))
        kind = "OpenAIInstrumentor" if api == "openai" else "AnthropicInstrumentor"
        getattr(module, kind)().instrument()
    with Loopback(model) as server:
        os.environ.update(DUMMY_KEYS | base_urls(server.url))
        with (
            use_cassette(FOLDER / f"{api}.cassette.json", mode="record"),
            trace.get_tracer("shop").start_as_current_span("conversation"),
        ):
            openai_agent() if api == "openai" else anthropic_agent()
    batches = [encode_spans(spans.get_finished_spans())]
    batches += [encode_logs(logs.get_finished_logs())] if name.endswith("logs") else []
    (FOLDER / f"{name}.json").write_text("".join(f"{as_otlp_json(b)}\n" for b in batches))


if __name__ == "__main__":
    if sys.argv[1:]:
        export(sys.argv[1])
    for name, variables in RUNS.items() if not sys.argv[1:] else ():
        subprocess.run([sys.executable, __file__, name], env=os.environ | variables, check=False)
