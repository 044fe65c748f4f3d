"""On real traffic, our reading must agree with what each provider's own SDK parses."""

import json

import anthropic
import cohere
import openai
import pytest
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.calls import post
from support.clients import bedrock, converse_arguments, turns
from support.corpus import conversations, exchanges_of, raw_answer, target

from agentic_test import capture


def arguments_of(text):
    return json.loads(text) if text else {}


def said(content):
    if isinstance(content, list):  # Mistral's reasoning models answer in blocks.
        return "".join(block["text"] for block in content if block["type"] == "text")
    return content or ""


def by_openai_chat(streamed, server):
    answer = openai.OpenAI().chat.completions.create(model="m", messages=[], stream=streamed)
    if streamed:
        state, usage = ChatCompletionStreamState(), None
        for chunk in answer:
            # The SDK's accumulator knows only OpenAI's own fields, and drops an earlier usage.
            usage = chunk.usage or (chunk.model_extra.get("x_groq") or {}).get("usage") or usage
            for choice in chunk.choices:
                choice.delta.model_extra.clear()
                choice.delta.content = said(choice.delta.content)
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    else:
        usage = answer.usage
    message, usage = answer.choices[0].message, usage and dict(usage)
    calls = [
        (c.function.name, arguments_of(c.function.arguments)) for c in message.tool_calls or ()
    ]
    tokens = usage and (usage["prompt_tokens"], usage["total_tokens"] - usage["prompt_tokens"])
    return said(message.content), calls, tokens


def by_openai_responses(streamed, server):
    answer = openai.OpenAI().responses.create(model="m", input="", stream=streamed)
    if streamed:
        answer = [event.response for event in answer if hasattr(event, "response")][-1]
    calls = [
        (i.name, arguments_of(i.arguments)) for i in answer.output if i.type == "function_call"
    ]
    calls += [
        ("tool_search", item.arguments)
        for item in answer.output
        if item.type == "tool_search_call" and item.execution == "client"
    ]
    usage = answer.usage
    return answer.output_text, calls, usage and (usage.input_tokens, usage.output_tokens)


def read_claude(message):
    # The totals leave out an advisor's and a compaction's tokens, which are billed too.
    iterations = getattr(message.usage, "iterations", None) or ()
    parts = [message.usage, *(i for i in iterations if i.type != "message")]
    cached = sum(
        (u.cache_read_input_tokens or 0) + (u.cache_creation_input_tokens or 0) for u in parts
    )
    return (
        "".join(block.text for block in message.content if block.type == "text"),
        [(block.name, block.input) for block in message.content if block.type == "tool_use"],
        (sum(u.input_tokens for u in parts) + cached, sum(u.output_tokens for u in parts)),
    )


def by_anthropic(streamed, server):
    messages, asked = (
        anthropic.Anthropic().beta.messages,
        {"model": "m", "max_tokens": 1, "messages": []},
    )
    if not streamed:
        return read_claude(messages.create(**asked))
    with messages.stream(**asked) as events:
        return read_claude(events.get_final_message())


def by_genai(streamed, server):
    with genai.Client() as sdk:
        generate = sdk.models.generate_content_stream if streamed else sdk.models.generate_content
        answer = generate(model="m", contents="a")
        chunks = list(answer) if streamed else [answer]
    usage = chunks[-1].usage_metadata
    sent = (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0)
    return (
        "".join(chunk.text or "" for chunk in chunks),
        [(call.name, call.args or {}) for chunk in chunks for call in chunk.function_calls or ()],
        usage.prompt_token_count and (sent, usage.total_token_count - sent),
    )


def by_boto3(streamed, server):
    if streamed:
        blocks = {}
        for event in bedrock().converse_stream(**converse_arguments("a"))["stream"]:
            (part,) = event.values()
            usage = part.get("usage")
            block = blocks.setdefault(part.get("contentBlockIndex"), {"text": "", "input": ""})
            block |= part.get("start", {})
            block["text"] += part.get("delta", {}).get("text", "")
            block["input"] += part.get("delta", {}).get("toolUse", {}).get("input", "")
        content = list(blocks.values())
        for block in content:
            block.get("toolUse", {})["input"] = arguments_of(block["input"])
    else:
        answer = bedrock().converse(**converse_arguments("a"))
        content, usage = answer["output"]["message"]["content"], answer["usage"]
    uses = [block["toolUse"] for block in content if "toolUse" in block]
    return (
        "".join(block.get("text", "") for block in content),
        [(use["name"], use["input"]) for use in uses if use.get("type") != "server_tool_use"],
        (usage["totalTokens"] - usage["outputTokens"], usage["outputTokens"]),
    )


def by_boto3_invoke(streamed, server):
    answer = json.load(bedrock().invoke_model(modelId="m", body="{}")["body"])
    return (
        None if "embedding" in answer else read_claude(anthropic.types.Message.construct(**answer))
    )


def by_cohere(streamed, server):
    answer = cohere.ClientV2("test", base_url=server.url).chat(model="m", messages=turns("a"))
    message, tokens = answer.message, answer.usage.tokens
    return (
        "".join(block.text for block in message.content or () if block.type == "text"),
        [
            (c.function.name, arguments_of(c.function.arguments) or {})
            for c in message.tool_calls or ()
        ],
        (tokens.input_tokens, tokens.output_tokens),
    )


SDKS = {
    "openai-chat": by_openai_chat,
    "openai-responses": by_openai_responses,
    "anthropic": by_anthropic,
    "gemini": by_genai,
    "bedrock-converse": by_boto3,
    "bedrock-invoke": by_boto3_invoke,
    "cohere": by_cohere,
    "embeddings": lambda *_: None,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", conversations())
def test_text_tool_calls_and_tokens_agree(source, server, keys):
    for exchange in exchanges_of(source):
        raw = raw_answer(exchange)
        server.answer = lambda _, raw=raw: raw
        with capture() as trace:
            post(server, exchange["request"]["json"], target(exchange))
        if raw.status != 200 or (raw.content_type.startswith("text/") and b"data:" not in raw.body):
            assert trace.steps == 0
            continue
        try:
            expected = SDKS[source.parent.name]("stream" in raw.content_type, server)
        except (openai.APIError, TypeError):
            assert b'"error"' in raw.body or b'"choices"' not in raw.body, "the SDK could read this"
            continue
        ours = [
            (
                call.text,
                [(tool.name, tool.arguments) for tool in call.tool_calls],
                call.usage and (call.usage.input_tokens, call.usage.output_tokens),
            )
            for call in trace.calls
        ]
        assert ours == ([expected] if expected else [])
        assert all(call.messages for call in trace.calls)
