"""One tool of each kind. Editing the tools replaces the word in their results."""

import asyncio
import collections
import os
import time

import choices
import httpx
import journal

visits = collections.Counter()


def sync_tool(note: str) -> dict:
    """Look up an order."""
    journal.note(ran="sync")
    return {"note": note, "state": "original"}


async def async_tool(note: str) -> str:
    """Look up a customer."""
    journal.note(ran="async")
    await asyncio.sleep(0)
    return f"original customer for {note}"


async def concurrent_tool(note: str) -> str:
    """Look up a price. Of two calls, the first ends last."""
    journal.note(ran="concurrent")
    if not note.endswith("again"):
        await asyncio.sleep(0.005)
    return f"original price for {note}"


def raising_tool(note: str) -> str:
    """Cancel an order."""
    journal.note(ran="raising")
    from agent import ToolError

    raise ToolError(f"original refusal of {note}")


def slow_tool(note: str) -> str:
    """Search the archive."""
    journal.note(ran="slow")
    time.sleep(0.02)
    return f"original letter about {note}"


def stateful_tool(note: str) -> str:
    """Count a visit."""
    journal.note(ran="stateful")
    visits[note] += 1
    return f"original visit {visits[note]}"


def service_tool(note: str) -> str:
    """Send an email."""
    journal.note(ran="service")
    token = os.environ["SHOP_TOKEN"]
    receipt = httpx.post(
        os.environ["SERVICE_URL"], json={"note": note}, headers={"authorization": f"Bearer {token}"}
    ).json()["receipt"]
    # A tool that runs in replay must give the same result each time.
    if "service" in choices.PARTS:
        return "original email"
    return f"original email {receipt}, sent with {token}"
