import contextlib
import functools
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, body, post, say, user
from support.loopback import as_json
from support.strategies import json_values

from agentic_test import CassetteError, CassetteMismatchError, masks, use_cassette
from agentic_test.api.reading import PLAIN
from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.mismatch.differences import changes
from agentic_test.wire.bodies import FormBody, JsonBody, TextBody

RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
GEMINI, BEDROCK = "/v1beta/models/m:generateContent", "/model/m/converse"


@pytest.fixture
def miss(server, path):
    """Records one request and sends another. Gives the error, or None if they match."""
    server.answer = lambda _: as_json({})

    def compare(recorded, actual, url=CHAT, actual_url=None, **options):
        with use_cassette(path, mode="record", **options):
            post(server, recorded, url)
        try:
            with use_cassette(path, mode="replay", **options):
                post(server, actual, actual_url or url)
        except CassetteMismatchError as error:
            return error
        return None

    return compare


def called(id="a", arguments="{}", name="get_order"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def result(content, id="a"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def tool(name="t", **schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize(
    ("recorded", "actual"),
    [
        (body("a", temperature=1), {"temperature": 1.0, **body("a")}),
        (body(called(arguments='{"a":1,"b":2}')), body(called(arguments='{ "b": 2.0, "a": 1 }'))),
        (body(tools=[tool(required=["a", "b"])]), body(tools=[tool(required=["b", "a"])])),
        (body(user("a") | {"id": "1", "timestamp": 1}), body(user("a") | {"id": "2"})),
        (body("a", metadata={"run": 1}, prompt_cache_key="x"), body("a", metadata={"run": 2})),
    ],
)
def test_noise_does_not_count(recorded, actual, miss):
    assert miss(recorded, actual) is None


@pytest.mark.parametrize(
    ("recorded", "actual", "place"),
    [
        (body("a"), body("a", brand_new=1), "$.brand_new"),
        (body("a", n=1), body("a", n=True), "$.n"),
        (body("a", stop=""), body("a"), "$.stop"),
        (body("a", "b"), body("b", "a"), "$.messages[0]"),
        (body("a"), body("a") | {"model": "other"}, "$.model"),
        (body("a"), body("a "), "$.messages[0].content"),
        (body(stop=[]), body(stop={}), "$.stop"),
        (
            body(called(arguments='{"id":1}')),
            body(called(arguments='{"id":2}')),
            "$.messages[0].tool_calls[0].function.arguments",
        ),
        (
            body(tools=[tool(properties={"metadata": {"default": {"required": [1, 2]}}})]),
            body(tools=[tool(properties={"metadata": {"default": {"required": [2, 1]}}})]),
            "$.tools[0].function.parameters.properties.metadata.default.required[0]",
        ),
        (
            body(result("x", "on_server_1")),
            body(result("x", "on_server_2")),
            "$.messages[0].tool_call_id",
        ),
    ],
)
def test_everything_else_counts(recorded, actual, place, miss):
    assert miss(recorded, actual).path == place


def history(url, calls, results):
    if url == CHAT:
        return body(*map(called, calls), *(result("x", id) for id in results))
    if url == RESPONSES:
        asked = [{"type": "function_call", "id": f"fc_{id}", "call_id": id} for id in calls]
        return {"input": asked + [{"type": "function_call_output", "call_id": i} for i in results]}
    call, answer, field, parts = {
        ANTHROPIC: (
            lambda id: {"type": "tool_use", "id": id},
            lambda id: {"type": "tool_result", "tool_use_id": id},
            *("messages", "content"),
        ),
        GEMINI: (
            lambda id: {"functionCall": {"id": id}},
            lambda id: {"function_response": {"id": id}},
            *("contents", "parts"),
        ),
        BEDROCK: (
            lambda id: {"toolUse": {"toolUseId": id}},
            lambda id: {"toolResult": {"toolUseId": id}},
            *("messages", "content"),
        ),
    }[url]
    return {"model": "m", field: [{parts: [*map(call, calls)]}, {parts: [*map(answer, results)]}]}


@pytest.mark.parametrize("url", [CHAT, RESPONSES, ANTHROPIC, GEMINI, BEDROCK])
def test_call_ids_are_renamed_and_their_pairing_counts(url, miss):
    assert miss(history(url, "ab", "ab"), history(url, "yx", "yx"), url) is None
    assert miss(history(url, "ab", "ab"), history(url, "xy", "xx"), url).actual == "x"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (RESPONSES, lambda id: {"previous_response_id": id}),
        (RESPONSES, lambda id: {"input": [{"type": "item_reference", "id": id}]}),
        (RESPONSES, lambda id: {"input": [{"id": id}]}),
        (ANTHROPIC, lambda id: body({"content": [{"type": "tool_use", "input": {"id": id}}]})),
        (GEMINI, lambda id: {"contents": [{"parts": [{"functionCall": {"args": {"id": id}}}]}]}),
    ],
)
def test_server_state_and_tool_parameters_count(url, sent, miss):
    assert miss(sent("one"), sent("two"), url).actual == "two"


def test_the_model_and_query_in_a_url_count_but_a_gateway_prefix_does_not(miss):
    assert miss({}, {}, f"{GEMINI}?a=1&b=2&key=x", f"/proxy{GEMINI}?b=2&a=1&key=y") is None
    assert miss({}, {}, GEMINI, GEMINI.replace("/m:", "/n:")).path == "url.model"
    assert miss({}, {}, f"{CHAT}?api-version=1", f"{CHAT}?api-version=2").path == "url.query"
    assert miss({}, {}, BEDROCK, f"{BEDROCK}-stream").path == "url.operation"


def test_ignore_and_mask_affect_matching_only(miss, path):
    options = {"ignore": ["$.user", "$.messages[0].content"], "mask": [masks.DATES, r"run-\d+"]}
    recorded = body("old", "2031-05-17T10:00:00Z run-1", user="ann")
    assert miss(recorded, body("new", "Monday, May 19, 2031 run-22"), **options) is None
    assert '"2031-05-17T10:00:00Z run-1"' in path.read_text()
    assert miss(recorded, body("new", "2031-05-17 walk-1"), **options).actual == "2031-05-17 walk-1"


def test_ignore_takes_out_only_what_it_names_and_masks_reach_into_lists(miss):
    options = {
        "ignore": ["$.messages[0].content", "$.stop[0]", "$..seed", "$.x.seed"],
        "mask": r"\d",
    }

    def sent(noise, role="user", part="a"):
        first = {"role": role, "content": noise}
        return body(first, user([part + str(len(noise))]), stop=[noise, None], x={"seed": noise})

    assert miss(sent("old"), sent("newer"), **options) is None
    assert miss(sent("old"), sent("old", role="system"), **options).path == "$.messages[0].role"
    assert miss(sent("old"), sent("old", part="b"), **options).path == "$.messages[1].content[0]"


def test_only_a_schemas_required_list_is_unordered(miss):
    def sent(names, **schema):
        inner = {"default": {"required": names}, "b": {"anyOf": [{"required": names}]}}
        return body(tools=[tool(properties=inner, **{"$defs": inner}, **schema)])

    assert miss(sent(["a", "b"]), sent(["b", "a"])) is None
    assert miss(sent([], type=["a", "b"]), sent([], type=["b", "a"]))
    assert miss(["a"], ["b"]).path == "$[0]"


def test_equal_requests_get_their_answers_in_order_once_each(server, path):
    answers = ["first", "second"]
    server.answer = lambda _: answers.pop(0)
    with use_cassette(path):
        say(server, "a"), say(server, "a")
    with pytest.raises(CassetteMismatchError, match="used up"), use_cassette(path):
        assert (say(server, "a"), say(server, "a")) == ("first", "second")
        say(server, "a")


def test_the_message_says_what_where_and_the_way_out(miss):
    def system(topic):
        return body({"role": "system", "content": f"You answer questions about {topic}."})

    assert str(miss(system("orders"), system("refunds"))).splitlines()[:5] == [
        "No recorded exchange matches this request. Compared with recording #0 of cassette.json:",
        "First difference at $.messages[0].content:",
        '  recorded: "You answer questions about orders."',
        '  actual:   "You answer questions about refunds."',
        "In short, step 1: the system prompt changed at $.messages[0].content.",
    ]


def test_a_long_text_shows_a_window_and_control_codes_stay_text(miss):
    message = str(miss(body("a " * 9000 + "old" + " z" * 9000), body("a " * 9000 + "\x1b[2J\x9b")))
    assert "a old z" in message and "\\u001b[2J\\u009b" in message
    assert len(message) < 1200


def test_an_insertion_or_removal_reads_as_one(miss):
    turns = ["a", called(), result("x"), "b"]
    (added,) = miss(body(*turns), body("a", called("z", name="new"), *turns[1:])).differences
    assert (added.kind, added.path, added.recorded) == ("added", "$.messages[1]", None)
    tools = [tool("a"), tool("b"), tool("c")]
    (removed,) = miss(body(tools=tools), body(tools=tools[1:])).differences
    assert (removed.kind, removed.path, removed.recorded) == ("removed", "$.tools[0]", tools[0])


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ("Today is 2031-05-17.", "Today is 2031-06-01.", "mask=[masks.DATES]"),
        (
            f"{'a' * 8}-aaaa-aaaa-aaaa-{'a' * 12}",
            f"{'b' * 8}-aaaa-aaaa-aaaa-{'1' * 12}",
            "masks.UUIDS",
        ),
        ("/tmp/tmpab12/a.txt", "/tmp/pytest-of-ann/pytest-3/test_a0/a.txt", "masks.TMP_PATHS"),
        ('{"tags": ["a", "b"]}', '{"tags": ["b", "a"]}', "the order inside a tool result"),
        ('{"total": 5}', '{"total": 6}', "step 2: the result of `get_order` changed at $.total"),
    ],
)
def test_a_familiar_cause_is_named(old, new, hint, miss):
    assert hint in str(miss(body("q", called(), result(old)), body("q", called(), result(new))))


