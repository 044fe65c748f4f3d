"""The client for our own calls: a judge by name, an HTTP agent, the proxy."""

from functools import cache
from typing import Any


@cache
def http_client() -> Any:
    """One for the process: making a client loads the system's certificates."""
    import httpx

    return httpx.Client(timeout=600, limits=httpx.Limits(max_connections=None))
