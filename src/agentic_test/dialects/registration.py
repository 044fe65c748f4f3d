"""`register_dialect`: add a provider's API from another package.

A plugin's mistakes become errors that name the dialect, and the field or the method.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast, get_args

from agentic_test.dialects.base import Dialect
from agentic_test.dialects.built_in import BUILT_IN_DIALECTS
from agentic_test.dialects.conversation import Message, Reply, ToolRequest, ToolResult, Usage
from agentic_test.dialects.provider import Provider
from agentic_test.dialects.providers import (
    BUILT_IN_PROVIDERS,
    NAME_FIELDS,
    PatternField,
    ProviderTable,
    add_provider,
    known_providers,
)
from agentic_test.dialects.routing import DIALECTS, add_dialect
from agentic_test.errors import DialectError
from agentic_test.tracebacks import error_location
from agentic_test.validation_messages import did_you_mean

_NAME = re.compile(r"[\w.-]+")


def register_dialect(dialect: Dialect | type[Dialect], *providers: Provider) -> None:
    """Add support for a model API, and for the providers that serve it.

    Call it when a module named in the setting `plugins` is imported. A registered dialect is tried
    before the built-in ones. For a provider that serves OpenAI's API, pass `OpenAIChat` itself.

    It raises TypeError or ValueError, and registers nothing, if the dialect or a provider is
    incomplete or its name is taken.
    """
    if isinstance(dialect, type) and issubclass(dialect, Dialect):
        dialect = dialect()
    if not isinstance(dialect, Dialect):
        raise TypeError(f"register_dialect takes a Dialect first, not {dialect!r}.")
    is_new = _class_name(dialect) not in map(_class_name, BUILT_IN_DIALECTS)
    if is_new:
        _check_dialect(dialect)
    for provider in providers:
        _check_provider(provider, dialect)
    if is_new:
        for name in _RESULTS:
            setattr(dialect, name, _guarded(dialect, name))
        add_dialect(dialect)
    for provider in providers:
        add_provider(provider)


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _check_name_lists(value: object, owner: str, fields: Iterable[str]) -> None:
    """A string in place of a tuple would be read as a list of its letters."""
    for field in fields:
        if isinstance(given := getattr(value, field), str):
            raise TypeError(f'{owner}: "{field}" must be a tuple. Write ({given!r},).')


def _check_dialect(dialect: Dialect) -> None:
    owner, pattern = type(dialect).__name__, dialect.url_pattern
    if not (isinstance(dialect.name, str) and _NAME.fullmatch(dialect.name)):
        raise ValueError(f'{owner}: "name" may hold only letters, digits, "_", "." and "-".')
    # The same class may register again, as it does when its module is imported again.
    earlier = DIALECTS.get(dialect.name)
    if earlier and _class_name(earlier) != _class_name(dialect):
        raise ValueError(
            f'{owner}: the name "{dialect.name}" is taken by {_class_name(earlier)}. '
            'Give the dialect its own "name".'
        )
    if not (isinstance(pattern, re.Pattern) and "operation" in pattern.groupindex):
        raise ValueError(
            f'{owner}: "url_pattern" must be a compiled regular expression with a group named '
            'operation, such as re.compile(r"/v1/(?P<operation>generate)$").'
        )
    lists = [field for field, default in vars(Dialect).items() if isinstance(default, tuple)]
    _check_name_lists(dialect, owner, [*lists, "generations"])
    # A subclass inherits `generations`. If none fits, no check would see this dialect's calls.
    operations = dialect.generations or ()
    if operations and not any(name in pattern.pattern.replace("\\", "") for name in operations):
        raise ValueError(
            f'{owner}: "url_pattern" matches none of its "generations", {operations}. '
            "List the operations that generate a reply, or set generations = None for all."
        )


def _check_provider(provider: Provider, dialect: Dialect) -> None:
    if not isinstance(provider, Provider):
        raise TypeError(f"After the dialect, register_dialect takes Providers, not {provider!r}.")
    owner = f'The provider "{provider.name}"'
    _check_name_lists(provider, owner, NAME_FIELDS)
    others = [p for p in known_providers().all if p.name != provider.name]
    taken = {name for p in (*BUILT_IN_PROVIDERS, *others) for name in (p.name, *p.aliases)}
    for name in (provider.name, *provider.aliases):
        if name in taken:
            raise ValueError(f'{owner}: the name "{name}" is taken. Choose another.')
        if not _NAME.fullmatch(name):
            raise ValueError(f'{owner}: a name may hold only letters, digits, "_", "." and "-".')
    names = [*DIALECTS, dialect.name]
    if provider.dialect and provider.dialect not in names:
        hint = did_you_mean(provider.dialect, names)
        raise ValueError(f'{owner}: no dialect is named "{provider.dialect}".{hint}')
    if (provider.dialect or provider.base_url_variable) and not provider.default_url():
        raise ValueError(f'{owner} needs a "base_url".')
    table = ProviderTable([*others, provider])
    for field in (*get_args(PatternField), "protocol_fields"):
        try:
            if field == "protocol_fields":
                table.protocol_field_pattern.match("")
            else:
                table.matches(cast(PatternField, field), "")
        except (re.error, TypeError) as error:
            raise ValueError(f'{owner}: "{field}" is not a valid pattern: {error}.') from None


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
    "broken_rules": (lambda value: _all_are(value, str), "a list of strings"),
    "signed_parts": (lambda value: _all_are(value, tuple), "a list of pairs"),
    "ended": (lambda _: True, ""),
    "messages": (_are_messages, "a list of Messages, with ToolRequests and ToolResults in them"),
    "tools": (_are_tools, 'a list of dicts that each have a "name"'),
    "continues": (lambda value: isinstance(value, str), "a string"),
    "read": (_is_reply, _REPLY),
    "read_answer": (_is_reply, _REPLY),
    "generated": (lambda value: _all_are(value, dict), "a list of dicts"),
    "join": (lambda value: isinstance(value, dict), "a dict"),
    "write_answer": (lambda _: True, ""),
    "write_events": (_are_events, 'a list of events such as {"data": payload}'),
}


def _guarded(dialect: Dialect, name: str) -> Callable[..., Any]:
    """A dialect's method that raises DialectError if it fails or returns a wrong type."""
    method, (is_valid, expected) = getattr(dialect, name), _RESULTS[name]

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
            if isinstance(result, Iterator):
                result = list(result)
        except (DialectError, NotImplementedError):
            raise
        except Exception as error:
            # The error's own text is left out, because it may quote a secret from the traffic.
            problem = f"raised {type(error).__name__} at {error_location(error)}"
            raise DialectError(f'{name}() of the dialect "{dialect.name}" {problem}.') from error
        if not is_valid(result):
            raise DialectError(f'{name}() of the dialect "{dialect.name}" must return {expected}.')
        return result

    return wrapper
