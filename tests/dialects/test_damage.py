"""Each fault as the real SDKs see it, and the requests that get a provider's 400."""

import base64
import json
import os
from urllib.parse import urlsplit

import anthropic
import httpx
import openai
import pytest
from google import genai
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from support.clients import bedrock, converse_arguments, run, turns
from support.corpus import conversations, exchanges_of, raw_answer
from support.strategies import json_values

from agentic_test import FakeChatModel, FakeClock, FakeError, FakeReply, InjectedToolError
from agentic_test.dialects import damage, rejections, rules
from agentic_test.dialects.base import Dialect, Route
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.routing import SOCKET_DIALECTS, route_of_path
from agentic_test.wire.bodies import JsonBody, parse_response_body
from agentic_test.wire.messages import Response

CHAT, RESPONSES = (route_of_path("POST", f"/v1/{end}") for end in ("chat/completions", "responses"))
CLAUDE = route_of_path("POST", "/v1/messages")
GEMINI = route_of_path("POST", "/v1beta/models/gemini-3-pro:generateContent")
PAY = FakeReply.tool_call("pay", {"to": "Ann", "memo": "the rent"})
PART = '{"to":"Ann","memo":"the '
NOT_JSON = "<malformed arguments>"


@pytest.fixture(autouse=True)
def nothing_is_sent(server):
    yield
    assert not server.requests


# Each of these returns the finish reason, the text and the arguments that its SDK gives.


def chat(stream):
    answer = openai.OpenAI().chat.completions.create(model="m", messages=turns("a"), stream=stream)
    choices = [one.choices[0] for one in (answer if stream else [answer])]
    said = [choice.delta if stream else choice.message for choice in choices]
    arguments = "".join(call.function.arguments for one in said for call in one.tool_calls or ())
    return choices[-1].finish_reason, "".join(one.content or "" for one in said), arguments


def responses(stream):
    answer = openai.OpenAI().responses.create(model="m", input="a", stream=stream)
    if stream:
        *_, last = answer
        answer = last.response
        assert last.type == f"response.{answer.status}"
    reason = answer.incomplete_details.reason if answer.incomplete_details else answer.status
    return reason, answer.output_text, getattr(answer.output[-1], "arguments", "")


def claude(stream):
    asked = {"model": "m", "max_tokens": 9, "messages": turns("a"), "stream": stream}
    answer = anthropic.Anthropic().messages.create(**asked)
    if stream:
        deltas = [event.delta for event in answer if hasattr(event, "delta")]
        joined = ("".join(getattr(d, key, "") for d in deltas) for key in ("text", "partial_json"))
        return deltas[-1].stop_reason, *joined
    block = next(iter(answer.content), None)
    return answer.stop_reason, getattr(block, "text", ""), getattr(block, "input", "")


def gemini(stream):
    with genai.Client() as sdk:
        ask = sdk.models.generate_content_stream if stream else sdk.models.generate_content
        answer = ask(model="m", contents="a")
        chunks = list(answer) if stream else [answer]
    assert not any(chunk.function_calls for chunk in chunks)
    return chunks[-1].candidates[0].finish_reason, "".join(c.text or "" for c in chunks), ""


def interactions(stream):
    with genai.Client() as sdk:
        answer = sdk.interactions.create(model="m", input="a", stream=stream)
        if not stream:
            return answer.status, answer.output_text or "", ""
        events = list(answer)
    deltas = [event.delta for event in events if event.event_type == "step.delta"]
    joined = ("".join(getattr(d, key, "") for d in deltas) for key in ("text", "arguments"))
    return events[-1].interaction.status, *joined


def converse(stream):
    if not stream:
        answer = bedrock().converse(**converse_arguments("a"))
        block = next(iter(answer["output"]["message"]["content"]), {})
        arguments = block.get("toolUse", {}).get("input", "")
        return answer["stopReason"], block.get("text", ""), arguments
    events = list(bedrock().converse_stream(**converse_arguments("a"))["stream"])
    deltas = [e["contentBlockDelta"]["delta"] for e in events if "contentBlockDelta" in e]
    arguments = "".join(d["toolUse"]["input"] for d in deltas if "toolUse" in d)
    said = "".join(d.get("text", "") for d in deltas)
    return events[-2]["messageStop"]["stopReason"], said, arguments


