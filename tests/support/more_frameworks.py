"""One tool-calling agent in each of the frameworks that have an environment of their own.

Each function takes the server's URL, and returns a function from a question to the reply.
"""

import asyncio
import json
import os
import uuid

from support import eval_agents
from support.eval_agents import PROMPT

lookups = []


def get_order(order: str) -> dict:
    """Look up an order by its number."""
    lookups.append(order)
    return {"order": order, "carrier": "DHL", "note": os.environ.get("NOTE", "")}


def on_google_adk(url, stream):
    from google.adk.agents.run_config import RunConfig, StreamingMode
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, Part

    async def run(question):
        agent = eval_agents.adk(tools=[get_order])
        runner, session = InMemoryRunner(agent, app_name="shop"), uuid.uuid4().hex
        await runner.session_service.create_session(
            app_name="shop", user_id="u", session_id=session
        )
        events = runner.run_async(
            user_id="u",
            session_id=session,
            new_message=Content(role="user", parts=[Part(text=question)]),
            run_config=RunConfig(
                streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE
            ),
        )
        return [event async for event in events][-1].content.parts[0].text

    return lambda question: asyncio.run(run(question))


def on_crewai(url, stream):
    def run(question):
        agent = eval_agents.crewai(tools=[get_order], stream=stream)
        return eval_agents.crew(question, agent).kickoff().raw

    return run


def on_strands(url, stream):
    def run(question):
        agent = eval_agents.strands(tools=[get_order], stream=stream, system_prompt=PROMPT)
        return str(agent(question)).strip()

    return run


def on_llama_index(url, stream):
    async def run(question):
        agent = eval_agents.llama_index(tools=[get_order], system_prompt=PROMPT, streaming=stream)
        return str(await agent.run(question))

    return lambda question: asyncio.run(run(question))


def on_mistralai(url, stream):
    from mistralai.client import Mistral

    parameters = {"type": "object", "properties": {"order": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_order", "parameters": parameters}}]

    def complete(chat, messages):
        request = {"model": "mistral-small-latest", "messages": messages, "tools": tools}
        if not stream:
            message = chat.complete(**request).choices[0].message
            return message.content, message.tool_calls
        deltas = [choice.delta for event in chat.stream(**request) for choice in event.data.choices]
        calls = [call for delta in deltas for call in delta.tool_calls or ()]
        return "".join(delta.content or "" for delta in deltas), calls

    def run(question):
        chat = Mistral(api_key=os.environ["MISTRAL_API_KEY"], server_url=url).chat
        messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
        while True:
            text, calls = complete(chat, messages)
            if not calls:
                return text
            messages.append({"role": "assistant", "tool_calls": calls})
            for call in calls:
                result = json.dumps(get_order(**json.loads(call.function.arguments)))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return run


# By the name of the module that each needs.
AGENTS = {
    "google.adk": on_google_adk,
    "crewai": on_crewai,
    "strands": on_strands,
    "llama_index.llms.openai": on_llama_index,
    "mistralai": on_mistralai,
}
