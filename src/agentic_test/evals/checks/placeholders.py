"""Search for a text that redaction would change. Its placeholder may or may not stand for it."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from agentic_test.cassette.matching.keys import MAX_DEPTH
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.verdicts import short_hash
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.evidence import NoEvidence
from agentic_test.project.code import code_hash, code_in
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.credentials import REDACTED, in_environment, looks_random
from agentic_test.redaction.messages import safe_to_show
from agentic_test.wire import scope

Redact = Callable[[Any], Any]
# Whether what is wanted is in what was seen.
Finder = Callable[[Any, Any], bool]
# What the model wrote, before the agent made its replies of that.
Written = Callable[[AgentRun], list[str]]

_AN_ADDRESS = "someone@example.com"


def _redaction_of(run: AgentRun) -> Redact | None:
    """How the run's answers are redacted when they are stored, if they are."""
    if take := run._context.take:  # noqa: SLF001
        return safe_to_show if take.is_kept else None
    if redact := run.trace._redact:  # noqa: SLF001
        return redact
    for handler in reversed(scope.inherited()):
        if isinstance(handler, Recorder) and handler.mode is not CassetteMode.LIVE:
            return handler.redactor().data
    return None


def finds(
    run: AgentRun,
    search: Finder,
    wanted: Any,
    seen: Any,
    written: Written | None = None,
    place: Iterable[Any] = (),
) -> bool:
    """The result of a search. Raises NoEvidence if a placeholder may hide what is wanted.

    `place` tells apart the searches that would look the same once they are redacted.
    """
    if not (redact := _redaction_of(run)):
        return search(wanted, seen)
    hidden = redact(wanted)
    has_take = run._context.take is not None  # noqa: SLF001
    if hidden == wanted and has_take and isinstance(wanted, str) and looks_random(wanted):
        hidden = REDACTED  # It may be a secret that only the recording run knew of.
    if hidden == wanted or not search(hidden, stored := redact(seen)):
        return search(wanted, seen)
    return _decide(
        run,
        short_hash(search.__name__, wanted, stored, *place),
        found=search(wanted, seen),
        has_placeholder=search(hidden, seen),
        was_written=bool(written and search(wanted, written(run))),
    )


def finds_pattern(
    run: AgentRun, pattern: str, flags: int, seen: str, written: Written | None = None
) -> bool:
    """The same for a regular expression, which is tried on texts that redaction may change."""
    search = re.compile(pattern, flags).search
    found = search(seen) is not None
    if not (redact := _redaction_of(run)):
        return found
    hidden = _placeholders(redact, _samples_of(pattern, flags))
    if not hidden or not any(map((stored := redact(seen)).__contains__, hidden)):
        return found
    return _decide(
        run,
        short_hash(pattern, flags, stored),
        found=found,
        has_placeholder=any(map(seen.__contains__, hidden)),
        was_written=bool(written and any(map(search, written(run)))),
    )


def _samples_of(pattern: str, flags: int = 0) -> list[str]:
    samples = [re.sub(r"\\(\W)", r"\1", pattern), *in_environment()]
    if "@" in pattern:
        samples.append(_AN_ADDRESS)
    return list(filter(re.compile(pattern, flags).search, samples))


def _placeholders(redact: Redact, samples: list[str]) -> set[str]:
    """What redaction makes of those samples that it changes."""
    return set(map(redact, samples)).difference(samples)


def _inside(value: Any, key: Any = "", depth: int = MAX_DEPTH) -> Iterator[tuple[Any, Any]]:
    """Each text and number in a value, with the key that it stands under."""
    if depth < 0:
        return
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _inside(name, "", depth - 1)
            yield from _inside(item, name, depth - 1)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _inside(item, key, depth - 1)
    elif isinstance(value, re.Pattern):
        yield key, value.pattern
    elif isinstance(value, str | int | float):
        yield key, value


def _may_hide(run: AgentRun, placeholders: set[str], seen: Any) -> bool:
    """Whether one of the placeholders stands in a value, and redaction may have put it there."""
    if (take := run._context.take) and not take.has_replayed:  # noqa: SLF001
        return False
    return any(one in str(text) for _, text in _inside(seen) for one in placeholders)


