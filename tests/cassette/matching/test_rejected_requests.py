"""A request that the provider would reject never matches one that it accepted."""

from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, post, user
from support.corpus import conversations, exchanges_of
from support.loopback import Raw, as_json
from support.strategies import json_values

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.dialects.routing import BUILT_IN_DIALECTS, route_of_path
from agentic_test.project.run import current_run

RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
GEMINI, BEDROCK = "/v1beta/models/gemini-3-pro:generateContent", "/model/meta.llama3/converse"
HI = user("Hi")


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"model": "gpt-5", "messages": [HI, *messages], **more}


def calls(id="a", name="t"):
    return assistant(None, tool_calls=[{"id": id, "function": {"name": name, "arguments": "{}"}}])


def result(id="a"):
    return {"role": "tool", "tool_call_id": id, "content": "r"}


def responses(*items, **more):
    return {"model": "gpt-5", "input": [HI, *items], **more}


def function_call(**more):
    return {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}", **more}


OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "r"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}


def claude(*messages, model="claude-opus-4-6"):
    return {"model": model, "max_tokens": 9, "messages": [HI, *messages]}


def thinking(said="Hm.", signature="s"):
    return {"type": "thinking", "thinking": said, "signature": signature}


USE = {"type": "tool_use", "id": "a", "name": "t", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "r"}
TEXT = {"type": "text", "text": "x"}


def gemini(*turns):
    contents = [{"role": role, "parts": parts} for role, *parts in turns]
    return {"contents": contents}


ASKS = ("user", {"text": "Hi"})
UNSIGNED = {"functionCall": {"name": "t", "args": {}}}
SIGNED = UNSIGNED | {"thoughtSignature": "s"}
ANSWER = {"functionResponse": {"name": "t", "response": {}}}


def converse(*turns, first="user", tools=True):
    roles = [first, *["assistant", "user"] * len(turns)]
    pairs = zip(roles, [[{"text": "Hi"}], *turns], strict=False)
    config = {"toolConfig": {"tools": [{"toolSpec": {"name": "t"}}]}} if tools else {}
    return {"messages": [{"role": role, "content": blocks} for role, blocks in pairs], **config}


def tool_use(id="a"):
    return {"toolUse": {"toolUseId": id, "name": "t", "input": {}}}


def tool_result(id="a", **more):
    return {"toolResult": {"toolUseId": id, "content": [{"text": "r"}], **more}}


