"""Coverage-guided fuzzing of our parsers. Needs atheris. Other arguments go to libFuzzer.

    python tests/fuzz.py TARGET -max_total_time=120

The targets are the functions of tests/support/fuzz_targets.py, such as `cassette` and `dataset`.
An input that fails is saved in the working directory. Add its kind to tests/test_fuzzed.py.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["agentic_test"]):
    from support.fuzz_targets import ROUTES, SOCKET_PATHS, TARGETS, TYPES

    from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
    from agentic_test.dialects.routing import route_of_path

ROOT = Path(__file__).resolve().parents[1]
VCRPY = b"""version: 1
interactions:
- request: &a {method: POST, uri: "//h/v1/responses", body: '{"input": "a"}', headers: {a: [b]}}
  response:
    status: {code: 200, message: OK}
    headers: {content-type: [application/json], content-encoding: [identity]}
    body: {string: !!binary eyJvdXRwdXQiOiBbXX0=}
- {request: *a, response: {status_code: 200, headers: {}, content: 'data: {"type": "a"}'}}
"""
DATASETS = [
    b'Title\n\nid;input;target;tags\n1;"a\nb";c;x,y\n2;d;;\n',
    b'{"id": 1, "input": "a", "target": {"b": [1]}, "tags": ["x"]}\n{"vars": {"input": "b"}}',
    b'[{"question": "a", "reference": "b", "name": "n"}]',
]
LOG = b"""{"id": "a", "tools": [{"name": "t", "input_schema": {"type": "object"}}], "messages": [
{"role": "user", "content": "a"},
{"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "t", "input": {}}]},
{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
{"role": "assistant", "tool_calls": [{"id": "2", "function": {"name": "t", "arguments": "{}"}}]},
{"role": "tool", "tool_call_id": "2", "content": "c"}, {"role": "assistant", "content": "d"}]}"""
MCP = [
    {"jsonrpc": "2.0", **message}
    for message in (
        {"id": 1, "method": "tools/call", "params": {"name": "t", "_meta": {"progressToken": 1}}},
        {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
        {"method": "notifications/message", "params": {"_meta": {"a/subscriptionId": 1}}},
        {"id": 7, "method": "sampling/createMessage", "params": {"messages": []}},
        {"id": 1, "result": {"content": [{"type": "text", "text": "a"}], "isError": False}},
        {"id": 1, "error": {"code": 1, "message": "a", "data": {"token": "a"}}},
    )
]
ODD = [None, True, -1, 2**70, 1.5, "", "\ud800", "a\nb", "$same", [], {}, [[]], [{}], {"": None}]
ODD += ["x" * 300, "//[", json.loads("[" * 600 + "]" * 600)]


def answers():
    reply = Reply("Hello there", (ToolRequest("1", "tool", {"a": 1}),), Usage(1, 2))
    for number, (dialect, url) in enumerate(ROUTES):
        route = route_of_path("POST", url, dialect)
        for stream in (False, True):
            response = route.dialect.write(reply, route.operation, {"stream": stream})
            kind = TYPES.index(response.headers["content-type"])
            yield bytes([kind, number]) + response.body.to_bytes()


def lines(values):
    return "\n".join(map(json.dumps, values)).encode()


def sessions():
    reply = Reply("Hello", (ToolRequest("1", "tool", {"a": 1}),), Usage(1, 2))
    responses = route_of_path("POST", "/v1/responses", "openai-responses").dialect
    *events, last = [event["data"] for event in responses.write_events(reply)]
    create = {"type": "response.create", "model": "m", "input": "Hi"}
    call = {"toolCall": {"functionCalls": [{"id": "1", "name": "tool", "args": {"a": 1}}]}}
    said = {"serverContent": {"modelTurn": {"parts": [{"text": "Hello"}]}}}
    done = {"serverContent": {"turnComplete": True}, "usageMetadata": {"promptTokenCount": 3}}
    frames = (
        [create, *events, last],
        [create, *events, last | {"type": "response.done"}],
        [{"clientContent": {"turns": [{"parts": [{"text": "Hi"}]}]}}, call, said, done],
    )
    return [bytes([number]) + lines(frames[number]) for number in range(len(SOCKET_PATHS))]


def files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in ROOT.glob(pattern)]


def seeds(target):
    return {
        "answer": answers,
        "cassette": lambda: files(
            "tests/frozen/*-2.json", "tests/frozen/cassette-1.json", "cassettes/frameworks/*.json"
        ),
        "vcrpy_cassette": lambda: [VCRPY],
        "eval_file": lambda: files("tests/frozen/evals-*/*", "examples/shop/evals/*.*"),
        "saved_run": lambda: files("tests/frozen/run-*"),
        "dataset": lambda: DATASETS,
        "traces": lambda: [LOG, *files("tests/trace/exports/*-*.json")],
        "mcp_messages": lambda: [lines(MCP)],
        "websocket_frames": sessions,
    }[target]()


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def reshaped(text, chance):
    """Changed bytes seldom leave JSON valid, so this changes one of its values."""
    value = json.loads(text)
    found = list(places(value))
    (holder, key), (source, other) = chance.choice(found), chance.choice(found)
    holder[key] = json.loads(json.dumps(chance.choice([*ODD, *[source[other]] * 5])))
    if chance.random() < 0.1:
        del holder[key]
    return json.dumps(value).encode()


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    lines = data.split(b"\n")
    line = chance.randrange(len(lines))
    head, brace, rest = lines[line].partition(b"{")
    try:
        if seed % 3 == 0:
            return reshaped(data, chance)[:max_size]
        if seed % 3 == 1:
            lines[line] = head + reshaped(brace + rest, chance)
            return b"\n".join(lines)[:max_size]
    except (ValueError, TypeError, IndexError, RecursionError):
        pass
    return atheris.Mutate(data, max_size)


if __name__ == "__main__":
    _, target, *flags = sys.argv
    flags = [f"-artifact_prefix={os.getcwd()}/", "-timeout=10", "-max_len=60000", *flags]
    os.chdir(tempfile.mkdtemp())
    Path("seeds").mkdir()
    for number, seed in enumerate(seeds(target)):
        Path("seeds", str(number)).write_bytes(seed)
    atheris.Setup(["fuzz", "seeds", *flags], TARGETS[target], custom_mutator=mutate)
    atheris.Fuzz()
