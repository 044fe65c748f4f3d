"""One question through each real client. Base URLs and keys come from the environment."""

import asyncio
import inspect
import json
import os
from functools import cache

import pytest

CLIENTS = {}


def client(function):
    CLIENTS[function.__name__] = function
    return function


def run(name, prompt, stream):
    result = CLIENTS[name](prompt, stream)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def turns(prompt):
    return [{"role": "user", "content": prompt}]


def chat_text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


@client
def openai_chat(prompt, stream):
    import openai

    answer = openai.OpenAI().chat.completions.create(
        model="m", messages=turns(prompt), stream=stream
    )
    return chat_text(answer) if stream else answer.choices[0].message.content


@client
async def openai_chat_async(prompt, stream):
    import openai

    async with openai.AsyncOpenAI() as sdk:
        answer = await sdk.chat.completions.create(model="m", messages=turns(prompt), stream=stream)
        return chat_text([c async for c in answer]) if stream else answer.choices[0].message.content


@client
def openai_responses(prompt, stream):
    import openai

    if not stream:
        return openai.OpenAI().responses.create(model="m", input=prompt).output_text
    with openai.OpenAI().responses.stream(model="m", input=prompt) as events:
        return events.get_final_response().output_text


@client
async def openai_responses_async(prompt, stream):
    import openai

    async with openai.AsyncOpenAI() as sdk:
        if not stream:
            return (await sdk.responses.create(model="m", input=prompt)).output_text
        async with sdk.responses.stream(model="m", input=prompt) as events:
            return (await events.get_final_response()).output_text


@client
def anthropic_messages(prompt, stream):
    import anthropic

    arguments = {"model": "m", "max_tokens": 99, "messages": turns(prompt)}
    if not stream:
        return anthropic.Anthropic().messages.create(**arguments).content[0].text
    with anthropic.Anthropic().messages.stream(**arguments) as events:
        return events.get_final_text()


@client
async def anthropic_messages_async(prompt, stream):
    import anthropic

    arguments = {"model": "m", "max_tokens": 99, "messages": turns(prompt)}
    async with anthropic.AsyncAnthropic() as sdk:
        if not stream:
            return (await sdk.messages.create(**arguments)).content[0].text
        async with sdk.messages.stream(**arguments) as events:
            return await events.get_final_text()


@client
def genai(prompt, stream):
    from google.genai import Client

    with Client() as sdk:
        if not stream:
            return sdk.models.generate_content(model="m", contents=prompt).text
        return "".join(
            c.text for c in sdk.models.generate_content_stream(model="m", contents=prompt)
        )


@client
async def genai_async(prompt, stream):
    from google.genai import Client

    owner = Client()
    async with owner.aio as sdk:
        if not stream:
            return (await sdk.models.generate_content(model="m", contents=prompt)).text
        chunks = await sdk.models.generate_content_stream(model="m", contents=prompt)
        return "".join([chunk.text async for chunk in chunks])


def converse_arguments(prompt):
    return {"modelId": "m:0", "messages": [{"role": "user", "content": [{"text": prompt}]}]}


def converse_text(events):
    return "".join(
        e["contentBlockDelta"]["delta"]["text"] for e in events if "contentBlockDelta" in e
    )


@cache
def _aws_descriptions():
    from botocore.loaders import create_loader

    return create_loader()


def bedrock():
    """A new session finds the credentials anew. Only the parsed data files are shared."""
    import boto3
    import botocore.session

    session = botocore.session.get_session()
    session.register_component("data_loader", _aws_descriptions())
    return boto3.Session(botocore_session=session).client("bedrock-runtime")


@client
def boto3_converse(prompt, stream):
    if stream:
        return converse_text(bedrock().converse_stream(**converse_arguments(prompt))["stream"])
    return bedrock().converse(**converse_arguments(prompt))["output"]["message"]["content"][0][
        "text"
    ]


@client
def boto3_invoke(prompt, stream):
    sent = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": turns(prompt)})
    if not stream:
        return json.load(bedrock().invoke_model(modelId="m", body=sent)["body"])["content"][0][
            "text"
        ]
    events = bedrock().invoke_model_with_response_stream(modelId="m", body=sent)["body"]
    chunks = [json.loads(event["chunk"]["bytes"]) for event in events]
    return "".join(chunk.get("delta", {}).get("text", "") for chunk in chunks)


