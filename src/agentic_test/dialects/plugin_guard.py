"""Turn the mistakes of a plugin's dialect into errors that name the dialect and the method."""

import functools
from collections.abc import Callable
from typing import Any

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, ToolResult, Usage
from agentic_test.errors import DialectError
from agentic_test.tracebacks import error_location


def _all_are(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _is_reply(value: object) -> bool:
    return value is None or (
        isinstance(value, Reply)
        and isinstance(value.text, str)
        and isinstance(value.usage, Usage | None)
        and _all_are(value.asks, ToolRequest)
    )


def _are_messages(values: Any) -> bool:
    return _all_are(values, Message) and all(
        isinstance(message.text, str)
        and _all_are(message.asks, ToolRequest)
        and _all_are(message.results, ToolResult)
        for message in values
    )


def _are_tools(values: Any) -> bool:
    return _all_are(values, dict) and all("name" in tool for tool in values)


def _are_events(values: Any) -> bool:
    return _all_are(values, dict) and all("data" in event or "text" in event for event in values)


_REPLY = "None, or a Reply with a text, ToolRequests in asks and a Usage"
# For each method: a test of its result, and what the result must be.
_RESULTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "recognise": (lambda value: isinstance(value, str | None), "an operation's name, or None"),
    "normalise": (lambda _: True, ""),
    "respell": (lambda value: isinstance(value, dict), "a dict"),
    "ended": (lambda _: True, ""),
    "messages": (_are_messages, "a list of Messages, with ToolRequests and ToolResults in them"),
    "tools": (_are_tools, 'a list of dicts that each have a "name"'),
    "continues": (lambda value: isinstance(value, str), "a string"),
    "read": (_is_reply, _REPLY),
    "read_answer": (_is_reply, _REPLY),
    "join": (lambda value: isinstance(value, dict), "a dict"),
    "write_answer": (lambda _: True, ""),
    "write_events": (_are_events, 'a list of events such as {"data": payload}'),
}


def guard(dialect: Dialect) -> None:
    """Make each of the dialect's methods raise DialectError if it fails or returns a wrong type."""
    for name in _RESULTS:
        setattr(dialect, name, _guarded(dialect.name, name, getattr(dialect, name)))


def _guarded(dialect: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    is_valid, expected = _RESULTS[name]

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
        except (DialectError, NotImplementedError):
            raise
        except Exception as error:
            # The error's own text is left out, because it may quote a secret from the traffic.
            problem = f"raised {type(error).__name__} at {error_location(error)}"
            raise DialectError(f'{name}() of the dialect "{dialect}" {problem}.') from error
        if not is_valid(result):
            raise DialectError(f'{name}() of the dialect "{dialect}" must return {expected}.')
        return result

    return wrapper
