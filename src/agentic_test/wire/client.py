"""The HTTP client for our own calls: to a judge, to an agent's URL, and from the proxy."""

from functools import cache
from typing import Any


@cache
def http_client() -> Any:
    """The one client of this process. Making a client is slow: it loads all certificates."""
    import httpx

    return httpx.Client(timeout=600, limits=httpx.Limits(max_connections=None))
