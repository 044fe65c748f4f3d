"""Collect what judges say while a check is examined, however deep inside it they are asked."""

from collections.abc import Callable
from contextvars import ContextVar

from agentic_test.evals.results.verdicts import CheckResult, JudgedClaims, Judgement

_judged: ContextVar[list[Judgement | JudgedClaims]] = ContextVar("judged")


def note_judged(said: Judgement | JudgedClaims) -> None:
    """Keep what a judge said in the result of the check that is being examined."""
    _judged.get([]).append(said)


def with_judgements(examine: Callable[[], CheckResult], last_turn: int | None) -> CheckResult:
    """A check's result with all that its judges said, and with `last_turn` if it names none."""
    judged: list[Judgement | JudgedClaims] = []
    token = _judged.set(judged)
    try:
        result = examine()
    finally:
        _judged.reset(token)
    result.turn = result.turn or last_turn
    if not judged:
        return result
    result.claims = [one for one in judged if isinstance(one, JudgedClaims)]
    asked = [one for one in judged if isinstance(one, Judgement)]
    if asked != [result.judgement]:
        result.inner_judgements = [one.model_copy() for one in asked]
    return result
