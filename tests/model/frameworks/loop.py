"""A hand-written loop on the openai SDK. It streams if the project has that part."""

import asyncio
import inspect
import json

import choices
import openai

ToolError = LookupError


def describe(tool):
    parameters = {"type": "object", "properties": {"note": {"type": "string"}}}
    return {"type": "function", "function": {"name": tool.__name__, "parameters": parameters}}


async def next_message(**request):
    if "stream" not in choices.PARTS:
        with openai.OpenAI(max_retries=0) as client:
            return client.chat.completions.create(**request).choices[0].message
    async with openai.AsyncOpenAI(max_retries=0) as client:
        stream = await client.chat.completions.create(**request, stream=True)
        deltas = [chunk.choices[0].delta async for chunk in stream]
    return deltas[0]


async def use(call, tools):
    (tool,) = [tool for tool in tools if tool.__name__ == call.function.name]
    arguments = json.loads(call.function.arguments)
    try:
        if inspect.iscoroutinefunction(tool):
            result = await tool(**arguments)
        else:
            result = await asyncio.to_thread(tool, **arguments)
    except ToolError as error:
        result = repr(error)
    return {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}


async def reply(prompt, question, tools):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    offered = [describe(tool) for tool in tools] or openai.omit
    while True:
        message = await next_message(model="talker", messages=messages, tools=offered)
        if not message.tool_calls:
            return message.content
        calls = [call.model_dump(exclude={"index"}) for call in message.tool_calls]
        messages.append({"role": "assistant", "tool_calls": calls})
        messages += await asyncio.gather(*(use(call, tools) for call in message.tool_calls))
