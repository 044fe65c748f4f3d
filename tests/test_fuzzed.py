"""The kinds of input that broke a parser under tests/fuzz.py."""

import json
from pathlib import Path

import pytest
from support.calls import say
from support.fuzz_targets import PROJECT, TARGETS

from agentic_test import (
    CassetteError,
    CassetteFormatError,
    EvalCheck,
    load_trace,
    load_traces,
    require,
    use_cassette,
)
from agentic_test.evals.files.loading import Loader


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def cassette(request=None, **response):
    asked = {"dialect": "openai-chat", "method": "POST", "url": "/v1/chat/completions"}
    exchange = {
        "request": asked | {"json": request},
        "response": {"status": 200, "headers": {}} | response,
    }
    top = {"format": "agentic-test cassette", "version": 1, "exchanges": [exchange]}
    return json.dumps(top).encode()


UNUSABLE = {
    "a frame's name is too long": cassette(aws_events=[{"headers": {"x" * 300: ""}}]),
    "a frame's value is no UTF-8": cassette(aws_events=[{"event": "\ud800"}]),
}
DEEP = {
    "request": cassette({"messages": nested(700)}),
    "answer": cassette(json=nested(700)),
    "event": cassette(sse=[{"data": nested(700)}]),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_cassette_that_could_not_be_used_is_refused_on_opening(case):
    Path("f.json").write_bytes(UNUSABLE[case])
    TARGETS["cassette"](UNUSABLE[case])
    with pytest.raises(CassetteFormatError, match=r"f\.json, line 1: "):
        load_trace("f.json")


@pytest.mark.parametrize("case", DEEP)
def test_a_deep_value_is_read_or_reported(case, server):
    TARGETS["cassette"](DEEP[case])
    with pytest.raises(CassetteError), use_cassette("f.json", mode="replay"):
        say(server, "a")


def test_a_line_break_in_a_users_text_does_not_split_its_problem():
    Path("e.json").write_text('{"name": "a", "evalSpec": {"steps": [{"type": "us\\ner"}]}}')
    loader = Loader(PROJECT)
    loader.load(Path("e.json"))
    assert loader.problems == ['e.json:1: unknown type "us\\ner". Did you mean "user"?']


@pytest.mark.parametrize("api", range(3))
@pytest.mark.parametrize("frame", [b"a\rb", b"a\r"])
def test_a_websocket_frame_with_a_carriage_return_replays_whole(api, frame):
    sent = b'{"type": "response.create", "model": "m"}'
    done = [b"response.completed", b"response.done", b""][api]
    end = b'{"type": "%b", "response": {}, "serverContent": {"turnComplete": true}}' % done
    TARGETS["websocket_frames"](b"\n".join([bytes([api]) + sent, frame, end]))
    assert json.dumps(frame.decode()) in Path("w.json").read_text()


def test_a_trace_that_is_too_deep_for_a_check_fails_it():
    said = {"role": "assistant", "content": "b"}
    deep = {"role": "tool", "tool_call_id": nested(600), "content": "c"}
    Path("t.json").write_text(
        json.dumps([{"role": "user", "content": "a"}, deep, said, deep, said])
    )
    with pytest.raises(AssertionError, match="cannot tell whether"):
        require(load_traces("t.json"), EvalCheck.stable_prefix())
