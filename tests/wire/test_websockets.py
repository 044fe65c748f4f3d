"""Responses, Realtime and Gemini Live over WebSockets, through their SDKs and plain clients."""

import asyncio
import base64
import json
import random
import threading
import uuid

import aiohttp
import openai
import pytest
from google import genai
from support.command import command
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect
from websockets.sync.server import serve

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    CassetteWarning,
    EvalCheck,
    FakeChatModel,
    load_trace,
    require,
    use_cassette,
)
from agentic_test.dialects.conversation import Reply, ToolRequest, Usage
from agentic_test.dialects.openai.responses import OpenAIResponses
from agentic_test.wire import websocket

KEY = "k3y0a1b2c3d4e5f6"
SPEECH, HEARD = (base64.b64encode(random.Random(n).randbytes(3000)).decode() for n in (1, 2))


def response_events(calls_a_tool):
    asks = (ToolRequest("c1", "get_order", {"order": "7"}),) * calls_a_tool
    reply = Reply(
        "" if asks else f"Shipped {uuid.uuid4().hex}",
        asks,
        Usage(3, 4),
        model="m",
        id=uuid.uuid4().hex,
    )
    return [event["data"] for event in OpenAIResponses().write_events(reply)]


def responses_api(frame, history):
    yield from response_events("previous_response_id" not in frame and bool(frame.get("tools")))


def realtime_api(frame, history):
    kinds = [one["type"] for one in history]
    if frame is None:
        yield {"type": "session.created", "session": {"id": uuid.uuid4().hex}}
    elif frame["type"] == "session.update":
        yield {"type": "session.updated", "session": frame["session"]}
    elif frame["type"] == "response.create" or kinds[-2:] == ["input_audio_buffer.append"] * 2:
        *events, last = response_events(kinds.count("response.create") == 1)
        yield from events
        yield {"type": "response.output_audio.delta", "delta": SPEECH}
        yield last | {"type": "response.done"}


def live_api(frame, history):
    if "setup" in frame:
        yield {"setupComplete": {}}
    elif len(history) == 2:
        yield {
            "toolCall": {
                "functionCalls": [{"id": "c1", "name": "get_order", "args": {"order": "7"}}]
            }
        }
    else:
        audio = {"inlineData": {"mimeType": "audio/pcm", "data": SPEECH}}
        for part in ({"text": "Ship"}, audio, {"text": f"ped {uuid.uuid4().hex}"}):
            yield {"serverContent": {"modelTurn": {"parts": [part]}}}
        usage = {"promptTokenCount": 3, "responseTokenCount": 4}
        yield {"serverContent": {"turnComplete": True}, "usageMetadata": usage}


@pytest.fixture
def model():
    def talk(connection):
        path, history = connection.request.path, []
        api = live_api if "Bidi" in path else realtime_api if "realtime" in path else responses_api
        server.connections_made += 1

        def answer(frame):
            for event in api(frame, history):
                connection.send(
                    json.dumps(event).encode() if api is live_api else json.dumps(event)
                )

        if api is realtime_api:
            answer(None)
        for message in connection:
            history.append(json.loads(message))
            if server.close_code:
                return connection.close(server.close_code)
            answer(history[-1])

    with serve(talk, "127.0.0.1", 0) as server:
        server.url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        server.connections_made = server.close_code = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


def client_for(model, kind=openai.OpenAI):
    return kind(api_key=KEY, base_url="http://127.0.0.1:9/v1", websocket_base_url=f"{model.url}/v1")


def until(kind, connection):
    return next(event for event in connection if event.type == kind).response


TOOLS = [{"type": "function", "name": "get_order", "parameters": {}}]
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "on its way"}


def over_responses(model, prompt="Where is it?"):
    with client_for(model).responses.connect() as connection:
        connection.response.create(model="m", input=prompt, tools=TOOLS)
        first = until("response.completed", connection)
        connection.response.create(model="m", input=[RESULT], previous_response_id=first.id)
        return until("response.completed", connection).output[0].content[0].text


def over_realtime(model, prompt="Where is it?"):
    with client_for(model).realtime.connect(model="m") as connection:
        connection.session.update(
            session={"type": "realtime", "tools": TOOLS}, event_id=uuid.uuid4().hex
        )
        said = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": prompt}],
        }
        for item in (said, RESULT):
            connection.conversation.item.create(item=item)
            connection.response.create()
            response = until("response.done", connection)
        return response.output[0].content[0].text


def over_gemini_live(model, prompt="Where is it?"):
    async def talk():
        client = genai.Client(api_key=KEY, http_options={"base_url": "http://127.0.0.1:9"})
        # The SDK would insist on TLS.
        client._api_client._websocket_base_url = lambda *_: model.url
        client._api_client._websocket_ssl_ctx = {}
        async with client.aio.live.connect(
            model="m", config={"tools": [{"function_declarations": [{"name": "get_order"}]}]}
        ) as session:
            await session.send_client_content(turns={"role": "user", "parts": [{"text": prompt}]})
            said = ""
            async for message in session.receive():
                if message.tool_call:
                    result = {"id": "c1", "name": "get_order", "response": {"status": "on its way"}}
                    await session.send_tool_response(function_responses=[result])
                elif message.server_content.model_turn:
                    said += message.server_content.model_turn.parts[0].text or ""
            return said

    return asyncio.run(talk())


APIS = [over_responses, over_realtime, over_gemini_live]


