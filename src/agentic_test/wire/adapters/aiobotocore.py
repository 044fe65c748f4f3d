"""Keep aiobotocore from retrying our errors. The aiohttp adapter intercepts its calls."""

from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from botocore.exceptions import HTTPClientError

from agentic_test.errors import AgenticTestError
from agentic_test.patching import AttributePatch, Patch


def _wrap(send: Callable[[Any, Any], Awaitable[Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
    async def wrapper(session: Any, request: Any) -> Any:
        try:
            return await send(session, request)
        except HTTPClientError as error:
            if isinstance(cause := error.kwargs.get("error"), AgenticTestError):
                raise cause from None
            raise

    return wrapper


def patches(httpsession: ModuleType) -> list[Patch]:
    """The patches for `aiobotocore.httpsession`."""
    return [AttributePatch(httpsession.AIOHTTPSession, "send", _wrap)]