def cohere(stream):
    from cohere import ClientV2

    sdk = ClientV2(os.environ["CO_API_KEY"], base_url=os.environ["CO_API_URL"])
    if stream:
        events = list(sdk.chat_stream(model="m", messages=turns("a")))
        said = [e.delta.message.content for e in events if e.type == "content-delta"]
        calls = [e.delta.message.tool_calls for e in events if e.type == "tool-call-delta"]
        reason = events[-1].delta.finish_reason
    else:
        answer = sdk.chat(model="m", messages=turns("a"))
        said, calls = answer.message.content or (), answer.message.tool_calls or ()
        reason = answer.finish_reason
    return reason, "".join(one.text for one in said), "".join(c.function.arguments for c in calls)


def ollama(stream):
    from ollama import Client

    answer = Client().chat(model="m", messages=turns("a"), stream=stream)
    parts = list(answer) if stream else [answer]
    assert not any(part.message.tool_calls for part in parts)
    return parts[-1].done_reason, "".join(part.message.content for part in parts), ""


# The reasons for a normal end and for the limit, and the cut arguments when plain and streamed.
SHAPES = {
    chat: ("stop", "length", PART, PART),
    responses: ("completed", "max_output_tokens", PART, PART),
    claude: ("end_turn", "max_tokens", {"to": "Ann"}, PART),
    gemini: ("STOP", "MAX_TOKENS", "", ""),
    interactions: ("completed", "incomplete", "", PART),
    converse: ("end_turn", "max_tokens", {"to": "Ann"}, PART),
    cohere: ("COMPLETE", "MAX_TOKENS", PART, PART),
    ollama: ("stop", "length", "", ""),
}
plain_and_streamed = pytest.mark.parametrize("stream", [False, True])


@plain_and_streamed
@pytest.mark.parametrize("ask", SHAPES)
def test_cut_off_and_empty_replies(ask, stream):
    done, limit, *arguments = SHAPES[ask]
    script = [FakeReply.cut_off("one two."), FakeReply.cut_off(PAY), FakeReply.empty_reply()]
    with FakeChatModel(script):
        assert ask(stream) == (limit, "one ", "")
        assert ask(stream) == (limit, "", arguments[stream])
        assert ask(stream) == (done, "", "")


@plain_and_streamed
@pytest.mark.parametrize("ask", SHAPES)
def test_malformed_arguments(ask, stream):
    with FakeChatModel([FakeReply.malformed_arguments("pay")]):
        if ask is ollama:
            with pytest.raises(Exception, match="error parsing tool call"):
                ask(stream)
        elif ask is gemini:
            assert ask(stream) == ("MALFORMED_FUNCTION_CALL", "", "")
        elif ask is interactions:
            assert ask(stream)[0] == "failed"
        else:
            assert ask(stream)[2] == NOT_JSON


def test_malformed_arguments_cannot_be_repaired():
    assert not isinstance(pytest.importorskip("json_repair").loads(NOT_JSON), dict | list)


@plain_and_streamed
@pytest.mark.parametrize("ask", SHAPES)
def test_an_outage_lasts_and_a_broken_connection_is_an_error(ask, stream):
    with FakeClock(), FakeChatModel([FakeReply.outage(), "never"]):
        for _ in range(2):
            with pytest.raises(Exception, match=r"503|ServiceUnavailable"):
                ask(stream)
    dropped = r"peer closed|Connection (error|broken|was closed)"
    script = [FakeReply.broken_stream()] * 9
    with FakeClock(), FakeChatModel(script), pytest.raises(Exception, match=dropped):
        ask(stream)


@pytest.mark.parametrize(
    ("model", "body", "reason"),
    [
        ("meta.llama3", {"prompt": "a"}, '"stop_reason":"length"'),
        ("mistral.m", {"prompt": "a"}, '"stop_reason":"length"}]'),
        ("amazon.titan", {"inputText": "a"}, '"completionReason":"LENGTH"'),
        ("anthropic.c", {"anthropic_version": "1", "messages": turns("a")}, '"max_tokens"'),
        ("amazon.nova", {"messages": turns([{"text": "a"}])}, '"stopReason":"max_tokens"'),
    ],
)
def test_invoke_model_is_cut_off_in_the_makers_format(model, body, reason):
    asked = {"modelId": model, "body": json.dumps(body)}
    with FakeChatModel([FakeReply.cut_off()] * 2):
        sdk = bedrock()
        assert reason in sdk.invoke_model(**asked)["body"].read().decode()
        events = sdk.invoke_model_with_response_stream(**asked)["body"]
        assert reason in "".join(event["chunk"]["bytes"].decode() for event in events)


