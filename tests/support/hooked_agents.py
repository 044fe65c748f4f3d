"""An agent in each framework of `wire/framework_table.py`, made from the functions of a test.

Each function takes the server's URL and the tools, and returns the agent's reply to QUESTION.
"""

import asyncio
import json

from support import eval_agents
from support.loopback import ask, messages_of

QUESTION, ANSWER = "Where is order 1042?", "It is on its way."


def _smolagents(kind, tools):
    return eval_agents.smolagents(kind, tools, max_steps=3).run(QUESTION)


def smolagents_code(url, tools):
    return _smolagents("CodeAgent", tools)


def smolagents(url, tools):
    return _smolagents("ToolCallingAgent", tools)


def _agno(tools):
    return eval_agents.agno(tools=tools, add_history_to_context=False, session_state={"seen": 0})


def agno(url, tools):
    return _agno(tools).run(QUESTION).content


def agno_async(url, tools):
    return asyncio.run(_agno(tools).arun(QUESTION)).content


def with_dspy(url, tools, run):
    import dspy

    model = dspy.LM("openai/gpt-4o", api_base=f"{url}/v1", cache=False, num_retries=0)
    with dspy.context(lm=model, adapter=dspy.ChatAdapter(use_native_function_calling=True)):
        return run(dspy.ReAct("question -> answer", tools, max_iters=3)).answer


def dspy(url, tools):
    return with_dspy(url, tools, lambda agent: agent(question=QUESTION))


def dspy_async(url, tools):
    return with_dspy(url, tools, lambda agent: asyncio.run(agent.acall(question=QUESTION)))


def google_genai(url, tools):
    from google.genai import Client

    with Client(http_options={"base_url": url}) as sdk:
        chat = sdk.chats.create(model="gemini-2.5-flash", config={"tools": tools})
        return chat.send_message(QUESTION).text


def google_genai_async(url, tools):
    from google.genai import Client

    async def run():
        owner = Client(http_options={"base_url": url})
        async with owner.aio as sdk:
            chunks = await sdk.models.generate_content_stream(
                model="gemini-2.5-flash", contents=QUESTION, config={"tools": tools}
            )
            return "".join([chunk.text or "" async for chunk in chunks])

    return asyncio.run(run())


def google_adk(url, tools, **more):
    from google.adk.runners import InMemoryRunner

    runner = InMemoryRunner(eval_agents.adk(tools=tools, **more))
    return asyncio.run(runner.run_debug(QUESTION, quiet=True))[-1].content.parts[0].text


def crewai(url, tools):
    return eval_agents.crew(QUESTION, eval_agents.crewai(tools=tools)).kickoff().raw


def strands(url, tools):
    return str(eval_agents.strands(tools=tools)(QUESTION)).strip()


def llama_index(url, tools):
    async def run():
        return str(await eval_agents.llama_index(tools=tools).run(QUESTION))

    return asyncio.run(run())


# Each with the module that it needs.
AGENTS = {
    smolagents_code: "smolagents",
    smolagents: "smolagents",
    agno: "agno",
    agno_async: "agno",
    dspy: "dspy",
    dspy_async: "dspy",
    google_genai: "google.genai",
    google_genai_async: "google.genai",
    google_adk: "google.adk",
    crewai: "crewai",
    strands: "strands",
    llama_index: "llama_index.llms.openai",
}


def model_for(agent, name="get_order", **arguments):
    """A model that calls one tool, and then ends the turn in the way that the agent needs."""
    arguments = arguments or {"order": "1042"}

    def model(request):
        said = messages_of(request)
        is_first = not any(m.role == "assistant" or "Now let's retry" in m.text for m in said)
        if agent is smolagents_code:
            call = f"print({name}({', '.join(map(json.dumps, arguments.values()))}))"
            return f"<code>{call if is_first else f'final_answer({ANSWER!r})'}</code>"
        if is_first:
            return ask(name, **arguments)
        if agent is smolagents:
            return ask("final_answer", "call_2", answer=ANSWER)
        if agent in (dspy, dspy_async):
            return ask("submit", "call_2", answer=ANSWER)
        return ANSWER

    return model
