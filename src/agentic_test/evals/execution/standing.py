"""Let a check's live failure stand in replay, for as long as the check is unchanged."""

import inspect
from enum import Enum
from functools import cache, partial
from typing import Any

from pydantic import BaseModel

from agentic_test.api.take import Take
from agentic_test.cassette.verdicts import short_hash
from agentic_test.evals.checks.answer import Succeeded
from agentic_test.evals.checks.check import Check, runs_own_code, without_weight
from agentic_test.evals.results.verdicts import CheckResult
from agentic_test.project.code import code_hash
from agentic_test.text import figure


def _identity(value: Any) -> Any:
    """A check or one of its arguments as JSON that is the same in every process."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, dict):
        return sorted(([str(key), _identity(item)] for key, item in value.items()), key=str)
    if isinstance(value, list | tuple):
        return list(map(_identity, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_identity, value), key=str)
    if isinstance(value, partial):
        return _identity([value.func, value.args, value.keywords])
    if inspect.isclass(value):
        return value.__name__
    is_ours = type(value).__module__.startswith("agentic_test.")
    if isinstance(value, Check) and not is_ours:
        return [code_hash(value.examine), _identity(dict(value))]
    if isinstance(value, BaseModel) and is_ours:
        # Without the defaults, a release that adds an argument changes no check.
        fields = type(value).model_fields
        given = {name: item for name, item in value if item != fields[name].default}
        return [type(value).__name__, _identity(given)]
    if callable(value) and not is_ours:
        return code_hash(value)
    return type(value).__name__


def key_of(check: Check, messages: int, reference: Any) -> str:
    """The name of a check's verdict in a take, given the number of messages before the check."""
    check = without_weight(check)
    inner = getattr(check, "check", check)
    if reference is not None and not (
        getattr(inner, "needs_reference", False) or runs_own_code(check)
    ):
        reference = None
    return short_hash(messages, _identity([check, reference]))


@cache
def key_of_finishing() -> str:
    """The name of the verdict on whether the agent finished."""
    return key_of(Succeeded(), 0, None)


def with_live_verdict(result: CheckResult, key: str, take: Take) -> CheckResult:
    """The result, made no better than it was live if replay may be why it is better."""
    if standing := take.live_verdict(key):
        live, why = standing
        value = live.get("value", float(live["passed"]))
        if result.value is not None and result.value > value:
            result.value = value
            result.reason += f"; its live value of {figure(value)} stands, because {why}"
        if result.passed and not live["passed"]:
            result.passed, result.score = False, None
            result.reason = (
                f"it failed live, when this take was recorded: {result.description}. It may hold "
                f"now only because {why}. If the agent is fixed, record again with --mode record."
            )
    if result.undecided != "unreadable verdict":  # The judge will be asked again.
        take.note_verdict(key, passed=result.passed, value=result.value)
    return result