def as_live(run: AgentRun, question: Any, seen: Any, decide: Callable[[], bool]) -> bool:
    """Decide a question about a value. If redaction changes the value, a take stores the result."""
    take = run._context.take  # noqa: SLF001
    if not (take and (redact := _redaction_of(run))):
        return decide()
    key = short_hash(question, stored := redact(seen))
    if stored != seen:
        result = decide()
    elif (live := take.live_search(key)) is not None:
        result = live
    else:
        return decide()
    take.searches[key] = result
    return result


def fits_schema(run: AgentRun, schema: dict[str, Any], seen: Any, *, fits: bool) -> bool:
    """The same as `finds` for a JSON Schema, which looks for the texts and patterns in it."""

    def decide() -> bool:
        samples: list[str] = []
        for key, text in _inside(schema):
            if key == "pattern" and isinstance(text, str):
                samples += _samples_of(text)
            elif key in ("const", "enum") and isinstance(text, str):
                samples.append(text)
        redact = _redaction_of(run)
        if redact and _may_hide(run, _placeholders(redact, samples), seen):
            raise _no_evidence(run)
        return fits

    return as_live(run, schema, seen, decide)


class _Watched(dict[str, Any]):
    """A call's arguments, with a note of the values that a function has `read`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.read: list[Any] = []

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "copy", "pop", "popitem", "setdefault"):
            self._read_all()
        return super().__getattribute__(name)

    def _read_all(self) -> None:
        self.read.append(list(super().items()))

    def __getitem__(self, key: str) -> Any:
        self.read.append(value := super().__getitem__(key))
        return value

    def get(self, key: str, default: Any = None) -> Any:
        self.read.append(super().get(key))
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        # With this method, `dict(arguments)` and `**arguments` go through `__getitem__`.
        self.read += self.keys()
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        self._read_all()
        return super().__eq__(other)

    def __repr__(self) -> str:
        self._read_all()
        return super().__repr__()


def _held_by(function: Any) -> list[Any]:
    """The texts and numbers in a function's code, its defaults and the variables that it reads."""
    if isinstance(function, partial):
        given = _inside([function.args, function.keywords])
        return [*_held_by(function.func), *(value for _, value in given)]
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    codes = list(code_in(function.__code__))
    held = [
        [code.co_consts for code in codes],
        [function.__globals__.get(name) for code in codes for name in code.co_names],
        list(inspect.getclosurevars(function).nonlocals.values()),
        function.__defaults__,
        function.__kwdefaults__,
    ]
    return [value for _, value in _inside(held, depth=4)]  # A variable may hold itself.


def finds_by_function(
    run: AgentRun, function: Callable[[dict[str, Any]], Any], seen: dict[str, Any], place: Any
) -> bool:
    """The same for a function, which may look for any text in the arguments that it reads."""

    def fits(arguments: dict[str, Any]) -> bool:
        if inspect.isawaitable(result := function(arguments)) or inspect.isgenerator(result):
            raise TypeError(f'"where" must return True or False, not a {type(result).__name__}')
        return bool(result)

    if not (redact := _redaction_of(run)):
        return fits(seen)
    held = _held_by(function)

    def decide() -> bool:
        samples = [_AN_ADDRESS, *(value for value in held if isinstance(value, str))]
        placeholders = {REDACTED, *_placeholders(redact, samples)}
        if not _may_hide(run, placeholders, seen):
            return fits(seen)
        found = fits(watched := _Watched(seen))
        if not found and _may_hide(run, placeholders, watched.read):
            raise _no_evidence(run)
        return found

    return as_live(run, [code_hash(function), sorted(set(map(repr, held))), place], seen, decide)


def _no_evidence(run: AgentRun) -> NoEvidence:
    remedy = "Record again with --mode record"
    if not run._context.take:  # noqa: SLF001
        remedy = "Check it in an eval case, or with capture() in the mode live"
    return NoEvidence(
        "redaction would change that text, and a placeholder stands where it may have been. "
        + remedy
    )


def _decide(
    run: AgentRun, key: str, *, found: bool, has_placeholder: bool, was_written: bool
) -> bool:
    """Decide a search that replay cannot repeat. A take stores its result under the `key`."""
    take = run._context.take  # noqa: SLF001
    if not found and take and not take.has_replayed:
        if was_written:
            raise NoEvidence(
                "the model wrote that text and the reply lacks it, but a take has a placeholder "
                "either way. Only --mode live can test that the agent removes it"
            )
    elif not found and has_placeholder:
        if not take or (found_live := take.live_search(key)) is None:
            raise _no_evidence(run)
        found = found_live
    if take:
        take.searches[key] = found
    return found