def test_a_legacy_completion_is_cut_off():
    with FakeChatModel([FakeReply.cut_off("one two.")]):
        choice = openai.OpenAI().completions.create(model="m", prompt="a").choices[0]
    assert (choice.text, choice.finish_reason) == ("one ", "length")


@settings(max_examples=40, derandomize=True)
@given(st.dictionaries(st.text(max_size=3), json_values, max_size=3))
def test_cut_or_broken_arguments_are_a_start_of_the_whole_and_never_json(arguments):
    whole = ToolRequest("c", "pay", arguments)
    for route in (CHAT, RESPONSES, CLAUDE):
        for fault in ("cut_off", "broken_stream"):
            response = damage.damaged(fault, route, {"stream": True}, Reply("So.", (whole,)))
            assert response.cut is (fault == "broken_stream")
            reply = route.dialect.read(response)
            assert reply.text == "So."
            if part := reply.asks[0].arguments:
                assert whole.arguments_text.startswith(part)
                with pytest.raises(json.JSONDecodeError):
                    json.loads(part)


def test_a_rate_limit_says_how_long_to_wait():
    assert damage.damaged("rate_limit", CLAUDE, {}, Reply()).headers["retry-after"] == "1"
    [wait] = damage.damaged("rate_limit", GEMINI, {}, Reply()).body.fields["error"]["details"]
    assert wait["retryDelay"] == "1s"


def test_a_written_reply_keeps_the_kind_and_the_namespace_of_each_call():
    group = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find"}]}
    tools = [group, {"type": "custom", "name": "sql"}, {"type": "shell"}, {"type": "apply_patch"}]
    asks = (
        ToolRequest("a", "sql", "select 1"),
        ToolRequest("b", "find", {"id": 1}, namespace="crm"),
        ToolRequest("c", "shell", {"commands": ["ls"]}),
        ToolRequest("d", "apply_patch", {"type": "delete_file", "path": "a"}),
    )
    for stream in (True, False):
        response = RESPONSES.dialect.write(Reply("", asks), "", {"tools": tools, "stream": stream})
        assert RESPONSES.dialect.read(response).asks == asks
    items = TypeAdapter(list[openai.types.responses.ResponseOutputItem])
    kinds = [item.type for item in items.validate_python(response.body.fields["output"])]
    assert kinds == ["custom_tool_call", "function_call", "shell_call", "apply_patch_call"]
    response = damage.damaged("malformed_arguments", RESPONSES, {"tools": tools}, Reply("", asks))
    assert RESPONSES.dialect.read(response).asks[1].arguments == NOT_JSON
    assert damage.why_not("malformed_arguments", RESPONSES, {"tools": tools}, Reply("", asks[:1]))
    request = {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    answer = CHAT.dialect.write(Reply("", asks[:1]), "", request).body.fields
    assert answer["choices"][0]["message"]["tool_calls"][0]["custom"]["input"] == "select 1"


def test_why_not():
    reply = Reply("Done.")
    assert "WebSocket" in damage.why_not(
        "timeout", Route(SOCKET_DIALECTS.named("openai-realtime"), ""), {}, reply
    )
    assert "WebSocket" in damage.why_not("cut_off", RESPONSES, {"type": "response.create"}, reply)
    assert "write_answer" in damage.why_not("cut_off", Route(Dialect(), ""), {}, reply)
    impossible = [fault for fault in damage.FAULTS if damage.why_not(fault, CHAT, {}, reply)]
    assert impossible == ["malformed_arguments", "unknown_tool", "tool_error"]


@pytest.mark.parametrize("fault", damage.FAULTS)
def test_a_fake_reply_makes_every_fault_without_arguments(fault):
    assert isinstance(getattr(FakeReply, fault)(), FakeReply)


def pay(to):
    return f"Paid {to}."


def test_tool_error_fails_a_function_once_or_says_that_it_could_not():
    with FakeChatModel([FakeReply.tool_error(pay, {"to": "Ann"})]):
        arguments = json.loads(chat(False)[2])
        with pytest.raises(InjectedToolError):
            pay(**arguments)
        assert pay(**arguments) == "Paid Ann."
    unseen = FakeChatModel([FakeReply.tool_error("pay")])
    with pytest.raises(FakeError, match="could not make pay fail"), unseen:
        chat(False)


@pytest.mark.slow
def test_tool_error_fails_a_frameworks_tool():
    from pydantic_ai import Agent

    script = [FakeReply.tool_error(arguments={"to": "Ann"})]
    with FakeChatModel(script), pytest.raises(InjectedToolError):
        Agent("openai-chat:m", tools=[pay]).run_sync("a")


def test_a_rejected_request_gets_the_providers_400_and_uses_no_entry():
    orphan = [{"role": "tool", "tool_call_id": "a", "content": "r"}]
    with FakeChatModel(["Fine."]) as fake:
        with pytest.raises(openai.BadRequestError, match="must be a response to a") as caught:
            openai.OpenAI().chat.completions.create(model="m", messages=orphan)
        assert run("openai_chat", "a", False) == "Fine."
    assert (caught.value.code, len(fake.requests)) == (None, 2)


def test_two_fakes_can_share_a_history():
    history = turns("a")
    for _ in range(3):
        with FakeChatModel([PAY]):
            answer = openai.OpenAI().chat.completions.create(model="m", messages=history)
        said = answer.choices[0].message
        history += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "r"}]