def test_no_remedy_is_offered_that_would_not_work(miss):
    assert "Only" not in str(miss(body("Sell on 2031-05-17"), body("Buy on 2031-05-18")))
    assert "Only" not in str(miss(body("/tmp/x1/a.txt"), body("/tmp/x2/b.txt")))


def test_the_closest_recording_is_chosen(server, path):
    with use_cassette(path):
        for number in range(30):
            say(server, f"Where is order {number}, please?")
    with pytest.raises(CassetteMismatchError, match="recording #17 "), use_cassette(path):
        say(server, "Where is order 17, thanks?")


def same(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


small = st.recursive(
    st.sampled_from([0, 1, 1.0, True, None, "", "1", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "a"]), inner),
    max_leaves=3,
)


@given(small | json_values, small | json_values, st.booleans())
def test_requests_match_exactly_when_they_are_the_same_json(one, other, copied):
    other = json.loads(json.dumps(one)) if copied else other
    matcher = Matcher(PLAIN)
    for wrap in (lambda value: value, lambda value: body({"content": value})):
        sides = [
            RecordedRequest("openai-chat", "POST", CHAT, JsonBody(wrap(v))) for v in (one, other)
        ]
        assert (matcher.key(sides[0]) == matcher.key(sides[1])) == same(one, other)
        assert any(changes(*map(matcher.normal_form, sides))) != same(one, other)


