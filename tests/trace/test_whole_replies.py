"""Each text, tool call, flag and token of an answer is read, or the evidence is incomplete."""

import json
import threading
from contextlib import contextmanager

import openai
import pytest
from support.calls import CHAT, body, post
from support.loopback import Raw, as_json
from websockets.sync.server import serve

from agentic_test import EvalCheck, Trace, capture, load_trace, require, use_cassette
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.dialects.routing import BY_BODY_DIALECTS, route_of_path
from agentic_test.trace.accounting import account_for
from agentic_test.trace.observed import ObservedCall
from agentic_test.trace.tool_calls import Run, ToolCall, ToolLog
from agentic_test.wire.bodies import JsonBody, StreamBody
from agentic_test.wire.messages import SOCKET_METHOD, Response

RESPONSES, MESSAGES, GEMINI = "/v1/responses", "/v1/messages", "/v1/models/m:generateContent"
REALTIME, LIVE = "/v1/realtime", "/ws/Service.BidiGenerateContent"


def read(target, answer, request=None):
    """The trace of one answer. A list stands for the events of a stream."""
    content = JsonBody(answer)
    if isinstance(answer, list):
        content = StreamBody("sse", [{"data": event} for event in answer])
    route = route_of_path(SOCKET_METHOD if target in (REALTIME, LIVE) else "POST", target)
    observed = [ObservedCall(route, JsonBody(request or {}), Response(200, {}, content))]
    return Trace(lambda: observed)


def message(said, phase=None):
    content = [{"type": "output_text", "text": said, "annotations": []}]
    return {"type": "message", "id": said, "role": "assistant", "phase": phase, "content": content}


def chat(*messages, **fields):
    return {"choices": [{"message": one, "finish_reason": "stop"} for one in messages], **fields}


def chunks(*deltas):
    return [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]


def candidate(*parts, **fields):
    return {"content": {"parts": list(parts)}, "finishReason": "STOP", **fields}


@pytest.mark.parametrize("stream", [False, True])
def test_commentary_is_apart_from_the_final_answer(stream, server, keys):
    output = [message("Let me see.", "commentary"), message("Paid.", "final_answer")]
    answer = {"id": "r", "status": "completed", "output": output}
    events = []
    for index, item in enumerate(output):
        added = {"type": "response.output_item.added", "item": item | {"content": []}}
        delta = {"type": "response.output_text.delta", "delta": item["id"]}
        events += [event | {"output_index": index} for event in (added, delta)]
    events.append({"type": "response.completed", "response": answer | {"output": []}})
    data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    server.answer = lambda _: Raw([data], "text/event-stream") if stream else as_json(answer)
    with capture() as trace:
        list(openai.OpenAI().responses.create(model="m", input="a", stream=stream))
    assert (trace.answer, trace.calls[0].commentary) == ("Paid.", "Let me see.")
    assert trace.missing_evidence is None


SPEECH = {"inlineData": {"mimeType": "audio/pcm", "data": "AAAA"}}
SPOKEN = {"type": "message", "content": [{"type": "output_audio", "transcript": "Hello"}]}
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}


@pytest.mark.parametrize(
    ("target", "answer", "said", "beside"),
    [
        (RESPONSES, {"output": [message("Let me see.", "commentary")]}, "Let me see.", ""),
        (RESPONSES, {"output": [REFUSAL]}, "No.", ""),
        (CHAT, chat({"content": None, "refusal": "No."}), "No.", ""),
        (CHAT, chat({"content": "One"}, {"content": "Two"}), "One", "Two"),
        (CHAT, chat({"audio": {"id": "a", "data": "AAAA", "transcript": "Hi"}}), "Hi", ""),
        (CHAT, chunks({"audio": {"transcript": "H"}}, {"audio": {"transcript": "i"}}), "Hi", ""),
        (CHAT, chat({"audio": {"id": "a", "data": "AAAA"}}), None, ""),
        (CHAT, {"choices": []}, None, ""),
        (CHAT, chat({"content": ""}, usage={"prompt_tokens": 1, "completion_tokens": 9}), "", ""),
        (CHAT, chat({"content": "Hi", "provider_specific_fields": {"a": "b c"}}), "Hi", ""),
        ("/v1/completions", {"choices": [{"text": "One"}, {"text": "Two"}]}, "One", "Two"),
        (GEMINI, {"candidates": [candidate({"text": t}) for t in ("One", "Two")]}, "One", "Two"),
        (LIVE, [{"serverContent": {"modelTurn": {"parts": [SPEECH]}}}], None, ""),
        (
            LIVE,
            [
                {"sessionResumptionUpdate": {"newHandle": "h"}},
                {"serverContent": {"inputTranscription": {"text": "Good day"}}},
                {"serverContent": {"modelTurn": {"parts": [SPEECH]}}},
                {"serverContent": {"outputTranscription": {"text": "Hello"}}},
            ],
            "Hello",
            "",
        ),
        (
            REALTIME,
            [
                {"type": "conversation.item.added", "item": message("Good day")},
                {"type": "rate_limits.updated", "rate_limits": [{"name": "tokens"}]},
                {"type": "response.created", "response": {"output_modalities": ["audio"]}},
                {"type": "response.output_audio.delta", "delta": "AAAA"},
                {"type": "response.output_audio_transcript.delta", "delta": "Hello"},
                {"type": "response.done", "response": {"status": "completed", "output": [SPOKEN]}},
            ],
            "Hello",
            "",
        ),
    ],
)
def test_text_is_read_or_unknown(target, answer, said, beside):
    trace = read(target, answer)
    assert (trace.answer, trace.calls[0].commentary, trace.unreadable_calls) == (said, beside, [])


