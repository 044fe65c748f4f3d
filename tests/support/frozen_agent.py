"""The calls in tests/frozen/whole-agent-*.json, which scripted servers answered."""

import asyncio
import sys
from dataclasses import dataclass
from decimal import Decimal

import httpx
import openai
from mcp import ClientSession, StdioServerParameters, stdio_client

from support import mcp_server


@dataclass
class Ticket:
    subject: str
    refund: Decimal
    photo: bytes


def file_claim(subject):
    if not subject:
        raise LookupError("no subject")
    return Ticket(subject, Decimal("19.90"), b"\xff\xd8")


async def count():
    server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        return (await session.call_tool("count")).content[0].text


def whole_agent(port):
    results = [file_claim("lost")]
    try:
        file_claim("")
    except LookupError as error:
        results.append(str(error))
    client = openai.OpenAI(api_key="dummy", base_url=f"http://127.0.0.1:{port}/v1")
    with client.responses.connect() as connection:
        connection.response.create(model="m", input="Hi")
        done = next(event for event in connection if event.type == "response.completed")
    return [*results, asyncio.run(count()), done.response.output[0].content[0].text]


def rate(currency):
    raise AssertionError("its mock answers")


def bill(cents):
    """The tool in tests/frozen/mocked-node-2.json. Both of its nodes were mocked."""
    price = cents * rate("EUR")["rate"]
    return httpx.post("http://127.0.0.1:9/bills", json={"cents": price}).json()["invoice"]