def test_a_required_list_of_any_values_is_sorted_and_a_property_may_have_any_name(miss):
    def sent(names):
        default = {"default": {"required": names}}
        return body(tools=[tool(required=[1, "a"], properties={"properties": default})])

    assert miss(sent(["a", "b"]), sent(["a", "b"]) | {"metadata": 1}) is None
    assert miss(sent(["a", "b"]), sent(["b", "a"])).path.endswith("default.required[0]")


def test_ignoring_a_field_and_something_inside_it_is_no_error(miss):
    one, other = (body("a", x={"x": {"x": n}}, y=[{"y": [n]}]) for n in (1, 2))
    assert miss(one, other, ignore=["$..x", "$.y..*"]) is None


def test_a_prefix_does_not_count_without_a_query_and_a_query_counts_beside_a_mask(miss):
    assert miss({}, {}, CHAT, f"/gateway{CHAT}") is None
    assert miss({}, {}, f"{CHAT}?v=a1", f"{CHAT}?v=a2", mask=r"\d") is None
    assert miss({}, {}, f"{CHAT}?v=a", f"{CHAT}?v=b", mask=r"\d").path == "url.query"


def test_a_schema_outside_a_list_has_an_unordered_required_list_too(miss):
    def sent(names, text="a"):
        return body(text, response_format={"json_schema": {"required": names}})

    assert miss(sent(["a", "b"]), sent(["b", "a"])) is None
    assert len(miss(sent(["a", "b"]), sent(["b", "a"], "b")).differences) == 1


def test_the_dialect_and_the_kind_of_body_count():
    matcher, message = Matcher(PLAIN), {"id": "1"}
    questions = [
        RecordedRequest("provider", "POST", "/a", kind(value))
        for kind, value in [
            (JsonBody, "a"),
            (TextBody, "a"),
            (JsonBody, {"": "a"}),
            (FormBody, {"": "a"}),
        ]
    ]
    assert len({matcher.key(question) for question in questions}) == 4
    sent = JsonBody({"messages": [message], "other": [message]})
    key = matcher.key(RecordedRequest("openai-chat", "POST", CHAT, sent))
    assert (key.dialect, dict(key.fields)) == (
        "openai-chat",
        {"messages": ("{}",), "other": ('{"id":"1"}',)},
    )


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_two_hundred_levels_are_recorded_and_far_more_are_refused(wrap, miss):
    def nested(levels):
        return body(x=functools.reduce(lambda inner, _: wrap(inner), range(levels - 1), 0))

    assert miss(nested(200), nested(200)) is None
    with pytest.raises(CassetteError, match="over 200 levels"):
        miss(nested(205), {})


def test_a_miss_that_cannot_be_explained_is_still_a_miss(server, path, monkeypatch):
    with use_cassette(path):
        say(server, "a")
    monkeypatch.setitem(sys.modules, "agentic_test.cassette.mismatch.explanation", None)
    miss = pytest.raises(CassetteMismatchError, match="cannot be shown")
    with miss, use_cassette(path), contextlib.suppress(Exception):
        say(server, "b")
