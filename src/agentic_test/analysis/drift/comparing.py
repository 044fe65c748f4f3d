"""Compare a live model's replies to one step with the recorded reply."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from agentic_test.cassette.matching.keys import canonical
from agentic_test.dialects.conversation import Reply, ToolRequest
from agentic_test.dialects.json_access import obj, without_reasoning
from agentic_test.evals.checks.check import same_json

Kind = Literal["same", "text", "arguments", "action", "error"]
KINDS: tuple[Kind, ...] = ("same", "arguments", "action", "text", "error")
_BY_SEVERITY: tuple[Kind, ...] = ("same", "text", "arguments", "action")
REWORDED = "the reply is worded differently"


class Answer(NamedTuple):
    """A model's reply with its cost, or else the reason why there is none."""

    reply: Reply | None = None
    cost: float | None = None
    error: str = ""


class Difference(NamedTuple):
    """The kind of a difference, and a few words for each part of it that other steps may share."""

    kind: Kind
    findings: tuple[str, ...] = ()
    # For the kind arguments: the calls as they are now.
    calls: tuple[str, ...] = ()


def own_calls(reply: Reply) -> list[ToolRequest]:
    """The calls that a reply asks the application to run."""
    return [ask for ask in reply.asks if not ask.by_provider]


def words_of(reply: Reply) -> str:
    """What a reply says, without its reasoning."""
    return without_reasoning(reply.text).strip()


def _changed_tools(old: Counter[str], new: Counter[str]) -> list[str]:
    findings = [f"`{name}` is no longer called" for name in old if name not in new]
    findings += [f"`{name}` is now called" for name in new if name not in old]
    for name in sorted(old.keys() & new.keys()):
        if new[name] > old[name]:
            findings.append(f"`{name}` is called more often")
        elif new[name] < old[name]:
            findings.append(f"`{name}` is called less often")
    return findings


def _changed_arguments(old: list[ToolRequest], new: list[ToolRequest]) -> list[str]:
    """Calls that are asked for together may come in any order."""
    unmatched, left = [], list(new)
    for was in old:
        same = (
            n
            for n, c in enumerate(left)
            if c.name == was.name and same_json(c.arguments, was.arguments)
        )
        if (number := next(same, None)) is None:
            unmatched.append(was)
        else:
            del left[number]
    findings = []
    for was in unmatched:
        now = left.pop(next(n for n, call in enumerate(left) if call.name == was.name))
        before, after = obj(was.arguments), obj(now.arguments)
        keys = [k for k in before | after if not same_json(before.get(k, ...), after.get(k, ...))]
        if isinstance(now.arguments, str) or not keys:
            findings.append(f"`{was.name}` gets other arguments")
        else:
            findings.append(f"`{was.name}` gets another {', '.join(f'`{key}`' for key in keys)}")
    return list(dict.fromkeys(findings))


def difference(recorded: Reply, answer: Answer) -> Difference:
    """How one answer differs from the recorded reply."""
    if (reply := answer.reply) is None:
        return Difference("error", (answer.error,))
    old, new = own_calls(recorded), own_calls(reply)
    findings = _changed_tools(*(Counter(call.name for call in side) for side in (old, new)))
    if reply.refused != recorded.refused:
        findings.append(f"the model {'now' if reply.refused else 'no longer'} refuses")
    elif not (new or findings or words_of(reply)) and words_of(recorded):
        findings.append("the reply is empty")
    if findings:
        return Difference("action", tuple(findings))
    if findings := _changed_arguments(old, new):
        calls = sorted(canonical([call.name, call.arguments]) for call in new)
        return Difference("arguments", tuple(findings), tuple(calls))
    if words_of(recorded) == words_of(reply):
        return Difference("same")
    return Difference("text", (REWORDED,))


def _is_noise(one: Difference, new: Sequence[Difference], old: Sequence[Difference]) -> bool:
    """Whether the recorded model, asked again, shows this difference at least half as often."""
    if one.kind in ("same", "error"):
        return False
    if 2 * new.count(one) > len(new):  # If the new model is steady, its very arguments count.
        return 2 * old.count(one) >= new.count(one)
    alike = [sum(other[:2] == one[:2] for other in side) for side in (old, new)]
    return 2 * alike[0] >= alike[1]


def verdict(differences: Sequence[Difference], own_noise: Sequence[Difference]) -> tuple[int, bool]:
    """The number of the difference that stands for a step, and whether it is only noise.

    The most serious one that is not noise stands for it, unless an error may hide a worse one.
    """
    is_noise = [_is_noise(one, differences, own_noise) for one in differences]

    def weight(number: int) -> tuple[float, float]:
        kind = differences[number].kind
        severity = 1.5 if kind == "error" else _BY_SEVERITY.index(kind)
        return (0 if is_noise[number] else severity), severity

    number = max(range(len(differences)), key=weight)
    return number, is_noise[number]
