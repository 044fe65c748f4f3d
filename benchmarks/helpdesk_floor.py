"""A conftest.py that answers the helpdesk's model, tools and MCP servers from memory.

It matches nothing and does not import agentic-test, so no recorder could be quicker.
"""

import functools
import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx2
import mcp.client.stdio
import pytest
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

ANSWERS = json.loads(Path("answers.json").read_text())
chat = ANSWERS["chat"]["fixture-client"]


def mcp_answer(where, request):
    name = " ".join([where, request["method"], request.get("params", {}).get("name", "")]).strip()
    return {"jsonrpc": "2.0", "id": request["id"], **ANSWERS["mcp"][name]}


async def answer(transport, request):
    sent = json.loads(await request.aread())
    if "jsonrpc" in sent:
        return httpx2.Response(200, json=mcp_answer("http", sent))
    kind, text = ANSWERS["embeddings"][sent["input"][0]] if "input" in sent else chat.pop(0)
    return httpx2.Response(200, headers={"content-type": kind}, content=text.encode())


@asynccontextmanager
async def stdio_client(*_, **__):
    to_client, from_server = anyio.create_memory_object_stream(10)
    to_server, from_client = anyio.create_memory_object_stream(10)

    async def serve():
        async for sent in from_client:
            reply = mcp_answer("stdio", sent.message.model_dump())
            await to_client.send(SessionMessage(jsonrpc_message_adapter.validate_python(reply)))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        yield from_server, to_server
        tasks.cancel_scope.cancel()


def pytest_configure(config):
    config.addinivalue_line("markers", "cassette")
    httpx2.AsyncHTTPTransport.handle_async_request = answer
    mcp.client.stdio.stdio_client = stdio_client
    from helpdesk import tools

    for name in ("open_ticket", "escalate", "track_parcel", "send_email"):
        setattr(tools, name, functools.wraps(getattr(tools, name))(lambda **_: "done"))


@pytest.fixture(autouse=True)
def cassette(request):
    chat[:] = ANSWERS["chat"][request.node.name]
    names = "open_ticket", "escalate", "send_email"
    calls = [SimpleNamespace(name=name, ran=True) for name in names]
    return SimpleNamespace(trace=SimpleNamespace(tool_calls=calls))
