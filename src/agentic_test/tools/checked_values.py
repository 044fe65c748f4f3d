"""Check, while a result is recorded, that replay will give the agent the same one."""

import dataclasses
import inspect
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any

from pydantic import BaseModel

from agentic_test.cassette.recorder import Recorder
from agentic_test.errors import CassetteError
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.tools.ordered_sets import is_in_order
from agentic_test.tools.typed_values import (
    BASE64,
    TYPE,
    NotRebuiltError,
    UnstorableError,
    excluded_fields,
    is_of_a_library,
    rebuild,
    store,
)
from agentic_test.tools.untyped_values import Untyped
from agentic_test.wire.json_values import copy_if_json, is_json
from agentic_test.wire.jsontext import NOT_JSON
from agentic_test.wire.messages import Request

__tracebackhide__ = True  # The error is about the tool, so pytest need not show these frames.

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}\b")
_PLAIN_CONTAINERS = (list, tuple, dict)
# What a view gives if it raises.
_FAILED = object()

ResultChecker = Callable[[Any, Any], None]


def store_checked(value: Any, redactor: LazyRedactor, check: ResultChecker | None = None) -> Any:
    """Like `store`, but it also raises if replay could not rebuild the value.

    Unless the value is plain JSON, it is given to `check` with its stored form.
    """
    if (stored := copy_if_json(value, reserved=(TYPE, BASE64))) is not NOT_JSON:
        return stored
    try:
        stored = store(value)
        if is_json(value):
            return stored
        rebuild(stored)
        # The stored form may part a credential from the name that gives it away.
        converter = Untyped()
        redactor().result(converter.convert(value))
        converter.teach(redactor)
    except NotRebuiltError:
        raise UnstorableError(type(value).__name__) from None
    except RecursionError:
        raise UnstorableError("value that is nested too deeply") from None
    if check:
        check(value, stored)
    return stored


def _parts(value: Any) -> list[Any]:
    """The stored values directly inside a value."""
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple | deque | set | frozenset):
        return list(value)
    if isinstance(value, BaseModel):
        names = [*type(value).model_fields, *(value.model_extra or ())]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return []
    hidden, fields = excluded_fields(value), getattr(value, "__pydantic_extra__", None) or {}
    fields = fields | getattr(value, "__dict__", {})  # A deprecated field warns when it is read.
    return [fields[n] if n in fields else getattr(value, n, None) for n in names if n not in hidden]


def _pairs(live: Any, replayed: Any) -> Iterator[tuple[Any, Any]]:
    """Each object in a value, innermost first, with the one that replay has in its place."""
    if is_json(live) or isinstance(live, Enum):
        return
    parts, replayed_parts = _parts(live), _parts(replayed)
    if len(parts) == len(replayed_parts):  # Redaction can make two keys into one.
        for pair in zip(parts, replayed_parts, strict=True):
            yield from _pairs(*pair)
    if type(live) not in _PLAIN_CONTAINERS:
        yield live, replayed


def _dump(value: Any) -> Any:
    serializer = type(value).__pydantic_serializer__
    return serializer.to_python(value, mode="json", warnings=False, fallback=lambda _: None)


def _holds_unordered_set(value: Any) -> bool:
    if isinstance(value, set | frozenset) and not is_in_order(value):
        return True
    return any(map(_holds_unordered_set, _parts(value)))


def _dumps_with_sets(value: Any) -> Iterator[str]:
    """The usual texts of a model's `model_dump()`, if they show the order of a set."""
    if isinstance(value, BaseModel) and _holds_unordered_set(value):
        with suppress(Exception):  # Then the agent cannot make the text either.
            if _holds_unordered_set(dump := value.model_dump(warnings=False)):
                yield repr(dump)
                yield json.dumps(dump, default=str)


def _seen(view: Callable[[Any], Any], value: Any) -> Any:
    with suppress(Exception):
        return view(value)
    return _FAILED