ENDED = {"type": "response.completed", "response": {"status": "completed"}}
PIECES = [{"type": "response.aside.delta", "delta": letter} for letter in "tab"]


@pytest.mark.parametrize(
    ("target", "answer", "problem"),
    [
        (CHAT, chat({"content": "Hi", "aside": "Psst"}), "in choices.message.aside"),
        (MESSAGES, {"content": [{"type": "aside", "words": "Psst"}]}, "in content.words"),
        (RESPONSES, {"output": [message("Hi") | {"type": "aside"}]}, "in output.content.text"),
        (
            RESPONSES,
            [{"type": "response.output_item.done", "item": message("bat")}, *PIECES, ENDED],
            "in delta",
        ),
        (LIVE, [{"serverContent": {"aside": "Do not tell."}}], "in serverContent.aside"),
        (
            CHAT,
            chat({"content": None}, usage={"prompt_tokens": 1, "completion_tokens": 90}),
            "90 generated tokens",
        ),
        (MESSAGES, {"content": [], "usage": {"planning_tokens": 90}}, "in planning_tokens"),
        (MESSAGES, {"content": [{"type": "browser_use", "id": "b"}]}, "call of browser_use"),
    ],
)
def test_what_is_not_read_makes_the_evidence_incomplete(target, answer, problem):
    with pytest.raises(AssertionError, match=problem):
        require(read(target, answer), EvalCheck.did_not_call_tool("refund"))


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>Hm.</think> Yes.", "Yes."),
        ("Hm.\n</think>\n\nYes.", "Yes."),
        ("Hm.</think>Yes.", "Yes."),
        ("</think>Yes.", "Yes."),
        ("It ends with `</think>`.", None),
        ("The </think> tag ends it.", None),
        ("It is ZEBRA. Use **</think>** to end.", None),
        ("It is ZEBRA, (</think>) to end.", None),
        ("Write <think>this</think>", None),
        ("```\n</think>\n```", None),
        ('{"reason": "It leaks.</think>", "passed": false}', None),
    ],
)
def test_reasoning_needs_no_opening_tag(reply, answer):
    assert without_reasoning(reply) == (answer or reply)


def test_all_tokens_are_counted():
    details = {"cached_tokens": 1, "cache_write_tokens": 3}
    usage = {"input_tokens": 9, "output_tokens": 2, "total_tokens": 20}
    answer = {"output": [message("Hi")], "usage": usage | {"input_tokens_details": details}}
    counted = read(RESPONSES, answer).usage
    assert (counted.output_tokens, counted.cache_write_tokens) == (11, 3)
    answer = chat({"content": "Hi"}, usage={"prompt_tokens": 9, "prompt_tokens_details": details})
    assert read(CHAT, answer).usage.cache_write_tokens == 3


@pytest.mark.parametrize("name", ["responseTokenCount", "candidatesTokenCount"])
def test_a_live_turn_has_its_searches_and_tokens(name):
    frames = [{"serverContent": {"groundingMetadata": {"webSearchQueries": [q]}}} for q in "ab"]
    frames.append({"usageMetadata": {"promptTokenCount": 1, name: 90}})
    trace = read(LIVE, frames)
    assert trace.provider_tool_calls == [ToolCall("google_search", {"queries": ["a", "b"]})]
    assert trace.usage.output_tokens == 90


