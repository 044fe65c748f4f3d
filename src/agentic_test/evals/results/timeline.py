"""An attempt as one list of rows, in the order in which things happened."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from agentic_test.evals.results.records import NodeRecord, Trial, TurnRecord


class Row(NamedTuple):
    """One thing that was said or done. `note` is a reply's status, or a step's model."""

    kind: Literal["prompt", "user", "task", "said", "node", "reply"]
    text: str = ""
    note: str = ""
    node: NodeRecord | None = None
    sub_agent: bool = False

    @property
    def content(self) -> tuple[object, ...]:
        """What counts when two attempts are compared."""
        if node := self.node:
            return node.id, node.input, node.output, node.status, node.error
        return self.kind, self.text, self.note if self.kind == "reply" else ""


def _each_call_once(nodes: Sequence[NodeRecord]) -> Iterator[NodeRecord]:
    """Leave out a tool call that is also listed as the run of a node with the same name."""
    runs = Counter(node.id for node in nodes if node.type != "tool")
    for node in nodes:
        if node.type == "tool" and runs[node.id] > 0:
            runs[node.id] -= 1
        else:
            yield node


def _step_rows(turn: TurnRecord, prompts: Sequence[str], shown: set[int | None]) -> Iterator[Row]:
    reply = (turn.reply or "").strip()
    for step in turn.steps:
        inside = step.sub_agent
        if step.prompt is not None and step.prompt not in shown:
            shown.add(step.prompt)
            yield Row("prompt", prompts[step.prompt], sub_agent=inside)
        if step.task:
            yield Row("task", step.task, sub_agent=inside)
        for node in step.provider_tools:
            yield Row("node", note="by the provider", node=node, sub_agent=inside)
        is_reply = not (inside or step.nodes) and step.text.strip() == reply
        if step.text.strip() and not is_reply:
            yield Row("said", step.text, step.model, sub_agent=inside)
        nodes = _each_call_once([turn.nodes[number] for number in step.nodes])
        yield from (Row("node", node=node, sub_agent=inside) for node in nodes)


def rows_of(trial: Trial, *, with_steps: bool = True) -> list[Row]:
    """The rows of an attempt. Each system prompt stands once, where it is first used."""
    rows = []
    shown: set[int | None] = set()
    for turn in trial.turns:
        steps = turn.steps if with_steps else []
        if steps and (first := steps[0].prompt) is not None and first not in shown:
            shown.add(first)
            rows.append(Row("prompt", trial.system_prompts[first]))
        rows.append(Row("user", turn.message))
        placed = {number for step in steps for number in step.nodes}
        rows += (Row("node", node=node) for n, node in enumerate(turn.nodes) if n not in placed)
        if steps:
            rows += _step_rows(turn, trial.system_prompts, shown)
        rows.append(Row("reply", turn.reply or "", turn.status))
    return rows


def first_difference(one: Sequence[Row], other: Sequence[Row]) -> tuple[int | None, int | None]:
    """The place of the first differing row on each side. System prompts are not compared."""
    left, right = (
        [n for n, row in enumerate(rows) if row.kind != "prompt"] for rows in (one, other)
    )
    for i, j in zip(left, right, strict=False):
        if one[i].content != other[j].content:
            return i, j
    shared = min(len(left), len(right))
    return next(iter(left[shared:]), None), next(iter(right[shared:]), None)