def _has_own_text(kind: Any, view: Callable[[Any], Any]) -> bool:
    """Whether the project has written the method that prints a class."""
    method: Any = kind.__repr__
    if view is str and kind.__str__ is not object.__str__:
        method = kind.__str__
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or code.co_filename.startswith("<"):  # A dataclass has generated it.
        return False
    return not is_of_a_library(method.__module__)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in _parts(value):
            yield from _texts(part)


class ResultCheck:
    """Compares each live result of a cassette with the one that replay will rebuild.

    A difference in what pydantic writes, or in what the project's own code prints, fails the
    recording at once. Any other printed form is seldom used, so it fails only once it is sent.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Each text that replay would print differently: how, if known, and the error to raise.
        self._unrepeatable: dict[str, tuple[str, str]] = {}

    def check(self, name: str, result: Any, stored: Any) -> None:
        """Raise if the agent could tell a result from its stored form. `name` is its source."""
        start = f"The result of {name} cannot be recorded:"
        try:
            rebuilt = rebuild(self._recorder.redactor().result(stored))
        except NotRebuiltError as error:
            raise self._refusal(f"{start} {error}. Return that part as a string.") from None
        inner: list[tuple[str, str]] = []
        for live, replayed in _pairs(result, rebuilt):
            kind = type(live).__name__
            if isinstance(replayed, set | frozenset) and not is_in_order(replayed):
                raise self._refusal(f"{start} the order of its {kind} is lost. Use a list.")
            for text in _dumps_with_sets(live):
                problem = (
                    f"{start} the agent has sent model_dump() of its {kind}, which makes each set "
                    'anew, in an order that differs in each process. Pass mode="json" to it.'
                )
                self._unrepeatable[text] = "", problem
            for view, label in ((_dump, "model_dump()"), (repr, "repr()"), (str, "str()")):
                was, will_be = _seen(view, live), _seen(view, replayed)
                # What the project makes anew each time, such as the time, is no fault of the file.
                if was is _FAILED or self._same(was, will_be) or was != _seen(view, live):
                    continue
                problem = (
                    f"{start} {label} of its {kind} would differ in replay, because it shows "
                    "something that is not stored, such as an excluded, private or redacted field, "
                    "or the subclass of a plain value."
                )
                is_text = view is not _dump and will_be is not _FAILED
                if not is_text or (
                    _has_own_text(type(live), view) and not self._follows(was, will_be, inner)
                ):
                    raise self._refusal(
                        f"{problem} Put what the agent needs in an ordinary field, or return the "
                        "text or the dict that the agent sends."
                    )
                inner.append((was, will_be))
                problem += (
                    " The agent has sent that text. Return the text itself, send JSON instead, or "
                    "give such a field repr=False."
                )
                self._unrepeatable[was] = will_be, problem

    def refuse_request(self, request: Request) -> None:
        """Raise if a request holds a printed result that replay would print differently."""
        if self._unrepeatable:
            self.refuse_printed(request.body.fields)

    def refuse_printed(self, sent: Any) -> None:
        """The same for any JSON value that replay has to match."""
        text = "\0".join(_texts(sent))
        for printed, (in_replay, problem) in list(self._unrepeatable.items()):
            if not (printed and printed in text):
                continue
            # Redaction may make just that change to the request, which then matches.
            stored = "\0".join(_texts(self._recorder.redactor().result(sent)))
            if not in_replay or printed in stored or in_replay not in stored:
                raise self._refusal(problem)

    def _same(self, live: Any, replayed: Any) -> bool:
        if replayed is _FAILED:
            return False
        if live == replayed or repr(live) == repr(replayed):  # NaN does not equal itself.
            return True
        redact = self._recorder.redactor().result
        live, replayed = (_ADDRESS.sub("", repr(redact(one))) for one in (live, replayed))
        return bool(live == replayed)

    def _follows(self, live: str, replayed: str, inner: list[tuple[str, str]]) -> bool:
        """Whether two texts differ only as the objects inside them do."""
        for was, will_be in sorted(inner, key=lambda pair: -len(pair[0])):
            live = live.replace(was, will_be)
        return self._same(live, replayed)

    def _refusal(self, problem: str) -> Exception:
        return self._recorder.fail(CassetteError(problem))