def test_a_search_beside_another_tool_of_geminis_is_read():
    grounding = {"webSearchQueries": ["a"]}
    answer = candidate({"executableCode": {"code": "1"}}, groundingMetadata=grounding)
    calls = read(GEMINI, {"candidates": [answer]}).provider_tool_calls
    assert [call.name for call in calls] == ["code_execution", "google_search"]


def result_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


def gemini_result(response):
    return {"contents": [{"parts": [{"functionResponse": {"name": "a", "response": response}}]}]}


@pytest.mark.parametrize("failed", [False, True])
def test_each_dialects_flag_of_a_failed_result_is_read(failed):
    passed_on = {"content": [], "isError": failed}
    requests = [
        ("anthropic", result_block({"type": "tool_result", "is_error": failed})),
        ("bedrock-converse", result_block({"toolResult": {"status": failed and "error"}})),
        ("gemini", gemini_result({"error": "denied" if failed else None})),
        ("gemini", gemini_result({"result": passed_on})),
        ("gemini-interactions", {"input": [{"type": "function_result", "is_error": failed}]}),
        ("openai-chat", body({"role": "tool", "content": json.dumps(passed_on)})),
        ("openai-responses", {"input": [{"type": "a_output", "status": failed and "failed"}]}),
    ]
    dialects = {dialect.name: dialect for dialect in BY_BODY_DIALECTS}
    for name, request in requests:
        assert dialects[name].messages(request)[0].results[0].is_error is failed, name
    call = {"type": "mcp_call", "id": "m", "name": "a", "error": "denied" if failed else None}
    assert read(RESPONSES, {"output": [call]}).provider_tool_calls[0].is_error is failed


def test_tools_with_one_name_stay_apart(server):
    spaces = ("crm", "billing")
    tools = [
        {"type": "namespace", "name": n, "tools": [{"name": "lookup", "parameters": {"title": n}}]}
        for n in spaces
    ]
    # Some servers give every call the same id.
    call = {"type": "function_call", "call_id": "c", "name": "lookup", "arguments": "{}"}
    calls = [call | {"namespace": name} for name in spaces]
    history = [calls[1], {"type": "function_call_output", "call_id": "c", "output": "paid"}]
    outputs = [calls, [message("Paid.")]]
    server.answer = lambda _: as_json({"output": outputs.pop(0)})
    with capture() as trace:
        for items in ("a", history):
            post(server, {"input": items, "tools": tools}, RESPONSES)
    assert trace.calls[0].tool_schemas == {f"{name}.lookup": {"title": name} for name in spaces}
    answered = [(tool.full_name, tool.has_result) for tool in trace.tool_calls]
    assert answered == [("crm.lookup", False), ("billing.lookup", True)]


@pytest.mark.parametrize(("call_id", "ran"), [("billing", [False, True]), ("", [None, None])])
def test_a_run_counts_only_for_its_own_namespace(call_id, ran):
    calls = [ToolCall("lookup", {}, id=name, namespace=name) for name in ("crm", "billing")]
    log = ToolLog()
    log.add(Run("lookup", {}, call_id))
    account_for(log, calls, int)
    assert [call.ran for call in calls] == ran


@contextmanager
def realtime_server(session):
    def talk(socket):
        socket.send(json.dumps({"type": "session.created", "session": session}))
        for _ in socket:
            output = [message("Let me see.", "commentary"), message("Paid.", "final_answer")]
            response = {"id": "r", "status": "completed", "output": output}
            socket.send(json.dumps({"type": "response.done", "response": response}))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1"


@pytest.mark.parametrize("session", [{}, {"model": "gpt-realtime-2025-08-28"}])
def test_a_realtime_call_knows_its_model(session, keys, path):
    traces = []
    with realtime_server(session) as url:
        for mode in ("record", "replay"):
            connection = openai.OpenAI(base_url=url).realtime.connect(model="gpt-realtime")
            with use_cassette(path, mode=mode) as cassette, capture() as trace, connection as live:
                live.response.create()
                while live.recv().type != "response.done":
                    pass
            traces += [trace, cassette.trace, load_trace(path)]
    for trace in traces:
        (call,) = trace.calls
        assert call.model == session.get("model", "gpt-realtime")
        assert call.requested_model == "gpt-realtime"
        assert (call.text, call.commentary) == ("Paid.", "Let me see.")