@pytest.mark.parametrize("talk", APIS)
def test_a_session_replays_and_is_read_as_steps(talk, model, path):
    answers = []
    for mode in ("record", "replay", "update"):
        with use_cassette(path, mode=mode) as cassette:
            answers.append(talk(model))
        cassette.verify_exhausted()
    assert (len(set(answers)), model.connections_made) == (1, 1)
    for trace in (cassette.trace, load_trace(path)):
        assert (trace.steps, trace.answer, trace.calls[-1].usage) == (2, answers[0], Usage(3, 4))
        assert "on its way" in str(trace.tool_calls[0].result)
        require(trace, EvalCheck.called_tool("get_order", {"order": "7"}, times=1))
    assert KEY not in path.read_text() and SPEECH not in command("cassette", "show", path).stdout


@pytest.mark.parametrize("talk", APIS)
def test_a_changed_frame_is_explained_and_update_records_it(talk, model, path):
    with use_cassette(path):
        talk(model)
    with (
        pytest.raises(CassetteMismatchError, match="the user's message changed") as miss,
        use_cassette(path),
    ):
        talk(model, "Is it lost?")
    assert (miss.value.actual, model.connections_made) == ("Is it lost?", 1)
    for mode in ("update", "replay"):
        with use_cassette(path, mode=mode) as cassette:
            assert talk(model, "Is it lost?").startswith("Shipped")
        cassette.verify_exhausted()
    assert model.connections_made == 2


async def speak_with_websockets(url, frames):
    async with connect_async(url) as connection:

        async def read():
            return [
                event
                async for m in connection
                if (event := json.loads(m))["type"] != "response.done" or await connection.close()
            ]

        reader = asyncio.create_task(read())
        for frame in frames:
            await asyncio.sleep(0.01)
            await connection.send(json.dumps(frame))
        return await reader


async def speak_with_aiohttp(url, frames):
    async with aiohttp.ClientSession() as session, session.ws_connect(url) as connection:
        for frame in frames:
            await connection.send_json(frame)
        events = []
        while (event := await connection.receive_json())["type"] != "response.done":
            events.append(event)
        return events


@pytest.mark.parametrize("speak", [speak_with_websockets, speak_with_aiohttp])
async def test_audio_is_matched_by_its_hash_and_stored_once(speak, model, path):
    url, frames = (
        f"{model.url}/v1/realtime",
        [{"type": "input_audio_buffer.append", "audio": HEARD}] * 2,
    )
    heard = []
    for _ in range(2):
        with use_cassette(path, redact=lambda text: text.replace("A", "_")) as cassette:
            heard.append(await speak(url, frames))
        cassette.verify_exhausted()
    assert heard[0] == heard[1] and (cassette.trace.steps, model.connections_made) == (1, 1)
    assert (path.read_text().count(SPEECH), HEARD in path.read_text()) == (1, False)
    with pytest.raises(CassetteMismatchError, match="audio") as miss, use_cassette(path):
        await speak(url, [frames[0], frames[0] | {"audio": SPEECH}])
    assert SPEECH[:40] not in str(miss.value)


async def test_openai_agents_over_a_websocket_replays_and_obeys_a_fake(model, path):
    from agents import Agent, OpenAIProvider, RunConfig, Runner

    async def run():
        client = client_for(model, openai.AsyncOpenAI)
        provider = OpenAIProvider(openai_client=client, use_responses_websocket=True)
        result = await Runner.run(
            Agent(name="a", model="m"), "hi", run_config=RunConfig(model_provider=provider)
        )
        await provider.aclose()
        return result.final_output

    answers = []
    for _ in range(2):
        with use_cassette(path):
            answers.append(await run())
    with FakeChatModel(["Faked."]):
        assert (await run(), answers[0], model.connections_made) == ("Faked.", answers[1], 1)


def test_a_connection_that_breaks_is_an_outage(model, path):
    model.close_code = 1011
    with (
        pytest.warns(CassetteWarning, match="never recorded"),
        use_cassette(path),
        connect(f"{model.url}/v1/responses") as connection,
    ):
        connection.send('{"type": "response.create"}')
        with pytest.raises(ConnectionClosedError):
            connection.recv()
    assert not path.exists()


def test_a_reader_that_waits_for_more_than_was_recorded_is_told(model, path, monkeypatch):
    monkeypatch.setitem(websocket._PATIENCE, True, 0.05)
    with use_cassette(path), connect(f"{model.url}/v1/realtime") as connection:
        connection.recv()
    with use_cassette(path), connect(f"{model.url}/v1/realtime") as connection:
        connection.recv()
        with pytest.raises(TimeoutError):
            connection.recv(timeout=0.01)
        with pytest.raises(CassetteError, match="did not read when this was recorded"):
            connection.recv()


def test_a_realtime_rate_limit_is_not_recorded_and_a_subprotocols_key_is_not_stored(
    model, path, monkeypatch
):
    def talk(error):
        done = {"status": "failed", "status_details": {"type": "failed", "error": error}}
        frames = [{"type": "response.done", "response": done}]
        monkeypatch.setitem(globals(), "realtime_api", lambda frame, _: frames if frame else [])
        protocols = ["realtime", f"openai-insecure-api-key.{KEY}"]
        with (
            use_cassette(path, mode="record"),
            connect(f"{model.url}/v1/realtime?model=m", subprotocols=protocols) as connection,
        ):
            connection.send(json.dumps({"type": "response.create"}))
            connection.recv()

    talk({"code": "invalid_value", "message": f"Not with {KEY}."})
    before = path.read_text()
    with pytest.warns(CassetteWarning, match="never recorded"):
        talk({"code": "rate_limit_exceeded"})
    assert path.read_text() == before and "Not with [REDACTED]" in before
