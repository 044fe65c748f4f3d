"""Coverage-guided fuzzing of our parsers. Needs atheris. Other arguments go to libFuzzer.

    python tests/fuzz.py answer|cassette|vcrpy_cassette|eval_file|saved_run -max_total_time=120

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
    from support.fuzz_targets import ROUTES, TARGETS, TYPES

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


def files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in ROOT.glob(pattern)]


def seeds(target):
    return {
        "answer": answers,
        "cassette": lambda: files("tests/frozen/cassette-*", "cassettes/frameworks/*.json"),
        "vcrpy_cassette": lambda: [VCRPY],
        "eval_file": lambda: files("tests/frozen/evals-*/*", "examples/shop/evals/*.*"),
        "saved_run": lambda: files("tests/frozen/run-*"),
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
    flags = [f"-artifact_prefix={os.getcwd()}/", "-timeout=10", "-max_len=20000", *flags]
    os.chdir(tempfile.mkdtemp())
    Path("seeds").mkdir()
    for number, seed in enumerate(seeds(target)):
        Path("seeds", str(number)).write_bytes(seed)
    atheris.Setup(["fuzz", "seeds", *flags], TARGETS[target], custom_mutator=mutate)
    atheris.Fuzz()
