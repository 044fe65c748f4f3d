"""aiobotocore. The aiohttp adapter sees its calls; this keeps it from retrying our errors."""

from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import HTTPClientError

from agentic_test.errors import AgenticTestError
from agentic_test.wire.interception import Patch


def _wrap(send: Callable[[Any, Any], Awaitable[Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
    async def wrapper(session: Any, request: Any) -> Any:
        try:
            return await send(session, request)
        except HTTPClientError as error:
            if isinstance(cause := error.kwargs.get("error"), AgenticTestError):
                raise cause from None
            raise

    return wrapper


def patches(_: ModuleType) -> list[Patch]:
    return [(AIOHTTPSession, "send", _wrap)]
