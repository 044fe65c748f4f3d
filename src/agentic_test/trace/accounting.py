"""Decide which runs of tools a model's calls account for. Each of the others is a call itself."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from agentic_test.dialects.json_access import objs, text
from agentic_test.trace.plain import copied, plain
from agentic_test.trace.tool_calls import NO_RESULT, Placed, Run, ToolCall, ToolLog, is_scalar
from agentic_test.wire.jsontext import parse
from agentic_test.wire.tool_dispatch import NOTHING

_MCP_RESULT = {"content", "structuredcontent", "iserror", "meta", "resulttype"}
_Fit = Callable[[Run, ToolCall], bool]
_NOT_SEEN = "ran code that we did not watch, as in an older recording"


def _holds(arguments: dict[str, Any], call: ToolCall) -> bool:
    """Whether a run's arguments agree with the model's. A framework may have converted some."""
    if not isinstance(call.arguments, dict):
        return False
    comparable = [key for key in call.arguments if is_scalar(arguments.get(key))]
    return all(arguments.get(key) == call.arguments[key] for key in comparable)


def _dispatches(run: Run, name: str) -> bool:
    """Whether a function was given the name of a tool to call."""
    return run.is_function and name in run.arguments.values()


def _result_of(run: Run) -> tuple[Any, bool]:
    """A run's result as a model would be sent it, and whether that is a failure."""
    if run.result is NO_RESULT:
        return NO_RESULT, False
    result, is_error = run.result if run.is_plain else plain(run.result), run.ending == "raised"
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        fields = {key.replace("_", "").lower(): value for key, value in result.items()}
        parts = objs(result, "content")
        if fields.keys() <= _MCP_RESULT and all("type" in part for part in parts):
            is_error = is_error or fields.get("iserror") is True
            if parts and all(part["type"] == "text" for part in parts):
                result = "\n".join(text(part, "text") for part in parts)
    if isinstance(result, str) and isinstance(parsed := parse(result), dict | list):
        return parsed, is_error
    return result, is_error


def _doubt_namesakes(namesakes: list[ToolCall]) -> None:
    """Clear `ran` where we cannot tell which of several tools with one name was watched or ran."""
    unpaired = [call for call in namesakes if not call.ran]
    for call in namesakes:
        rivals = [one.arguments for one in unpaired if one.namespace != call.namespace]
        if not call.ran or call.arguments in rivals:
            call.ran = None


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> dict[Hashable, list[Run]]:
    """Runs by a key, so that a call is compared only with those that may be its own."""
    groups: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _name_and_scalars(run: Run) -> Hashable:
    return run.name, frozenset(pair for pair in run.given.items() if is_scalar(pair[1]))


