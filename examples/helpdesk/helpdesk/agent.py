"""The support agent, and its sub-agent for billing."""

import os
import sys
from datetime import date
from pathlib import Path

from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

from helpdesk.articles import search_articles
from helpdesk.tools import escalate, open_ticket, send_email, track_parcel

MODEL = "openai-chat:gpt-5.4-mini"


async def ask_billing(request: str) -> str:
    """Hand a question about money to the billing team."""
    payments = MCPToolset(os.environ.get("PAYMENTS_URL", "http://127.0.0.1:9/mcp"))
    billing = Agent(MODEL, instructions="You handle refunds.", toolsets=[payments])
    return (await billing.run(request)).output


def make_agent() -> Agent:
    server = Path(__file__).with_name("mcp_servers.py")
    orders = MCPToolset(StdioTransport(sys.executable, [str(server)], keep_alive=False))
    return Agent(
        MODEL,
        instructions=lambda: f"You are the shop's helpdesk. Today is {date.today()}.",
        tools=[search_articles, open_ticket, escalate, track_parcel, send_email, ask_billing],
        toolsets=[orders],
    )


async def reply(message: str) -> str:
    return (await make_agent().run(message)).output
