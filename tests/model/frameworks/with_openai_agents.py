"""The agent in openai-agents."""

import openai
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool

ToolError = LookupError


async def reply(prompt, question, tools):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        agent = Agent(
            name="shop",
            instructions=prompt,
            model=OpenAIChatCompletionsModel("talker", client),
            tools=[function_tool(tool) for tool in tools],
        )
        return (await Runner.run(agent, question)).final_output
