import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, body, post, say, user
from support.corpus import conversations, exchanges_of, raw_answer, target
from support.loopback import as_json, ask
from support.strategies import json_values, texts

from agentic_test import NO_RESULT, Usage, capture, load_trace, use_cassette
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.routing import DIALECTS, route_of_path
from agentic_test.wire.bodies import JsonBody, StreamBody, parse_response_body
from agentic_test.wire.messages import Response

GEMINI = "/v1beta/models/m:generateContent"
PATHS = [CHAT, "/v1/responses", "/v1/messages", "/v2/chat", "/api/chat", GEMINI]
PATHS += [GEMINI.replace("gen", "streamGen"), "/model/m/converse", "/model/m/converse-stream"]
PATHS += ["/model/m/invoke", "/model/m/invoke-with-response-stream"]
INVOKED = [{"anthropic_version": "v"}, {"messages": [{"content": [{"text": "a"}]}]}, {}]


@pytest.mark.parametrize("url", PATHS)
@given(
    said=texts,
    arguments=st.lists(st.dictionaries(texts, json_values, max_size=2), max_size=3),
    stream=st.booleans(),
    request=st.sampled_from(INVOKED),
)
@pytest.mark.slow
def test_what_a_dialect_writes_it_reads_back(url, said, arguments, stream, request):
    route = route_of_path("POST", url)
    asks = tuple(ToolRequest(f"id{n}", "tool", given) for n, given in enumerate(arguments))
    written = route.dialect.write(
        Reply(said, asks, Usage(7, 3)), route.operation, request | {"stream": stream}
    )
    wire = parse_response_body(written.body.to_bytes(), written.headers["content-type"])
    read = route.dialect.read(Response(200, {}, wire))
    assert (read.text, [a.arguments for a in read.asks], read.usage) == (
        said,
        arguments,
        Usage(7, 3),
    )


KEYS = "type role content choices delta message output usage parts candidates tool_calls function"
KEYS += " index text input messages contents item response toolUse start arguments id tools"
shapes = st.recursive(
    st.sampled_from([None, 1, "", "text", "message", "tool_use", "function_call", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
)


@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), shapes), min_size=1, max_size=3))
@pytest.mark.slow
def test_no_shape_of_json_breaks_a_reader(payloads):
    for dialect in DIALECTS.values():
        for answer in (JsonBody(payloads[0]), StreamBody("sse", [{"data": p} for p in payloads])):
            assert isinstance(dialect.read(Response(200, {}, answer)), Reply | None)
        assert all(isinstance(message.text, str) for message in dialect.messages(payloads[0]))


def script(server, *answers):
    remaining = iter(answers)
    server.answer = lambda _: next(remaining)


def asked(*calls):
    function = {"name": "get", "arguments": "{}"}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in calls]}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def test_results_are_paired_and_none_differs_from_no_result(server, path):
    script(server, [ask("get", id) for id in "abc"], ask("get", "a"), "<think>Hm.</think> Done.")
    history = ["q", asked(*"abc"), result("b", "null"), result("a", '{"n": 1}')]
    with capture() as live, use_cassette(path) as cassette:
        post(server, body("q"))
        assert live.steps == 1
        post(server, body(*history))
        post(server, body(*history, asked("a"), result("a", "again")))
    for trace in (live, cassette.trace, load_trace(path)):
        assert [call.result for call in trace.tool_calls] == [{"n": 1}, None, NO_RESULT, "again"]
        assert (trace.steps, trace.usage.total_tokens, trace.answer) == (3, 45, "Done.")


def test_equal_calls_without_ids_are_separate_calls(server):
    script(server, [ask("roll"), ask("roll")], "Done.")
    calls = {"role": "model", "parts": [{"functionCall": {"name": "roll", "args": {}}}] * 2}
    parts = [{"functionResponse": {"name": "roll", "response": {"n": n}}} for n in (4, 6)]
    with capture() as trace:
        post(server, {"contents": []}, GEMINI)
        post(server, {"contents": [calls, {"role": "user", "parts": parts}]}, GEMINI)
    assert [call.result for call in trace.tool_calls] == [{"n": 4}, {"n": 6}]


def test_a_chain_on_the_server_is_joined(server):
    script(server, ask("get", "c"), "Done.")
    output = {"type": "function_call_output", "call_id": "c", "output": "42"}
    with capture() as trace:
        post(server, {"input": "q"}, "/v1/responses")
        post(server, {"previous_response_id": "reply_1", "input": [output]}, "/v1/responses")
    assert trace.tool_calls[0].result == "42"
    assert [message.role for message in trace.calls[1].messages] == ["user", "assistant", "tool"]


def test_broken_arguments_stay_text_and_failures_are_no_steps(server):
    script(server, as_json({}, 500), as_json({}, 400), ToolRequest("a", "get", '{"order": '))
    with capture() as trace:
        for _ in range(3):
            post(server, body(user("q"), stream=True))
    assert (trace.steps, trace.tool_calls[0].arguments) == (1, '{"order": ')


@pytest.mark.parametrize(
    "answer",
    [{"generation": "Hi"}, {"results": [{"outputText": "Hi"}]}, {"outputs": [{"text": "Hi"}]}],
)
def test_bedrocks_plain_completions_are_read_with_the_tokens_of_their_headers(answer, server, path):
    counts = {"x_amzn_bedrock_input_token_count": 4, "x_amzn_bedrock_output_token_count": 2}
    server.answer = lambda _: as_json(answer, **counts)
    with use_cassette(path):
        post(server, {"prompt": "q"}, "/model/m/invoke")
    assert (load_trace(path).answer, load_trace(path).usage) == ("Hi", Usage(4, 2))


def test_captures_nest(server):
    with capture() as outer:
        say(server, "a")
        with capture() as inner:
            say(server, "b")
    assert (outer.steps, inner.steps) == (2, 1)


@pytest.mark.parametrize("source", conversations())
def test_on_real_traffic_provider_tools_are_apart_and_each_result_finds_its_call(source, server):
    exchanges = exchanges_of(source)
    script(server, *map(raw_answer, exchanges))
    with capture() as trace:
        for exchange in exchanges:
            post(server, exchange["request"]["json"], target(exchange))
    answers = b"".join(raw_answer(exchange).body for exchange in exchanges)
    if b'"web_search_call"' in answers or b'"type": "server_tool_use"' in answers:
        assert trace.provider_tool_calls
    assert "web_search" not in {call.name for call in trace.tool_calls}
    for exchange in exchanges[1:]:
        for call in trace.tool_calls:
            # Once as the call, once as its result.
            if call.id and json.dumps(exchange["request"]["json"]).count(f'"{call.id}"') > 1:
                assert any(other.has_result for other in trace.tool_calls if other.id == call.id)
