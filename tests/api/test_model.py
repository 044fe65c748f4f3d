import asyncio

import anthropic
import httpx2
import ollama
import openai
import pytest
from google import genai
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from support.calls import warm_python
from support.clients import bedrock, converse_arguments, turns

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    cassette_model,
    cassette_of,
    load_trace,
    use_cassette,
)


def chat(sdk, prompt):
    answer = sdk.chat.completions.create(model="m", messages=turns(prompt))
    return answer.choices[0].message.content


async def chat_async(sdk, prompt):
    answer = await sdk.chat.completions.create(model="m", messages=turns(prompt))
    return answer.choices[0].message.content


def claude_stream(sdk, prompt):
    with sdk.messages.stream(model="m", max_tokens=9, messages=turns(prompt)) as events:
        return events.get_final_text()


async def agent_stream(model, prompt):
    async with Agent(model).run_stream(prompt) as result:
        return await result.get_output()


async def chain_stream(model, prompt):
    return "".join([chunk.content async for chunk in model.bind(seed=1).astream(prompt)])


async def genai_stream(sdk, prompt):
    chunks = await sdk.aio.models.generate_content_stream(model="m", contents=prompt)
    return "".join([chunk.text async for chunk in chunks])


def bedrock_text(sdk, prompt):
    return sdk.converse(**converse_arguments(prompt))["output"]["message"]["content"][0]["text"]


MODELS = {
    "openai": (openai.OpenAI, chat),
    "with_options": (openai.OpenAI, lambda sdk, p: chat(sdk.with_options(timeout=9), p)),
    "openai async": (openai.AsyncOpenAI, chat_async),
    "anthropic": (anthropic.Anthropic, claude_stream),
    "genai": (genai.Client, lambda sdk, p: sdk.models.generate_content(model="m", contents=p).text),
    "genai async": (genai.Client, genai_stream),
    "boto3": (bedrock, bedrock_text),
    "ollama": (ollama.Client, lambda sdk, p: sdk.chat("m", turns(p)).message.content),
    "pydantic-ai": (lambda: OpenAIChatModel("m"), agent_stream),
    "langchain": (lambda: ChatOpenAI(model="m"), lambda m, p: m.model_copy().invoke(p).content),
    "langchain async": (lambda: ChatOpenAI(model="m"), chain_stream),
}


@pytest.mark.parametrize("name", MODELS)
async def test_two_models_each_use_their_own_file(name, server, keys, tmp_path):
    live, call = MODELS[name]
    kind = type(live())
    for replaying in (False, True):
        models = {n: cassette_model(tmp_path / f"{n}.json", live=live) for n in ("one", "two")}
        for prompt, model in models.items():
            assert isinstance(model, kind) or name == "boto3"  # boto3 makes a class a client.
            answer = call(model, prompt)
            answer = await answer if asyncio.iscoroutine(answer) else answer
            assert answer == f"You said: {prompt}"
        for prompt, model in models.items():
            cassette_of(model).verify_exhausted()
            cassette_of(model).close()
            assert [c.text for c in load_trace(f"{prompt}.json").calls] == [f"You said: {prompt}"]
        if not replaying:
            keys()
    assert len(server.requests) == 2


def test_another_client_is_left_alone(server, keys, path):
    model = cassette_model(path, live=openai.OpenAI)
    chat(model, "ours")
    chat(openai.OpenAI(), "theirs")
    cassette_of(model).close()
    assert "theirs" not in path.read_text()


def test_a_model_keeps_its_file_inside_a_block(server, keys, path):
    with use_cassette("block.json"):
        model = cassette_model(path, live=openai.OpenAI)
        chat(model, "ours")
        chat(openai.OpenAI(), "theirs")
        cassette_of(model).close()
    assert [load_trace(p).answer for p in (path, "block.json")] == [
        "You said: ours",
        "You said: theirs",
    ]


def test_a_miss_is_raised_at_the_call_and_again_on_closing(server, keys, path):
    with use_cassette(path):
        chat(openai.OpenAI(), "a")
    model = cassette_model(path, live=openai.OpenAI)
    with pytest.raises(CassetteMismatchError):
        chat(model, "b")
    with pytest.raises(CassetteMismatchError):
        cassette_of(model).close()
    with pytest.raises(CassetteError, match="is closed"):
        chat(model, "a")
    assert len(server.requests) == 1


def test_what_cannot_be_told_apart_is_refused(keys, path):
    with pytest.raises(CassetteError, match="Put use_cassette around"):
        cassette_model(path, live=object)
    shared = httpx2.Client()
    cassette_model(path, live=lambda: shared, mode="live")
    with pytest.raises(CassetteError, match="already belongs"):
        cassette_model("other.json", live=lambda: shared)
    with pytest.raises(TypeError, match="live=lambda"):
        cassette_model(path, live=openai.OpenAI())
    with pytest.raises(CassetteError, match="did not come from"):
        cassette_of(openai.OpenAI())


@pytest.mark.parametrize(("ending", "incomplete"), [("", False), ("1 / 0", True)])
@pytest.mark.slow
def test_a_script_saves_at_exit(ending, incomplete, server, keys, path):
    script = (
        "import agentic_test, openai\n"
        f"sdk = agentic_test.cassette_model({str(path)!r}, live=openai.OpenAI)\n"
        f"sdk.responses.create(model='m', input='a')\n{ending}"
    )
    warm_python("-c", script)
    assert load_trace(path).answer == "You said: a"
    assert ("incomplete" in path.read_text()) == incomplete