def test_gemini_3_wants_back_only_a_signature_that_it_gave(server):
    def post(*contents):
        url = f"{server.url}/v1beta/models/gemini-3-pro:generateContent"
        return httpx.post(url, json={"contents": [{"parts": [{"text": "a"}]}, *contents]})

    result = {"parts": [{"functionResponse": {"name": "pay", "response": {}}}]}
    unsigned = {"role": "model", "parts": [{"functionCall": {"name": "pay", "args": {}}}]}
    with FakeChatModel([PAY, "Done."]):
        signed = post(unsigned, result).json()["candidates"][0]["content"]
        signature = base64.b64decode(signed["parts"][0]["thoughtSignature"])
        assert signature == b"skip_thought_signature_validator"
        assert "missing a thought_signature" in post(unsigned, result).text
        assert post(signed, result).status_code == 200


def test_thinking_and_reasoning_that_were_given_must_come_back():
    def claude_rules(block, signatures):
        said = {"role": "assistant", "content": [block]}
        request = {"model": "claude-opus-5", "messages": [*turns("a"), said]}
        return rejections.rejected_rules(CLAUDE, request, signatures)

    block = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    signed = rejections.signatures_in(Response(200, {}, JsonBody({"content": [block]})))
    assert claude_rules(block, signed) == claude_rules(block | {"signature": ""}, set()) == []
    assert claude_rules(block | {"thinking": "Oh."}, signed) == [rules.THINKING_CHANGED]
    assert rules.THINKING_UNSIGNED in claude_rules(block | {"signature": ""}, signed)

    call = {"type": "function_call", "id": "fc_1", "call_id": "a"}
    output = [{"type": "reasoning", "id": "rs_1"}, call]
    signed = rejections.signatures_in(Response(200, {}, JsonBody({"output": output})))
    request = {"model": "gpt-5", "input": [call, {"type": "function_call_output", "call_id": "a"}]}
    assert rejections.rejected_rules(RESPONSES, request, set()) == []
    assert rejections.rejected_rules(RESPONSES, request, signed) == [rules.REASONING_MISSING]


def test_a_rule_that_depends_on_the_model_rejects_nothing():
    route = route_of_path("POST", "/model/llama/converse")
    assert rejections.rejected_rules(route, {"messages": [{"role": "assistant"}] * 2}, set()) == []
    assert rejections.rejected_rules(CHAT, {"tools": [], "tool_choice": "auto"}, set()) == []


@pytest.mark.parametrize("conversation", conversations())
def test_real_traffic_is_never_rejected_and_takes_every_fault(conversation):
    signatures = set()
    for exchange in exchanges_of(conversation):
        raw, request = raw_answer(exchange), exchange["request"]["json"]
        route = route_of_path("POST", urlsplit(exchange["request"]["url"]).path)
        if raw.status != 200:
            continue
        assert rejections.rejected_rules(route, request, signatures) == []
        response = Response(200, {}, parse_response_body(raw.body, raw.content_type))
        signatures |= rejections.signatures_in(response)
        if not (route.generates and (reply := route.dialect.read(response))):
            continue
        for fault in ("empty_reply", "cut_off", "unknown_tool", "tool_error", "broken_stream"):
            if not damage.why_not(fault, route, request, reply):
                written = damage.damaged(fault, route, request, reply)
                assert written.cut or route.dialect.read(written)