class _Accounts:
    """The runs of one trace, each with the call that it belongs to."""

    def __init__(self, log: ToolLog, asked: Sequence[ToolCall], step_of: Callable[[int], int]):
        self._log, self._asked = log, asked
        self._runs = [run for run in log.runs if run.is_agents and run.ending != "paused"]
        paused = (run for run in log.runs if run.is_agents and run.ending == "paused")
        # The runs that may have had an effect before they paused.
        self._begun = [run for run in paused if run.before_pause != NOTHING]
        self._step = {run: step_of(run.after) for run in (*self._runs, *self._begun)}
        self._call_of: dict[Run, ToolCall] = {}
        self._redacted: dict[Run, dict[str, Any]] = {}

    def _holds(self, run: Run, call: ToolCall) -> bool:
        if _holds(run.arguments, call):
            return True
        if self._log.redact and run not in self._redacted:  # The model's arguments are redacted.
            self._redacted[run] = self._log.redact(run.given)
        return run in self._redacted and _holds(self._redacted[run], call)

    def _pair(self, call: ToolCall, runs: list[Run], fit: _Fit) -> None:
        if not call.ran and (run := next((run for run in runs if fit(run, call)), None)):
            runs.remove(run)
            self._call_of[run] = call
            call.ran, call.answered_by = True, run.answered_by

    def _pair_by_name(self, runs: list[Run]) -> None:
        """Each run counts for one call, and the surest pairs come first."""

        def pair(fit: _Fit, *, same_id: bool = False, same_step: bool = False) -> None:
            def key(name: str, id: str, step: int) -> Hashable:
                return name, same_id and id, same_step and step

            left = (run for run in runs if run not in self._call_of)
            groups = _grouped(left, lambda run: key(run.name, run.call_id, self._step[run]))
            for call in self._asked:
                if call.id or not same_id:
                    self._pair(call, groups.get(key(call.name, call.id, call.step), []), fit)

        def is_like(run: Run, call: ToolCall) -> bool:
            return not (call.namespace and run.call_id) and self._holds(run, call)

        def got_a_result(run: Run, call: ToolCall) -> bool:
            return call.has_result and not (run.call_id and call.id)

        def later(fit: _Fit) -> _Fit:
            return lambda run, call: self._step[run] > call.step and fit(run, call)

        pair(self._holds, same_id=True, same_step=True)
        pair(self._holds, same_id=True)
        pair(lambda run, call: True, same_id=True)
        pair(is_like, same_step=True)
        pair(later(is_like))
        pair(got_a_result, same_step=True)
        if self._log.is_in_order:
            pair(later(got_a_result))
        else:  # A file's order is by content where calls overlapped.
            pair(is_like)
            pair(got_a_result)

    def _stands_for(self, run: Run, call: ToolCall) -> bool:
        """Whether a function with another name did the call's work, or dispatched it."""
        same_arguments = bool(call.arguments) and set(call.arguments) <= run.arguments.keys()
        if self._log.is_in_order and self._step[run] < call.step:
            return False
        return _dispatches(run, call.name) or (same_arguments and self._holds(run, call))

    def _may_stand_for(self, run: Run, call: ToolCall) -> bool:
        """Whether a run came between a call and its result, and was given the call's values."""
        if not (call.has_result and self._step[run] == call.step):
            return False
        if not isinstance(call.arguments, dict):
            return call.arguments in run.given.values()
        if not call.arguments:
            return not run.given
        return all(value in run.given.values() for value in call.arguments.values())

    def _pair_asked(self) -> None:
        reach = self._log.reach
        for call in self._asked:
            call.ran = False if reach.get(call.name) == "watched" else None
            call.answered_by, call.aliases, call.before_pause = None, (), ""
        # Of a run that failed and its retry, the model got the result of the second.
        self._pair_by_name(sorted(self._runs, key=lambda run: run.ending == "raised"))
        with_ids = {run.name for run in self._runs if run.call_id}
        for name in {call.name for call in self._asked if call.namespace} - with_ids:
            namesakes = [call for call in self._asked if call.name == name]
            has_run = any(run.name == name for run in self._runs)
            if has_run and len({call.namespace for call in namesakes}) > 1:
                _doubt_namesakes(namesakes)
        left = [run for run in self._runs if run not in self._call_of]
        functions = [run for run in left if run.is_function]
        unwatched = [call for call in self._asked if call.name not in reach]
        for call in unwatched:
            self._pair(call, functions, self._stands_for)
        # This is enough not to count a call twice, and too little to say that its tool ran.
        tools = (run for run in left if run.is_tool and run not in self._call_of)
        free = _grouped(tools, self._step.get)
        for call in (call for call in unwatched if not call.ran):
            if run := next(
                (one for one in free[call.step] if self._may_stand_for(one, call)), None
            ):
                free[call.step].remove(run)
                self._call_of[run] = call

    def _wrappers(self, tools: list[Run]) -> dict[Run, Run]:
        """Each run that only hands a call on, with the run that counts."""
        inside = _grouped(tools, lambda run: run.outer)
        same: dict[Run, Run] = {}
        for run in tools:
            inner = inside[run]
            called = next((one for one in inner if _dispatches(run, one.name)), None)
            if run.is_function and len(inner) == 1 and inner[0] in self._call_of:
                is_handed_on = run.given and inner[0].given == run.given
                called = inner[0] if is_handed_on else called
            if called and run not in self._call_of and run not in same:
                same[run] = called
        return same

    def _own_call(self, run: Run) -> ToolCall:
        redact = self._log.redact or (lambda value: value)
        result, is_error = _result_of(run)
        if result is not NO_RESULT:
            result = copied(redact(result))
        arguments = copied(redact(run.given))
        call = ToolCall(run.name, arguments, result, run.call_id, True, run.answered_by)
        call.is_error, call.asked, call.step = is_error, False, self._step[run]
        return call

    def _place(self, run: Run, numbers: dict[int, int]) -> tuple[int, int]:
        """A run comes after the call inside which it was made, or else after its step's calls."""
        for outer in _around(run):
            call = self._call_of.get(outer)
            if call and call.asked and call.step == self._step[run]:
                return call.step, numbers[id(call)]
        return self._step[run], len(numbers)

    def _call_that_paused(self, run: Run) -> ToolCall | None:
        """The model's call, or else that of the run which resumed this one."""
        names = (run.name, *run.aliases)
        asked = [call for call in reversed(self._asked) if call.step <= self._step[run]]
        named = [call for call in asked if call.name in names]
        found = [call for call in named if call.id and call.id == run.call_id]
        found += sorted(
            (call for call in named if self._holds(run, call)),
            key=lambda call: (-call.step, bool(call.before_pause)),
        )
        found += (call for call in named if call.step == self._step[run])
        for later, call in self._call_of.items():
            if later.number > run.number and (later.name, later.given) == (run.name, run.given):
                found.append(call)
        return next(iter(found), None)

    def _doubt_pauses(self) -> Iterator[tuple[Run, ToolCall]]:
        """Mark the calls that did something and then paused. Yields those that are new."""
        for run in self._begun:
            if not (call := self._call_that_paused(run)):
                if not run.is_tool:
                    continue
                call = self._own_call(run)
                call.ran = None
                yield run, call
            call.ran = call.ran or None
            call.before_pause = call.before_pause or run.before_pause or _NOT_SEEN
            self._call_of[run] = call

    def calls(self, is_observed: Callable[[ToolCall], bool]) -> list[Placed]:
        self._pair_asked()
        for run, call in self._call_of.items():
            if call.ran and not call.has_result and is_observed(call):
                own = self._own_call(run)
                call.result, call.is_error = own.result, own.is_error
        tools = [run for run in self._runs if run.is_tool]
        same, of_model = self._wrappers(tools), _grouped(self._call_of, _name_and_scalars)
        numbers = {id(call): number for number, call in enumerate(self._asked)}
        places = [((call.step, numbers[id(call)]), call) for call in self._asked]
        for run in tools:
            if run not in self._call_of and run not in same:
                self._call_of[run] = call = self._own_call(run)
                call.is_nested = any(one in self._call_of for one in _around(run))
                # The model's own arguments lack the function's defaults, so the runs are compared.
                namesakes = of_model[_name_and_scalars(run)]
                call.repeats_asked = any(one.given == run.given for one in namesakes)
                places.append((self._place(run, numbers), call))
        for run, counted in same.items():
            while counted in same:
                counted = same[counted]
            self._call_of[run] = self._call_of[counted]
        places += ((self._place(run, numbers), call) for run, call in self._doubt_pauses())
        latest: dict[int, int] = {}
        for run, call in self._call_of.items():
            names = dict.fromkeys((*call.aliases, run.name, *run.aliases))
            call.aliases = tuple(name for name in names if name != call.name)
            latest[id(call)] = max(run.number, latest.get(id(call), -1))
        places.sort(key=lambda pair: pair[0])
        return [Placed(call, latest.get(id(call), -1)) for _, call in places]


def _around(run: Run) -> Iterator[Run]:
    while run.outer:
        yield (run := run.outer)


def account_for(
    log: ToolLog,
    asked: Sequence[ToolCall],
    step_of: Callable[[int], int],
    is_observed: Callable[[ToolCall], bool] = lambda _: False,
) -> list[Placed]:
    """Set `ran` on the model's calls, and return them in order with the runs that they leave.

    `step_of` turns a run's `after` into the number of steps before it. `is_observed` says whether
    the model got a call's result as text, as in smolagents. The run then gives the result.
    """
    return _Accounts(log, asked, step_of).calls(is_observed)