@client
async def aiobotocore_converse(prompt, stream):
    from aiobotocore.session import get_session

    async with get_session().create_client("bedrock-runtime") as sdk:
        if stream:
            answer = await sdk.converse_stream(**converse_arguments(prompt))
            return converse_text([event async for event in answer["stream"]])
        answer = await sdk.converse(**converse_arguments(prompt))
        return answer["output"]["message"]["content"][0]["text"]


def litellm_arguments(model, prompt, stream):
    base = os.environ["OPENAI_BASE_URL" if "openai" in model else "ANTHROPIC_BASE_URL"]
    return {"model": model, "messages": turns(prompt), "stream": stream, "api_base": base}


def litellm_clients(provider):
    def plain(prompt, stream):
        import litellm

        answer = litellm.completion(**litellm_arguments(f"{provider}/m", prompt, stream))
        return chat_text(answer) if stream else answer.choices[0].message.content

    async def awaiting(prompt, stream):
        import litellm

        answer = await litellm.acompletion(**litellm_arguments(f"{provider}/m", prompt, stream))
        return chat_text([c async for c in answer]) if stream else answer.choices[0].message.content

    return {f"litellm_{provider}": plain, f"litellm_{provider}_async": awaiting}


CLIENTS |= litellm_clients("openai") | litellm_clients("anthropic")


@client
def pydantic_ai(prompt, stream):
    from pydantic_ai import Agent

    agent = Agent("openai-chat:m")
    return agent.run_stream_sync(prompt).get_output() if stream else agent.run_sync(prompt).output


@client
async def pydantic_ai_async(prompt, stream):
    from pydantic_ai import Agent

    agent = Agent("anthropic:m")
    if not stream:
        return (await agent.run(prompt)).output
    async with agent.run_stream(prompt) as result:
        return await result.get_output()


def chat_model():
    import openai
    from langchain_openai import ChatOpenAI

    # Its default async client is shared, and would outlive each test's event loop.
    return ChatOpenAI(model="m", http_async_client=openai.DefaultAsyncHttpxClient())


def graph():
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import RetryPolicy

    builder = StateGraph(MessagesState)
    node = (lambda state: state["messages"]) | chat_model() | (lambda reply: {"messages": [reply]})
    builder.add_node("model", node, retry_policy=RetryPolicy())
    return builder.add_edge(START, "model").compile()


@client
def langgraph(prompt, stream):
    state = {"messages": turns(prompt)}
    if stream:
        return "".join(chunk.content for chunk, _ in graph().stream(state, stream_mode="messages"))
    return graph().invoke(state)["messages"][-1].content


@client
async def langgraph_async(prompt, stream):
    state = {"messages": turns(prompt)}
    if stream:
        chunks = graph().astream(state, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])
    return (await graph().ainvoke(state))["messages"][-1].content


def agents_agent(**options):
    import openai
    from agents import Agent, OpenAIResponsesModel

    return Agent(name="support", model=OpenAIResponsesModel("m", openai.AsyncOpenAI()), **options)


@client
async def openai_agents(prompt, stream):
    from agents import Runner

    if not stream:
        return (await Runner.run(agents_agent(), prompt)).final_output
    result = Runner.run_streamed(agents_agent(), prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


@client
def cohere_chat(prompt, stream):
    import cohere

    sdk = cohere.ClientV2(os.environ["CO_API_KEY"], base_url=os.environ["CO_API_URL"])
    if not stream:
        return sdk.chat(model="m", messages=turns(prompt)).message.content[0].text
    events = sdk.chat_stream(model="m", messages=turns(prompt))
    return "".join(e.delta.message.content.text for e in events if e.type == "content-delta")


@client
def ollama_chat(prompt, stream):
    import ollama

    answer = ollama.Client().chat(model="m", messages=turns(prompt), stream=stream)
    return "".join(part.message.content for part in (answer if stream else [answer]))


def client_names():
    """Every client, as a test parameter. litellm is slow to import."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] if "litellm" in name else [])
        for name in CLIENTS
    ]
