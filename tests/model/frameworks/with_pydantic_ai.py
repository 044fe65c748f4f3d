"""The agent in pydantic-ai."""

import openai
from pydantic_ai import Agent, ModelRetry
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

ToolError = ModelRetry


async def reply(prompt, question, tools):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        model = OpenAIChatModel("talker", provider=OpenAIProvider(openai_client=client))
        return (await Agent(model, instructions=prompt, tools=tools).run(question)).output
