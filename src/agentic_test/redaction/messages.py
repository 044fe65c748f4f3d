"""Redact text for a message or a report. Do it before the text is quoted, escaped or cut."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from agentic_test.errors import CassetteError
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.model import Trace
from agentic_test.trace.nodes import plain
from agentic_test.wire.bodies import JsonBody

T = TypeVar("T")

_ESCAPE = re.compile(r"""\\+(?:u([\da-fA-F]{4})|x([\da-fA-F]{2})|([nrt"'/]))""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}

_current: ContextVar[Redactor | None] = ContextVar("agentic_test_redactor", default=None)
_for_judges: ContextVar[Redactor | None] = ContextVar("agentic_test_for_judges", default=None)


@contextmanager
def redacting_with(redactor: Redactor) -> Iterator[None]:
    """Make the messages that are written in a block use this redactor."""
    token = _current.set(redactor)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def checking_production(trace: Trace, redactor: Redactor) -> Iterator[None]:
    """Redact what a block quotes from a production trace, in messages and for judges."""
    # A field in one step may show that a word in another is a secret.
    learner = Redactor(secrets=redactor.secrets)
    for call in trace.calls:
        learner.request_body(JsonBody(call.request), is_service_call=False)
        tools = [[tool.arguments, tool.result] for tool in call.tool_calls]
        learner.result(plain([call.text, tools]))
    token = _for_judges.set(redactor)
    try:
        with redacting_with(redactor):
            yield
    finally:
        _for_judges.reset(token)


def for_judge(value: T) -> T:
    """A text or a JSON value as a judge or an embedder may see it. Only production's change."""
    if redactor := _for_judges.get():
        value = redactor.data(value)
    return value


def _unescape(found: re.Match[str]) -> str:
    code = found[1] or found[2]
    return chr(int(code, 16)) if code else _ESCAPED.get(found[3], found[3])


def redact_message(text: str, redactor: Redactor | None = None) -> str:
    """The text redacted, or a note in its place if `redact=` fails.

    The text may come from other code, which has already escaped what it quotes.
    """
    redactor = redactor or _current.get() or Redactor()
    try:
        text = redactor.text(text)
        unescaped = _ESCAPE.sub(_unescape, text)
        redacted = unescaped if unescaped == text else redactor.text(unescaped)
    except CassetteError as error:
        return f"({error})"
    return text if redacted == unescaped else redacted


def without_credentials(agent: str) -> str:
    """An agent's name as it may be saved. A URL loses its user, password and key."""
    if not agent.startswith(("http://", "https://")):
        return agent
    return Redactor().url(agent, is_service_call=True)


def safe_to_show(value: Any) -> Any:
    """Any value as redacted JSON, or a note in its place if it cannot be redacted."""
    try:
        return (_current.get() or Redactor()).data(plain(value))
    except (CassetteError, RecursionError) as error:
        return f"({error})"


def excerpt(text: str, length: int = 200) -> str:
    """The start of a text, redacted before it is cut."""
    return redact_message(text)[:length]
