"""An MCP server for the tests. Run as a script, it serves on stdio."""

import asyncio
import os
import uuid
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import SamplingMessage, TextContent
from pydantic import BaseModel


class Approval(BaseModel):
    approved: bool


def make_server():
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    async def get_order(order: str) -> dict[str, str]:
        await asyncio.sleep(0.05 * (order == "slow"))
        if order == "0":
            raise ToolError("There is no such order.")
        return {"order": order, "id": uuid.uuid4().hex, "key": os.getenv("SHOP_LOGIN", "")}

    @server.tool()
    async def count(ctx: Context) -> str:
        for step in range(3):
            await ctx.report_progress(step, 3)
        return "counted"

    @server.tool()
    async def refund(ctx: Context) -> str:
        question = SamplingMessage(role="user", content=TextContent(type="text", text="Why?"))
        sampled = await ctx.session.create_message(
            [question], max_tokens=9, related_request_id=ctx.request_id
        )
        return f"{sampled.content.text} {(await ctx.elicit('Refund?', Approval)).action}"

    @server.resource("shop://hours")
    def hours() -> str:
        return uuid.uuid4().hex

    @server.prompt()
    def greet(name: str) -> str:
        return f"Greet {name}."

    return server


if __name__ == "__main__":
    with Path(os.getenv("SHOP_STARTS", os.devnull)).open("a") as starts:
        starts.write("x")
    make_server().run()