def reasoning(signature):
    return {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": signature}}}


ACCEPTED = {
    CHAT: chat(calls(), result()),
    RESPONSES: responses(REASONING, function_call(id="fc_1"), OUTPUT),
    ANTHROPIC: claude(assistant([thinking(), thinking("So.", "t"), USE]), user([RESULT]), HI),
    GEMINI: gemini(ASKS, ("model", {"text": "So."}), ("model", SIGNED), ("user", ANSWER)),
    BEDROCK: converse([reasoning("s"), tool_use()], [tool_result()]),
}
REJECTED = [
    (CHAT, chat(calls()), "needs its result"),
    (CHAT, chat(calls(), HI, result()), "needs its result"),
    (CHAT, chat(result()), "needs its call"),
    (CHAT, chat(calls(), result(), result()), "same id"),
    (CHAT, chat(assistant("x", tool_calls=[]), HI), "`tool_calls` must not be"),
    (CHAT, chat(calls(name=""), result()), "name must not be empty"),
    (CHAT, chat(assistant(None), HI), "content or tool calls"),
    (CHAT, chat(tool_choice="auto"), "only with `tools`"),
    (CHAT, chat(tools=[]), "`tools` must not be"),
    (RESPONSES, responses(function_call()), "needs its output"),
    (RESPONSES, responses(OUTPUT), "needs its call"),
    (RESPONSES, responses(assistant("x", id="m"), assistant("y", id="m")), "same id"),
    (RESPONSES, responses(REASONING, HI), "item that followed"),
    (RESPONSES, responses(REASONING, function_call(), OUTPUT), "keep its id"),
    (RESPONSES, responses(function_call(id="fc_1"), OUTPUT), "needs the reasoning item"),
    (RESPONSES, responses(REASONING, function_call(id="call_1"), OUTPUT), "begin with `fc`"),
    (ANTHROPIC, claude(assistant([USE]), HI), "needs its result"),
    (ANTHROPIC, claude(assistant([USE]), user([TEXT, RESULT])), "come first"),
    (ANTHROPIC, claude(assistant("x"), user([RESULT])), "needs its call"),
    (ANTHROPIC, claude(*[assistant([USE]), user([RESULT])] * 2), "same id"),
    (ANTHROPIC, claude(user([TEXT | {"text": ""}])), "blank"),
    (ANTHROPIC, claude(assistant([]), HI), "empty content"),
    (ANTHROPIC, claude(assistant([thinking(signature=""), TEXT]), HI), "needs its signature"),
    (ANTHROPIC, claude(assistant([thinking("Oh."), TEXT]), HI), "unchanged"),
    (ANTHROPIC, claude(assistant([thinking("So.", "t"), thinking(), TEXT]), HI), "in order"),
    (ANTHROPIC, claude(assistant("{")), "prefill"),
    (GEMINI, gemini(ASKS, ("model", SIGNED, UNSIGNED), ("user", ANSWER)), "as many results"),
    (GEMINI, gemini(ASKS, ("model", SIGNED), ("user", ANSWER, ANSWER)), "as many results"),
    (GEMINI, gemini(ASKS, ("user", ANSWER)), "needs its call"),
    (GEMINI, gemini(("model", SIGNED), ("user", ANSWER)), "right after a user's turn"),
    (GEMINI, gemini(ASKS, ("model",), ASKS), "`parts`"),
    (GEMINI, gemini(ASKS, ("model", UNSIGNED), ("user", ANSWER)), "thoughtSignature"),
    (BEDROCK, converse([tool_use(), tool_use("b")], [tool_result()]), "needs its result"),
    (BEDROCK, converse([{"text": "x"}], [tool_result()]), "needs its call"),
    (BEDROCK, converse(*[[tool_use()], [tool_result()]] * 2), "same id"),
    (BEDROCK, converse([{"text": " "}], [{"text": "x"}]), "blank"),
    (BEDROCK, converse([tool_use()], [tool_result(status="error", content=[])]), "needs content"),
    (BEDROCK, converse([tool_use()], [tool_result()], tools=False), "toolConfig"),
    (BEDROCK, converse(first="assistant"), "start with a user"),
    (BEDROCK, {"messages": converse()["messages"] * 2}, "alternate"),
    (BEDROCK, converse([tool_use()], [tool_result(), {"text": "x"}]), "same turn"),
    (BEDROCK, converse([reasoning("t"), tool_use()], [tool_result()]), "unchanged"),
    (BEDROCK, converse([tool_use("a b")], [tool_result("a b")]), "must match"),
]


@pytest.fixture
def replay(server, path):
    server.answer = lambda _: as_json({})

    def record_and_send(url, recorded, actual, **options):
        with use_cassette(path, mode="record", **options):
            post(server, recorded, url)
        with use_cassette(path, mode="replay", **options):
            post(server, actual, url)

    return record_and_send


@pytest.mark.parametrize("ignore", [None, "$.*"])
@pytest.mark.parametrize(("url", "rejected", "rule"), REJECTED)
def test_the_miss_names_the_rule_whatever_is_ignored(replay, url, rejected, rule, ignore):
    with pytest.raises(CassetteMismatchError, match=f"would reject this request: .*{rule}"):
        replay(url, ACCEPTED[url], rejected, ignore=ignore)


@pytest.mark.parametrize(
    ("url", "accepted"),
    [
        (RESPONSES, responses(OUTPUT, previous_response_id="resp_1")),
        (RESPONSES, responses({"type": "item_reference", "id": "fc_1"}, OUTPUT)),
        (ANTHROPIC, claude(assistant("{"), model="claude-opus-4-20250514")),
        (ANTHROPIC, claude(assistant([USE | {"type": "server_tool_use"}]))),
        (GEMINI, gemini(ASKS, ("model", UNSIGNED), ("user", ANSWER), ASKS)),
        *ACCEPTED.items(),
    ],
)
def test_what_is_accepted_breaks_no_rule(url, accepted):
    assert broken_rules(url, accepted) == []


def test_a_rule_that_the_server_does_not_enforce_is_no_obstacle(replay):
    replay(CHAT, chat(tools=[]), chat(tools=[], stream=False))
    replay(CHAT, chat(tools=[]), chat())


def test_a_mended_request_does_not_get_the_recorded_rejection(replay, server):
    server.answer = lambda _: Raw(b'{"error": {"message": "empty"}}', "application/json", 400)
    with pytest.raises(CassetteMismatchError, match=r"\$\.tools"):
        replay(CHAT, chat(tools=[]), chat())


def test_a_stale_answer_is_not_given_to_a_rejected_request(replay, server, path, monkeypatch):
    replay(CHAT, chat(), chat())
    monkeypatch.setattr(current_run(), "stale_flag", "--allow-stale")
    monkeypatch.setattr(current_run(), "on_stale", [])  # Or this test would be reported as stale.
    with use_cassette(path):
        post(server, chat(model="gpt-6"), CHAT)
    with pytest.raises(CassetteMismatchError, match="would reject"), use_cassette(path):
        post(server, chat(model="gpt-6", tool_choice="auto"), CHAT)


def broken_rules(url, request):
    route = route_of_path("POST", urlsplit(url).path)
    return list(route.dialect.broken_rules(request, route.model or route.dialect.model(request)))


@pytest.mark.parametrize("conversation", conversations())
def test_no_real_request_that_was_accepted_breaks_a_rule(conversation):
    for exchange in exchanges_of(conversation):
        if exchange["response"]["status"] == 200:
            assert broken_rules(exchange["request"]["url"], exchange["request"]["json"]) == []


FIELDS = "role type id content parts text tool_calls call_id toolUse toolResult functionCall"
items = st.lists(st.dictionaries(st.sampled_from(FIELDS.split()), json_values), max_size=3)


@given(items, items)
def test_the_rules_take_json_of_any_shape(history, blocks):
    history = [*history, {"content": blocks, "parts": blocks}]
    request = dict.fromkeys(("messages", "input", "contents", "system", "tools"), history)
    for dialect in BUILT_IN_DIALECTS:
        list(dialect.broken_rules(request, "gemini-3 claude-opus-5"))
        dialect.signed_parts(request)
