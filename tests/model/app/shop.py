"""The application under test. `choices.py` and `agent.py` are written for each project."""

import asyncio
import functools
import os
import sys
from contextlib import asynccontextmanager

import agent
import choices
import journal
import openai
import tools
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from agentic_test import AgentResult

PAGES = {title: f"The page on {title}. " * 12 for title in ("credit", "faults", "loans", "taxes")}
briefing = ""


def embed(*texts):
    with openai.OpenAI(max_retries=0) as client:
        answer = client.embeddings.create(model="embedder", input=texts, encoding_format="float")
    return answer.data[0].embedding[0]


@functools.cache
def index():
    """It is built by whichever test comes first."""
    return sum(embed(title, page) for title, page in PAGES.items())


def retrieve(topic):
    page = list(PAGES.values())[len(topic) % len(PAGES)]
    found = [index(), embed(topic, page)]
    if topic == choices.TEST_WITH_DATED_DOCUMENTS:
        found += [embed("Minutes of 2024-02-01"), embed("Minutes of 2024-06-17")]
    return f"Found {found}."


@asynccontextmanager
async def mcp_tools():
    if "mcp" not in choices.PARTS:
        yield []
        return
    server = StdioServerParameters(
        command=sys.executable,
        args=["-IS", "stock_server.py"],
        env={name: os.environ[name] for name in ("JOURNAL", "MCP_SERVER")},
    )
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()

        async def stock(note: str) -> str:
            """Look up the stock."""
            return (await session.call_tool("stock", {"note": note})).content[0].text

        yield [stock]


async def converse(topic, context):
    prompt = choices.PROMPT
    if "secret" in choices.PARTS:
        prompt += f" The shop's token is {os.environ['SHOP_TOKEN']} for now."
    question = f"About {topic}: {choices.QUESTIONS.get(topic, choices.FIXTURE_QUESTION)} {context}"
    if "shared" in choices.PARTS and topic in choices.QUESTIONS:
        question += f" {retrieve(topic)}"
    async with mcp_tools() as remote:
        local = [getattr(tools, name) for name in choices.TOOLS]
        return await agent.reply(prompt, question, local + remote)


def ask(topic, context=""):
    try:
        answer = asyncio.run(converse(topic, context))
    except BaseException as error:
        answer = f"sorry, {type(error).__name__}"
        journal.note(topic=topic, answer=answer)
        if "forgiving" in choices.PARTS and isinstance(error, Exception):
            return answer
        raise
    if "sorry" in context:
        answer += " after a fixture said sorry"
    journal.note(topic=topic, answer=answer)
    return answer


def fixture(name, context=""):
    """The body of a fixture. Its tests and its teardown depend on the first answer."""
    answer = ask(f"{name}/set-up", context)
    yield answer
    ask(f"{name}/teardown", answer)


def set_up_evals():
    global briefing
    briefing = ask("session/set-up")


def answer_case(message, attachments=(), approve=None, waits_for=()):
    if approve:
        return ask(**waits_for[0])
    context = " ".join([briefing, *(image.data_url for image in attachments)])
    if "approval" in choices.PARTS:
        return AgentResult(status="paused", waits_for=[{"topic": message, "context": context}])
    return ask(message, context)
