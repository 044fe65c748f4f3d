"""The agent in agno."""

import openai
from agno.agent import Agent
from agno.models.openai import OpenAIChat

ToolError = LookupError


async def reply(prompt, question, tools):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        model = OpenAIChat("talker", async_client=client)
        agent = Agent(model=model, instructions=prompt, tools=tools, telemetry=False)
        output = await agent.arun(question)
    if output.status == "ERROR":  # agno returns an error as if it were the answer.
        raise RuntimeError(output.content)
    return output.content
