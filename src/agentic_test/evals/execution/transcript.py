"""A trial's conversation turn by turn, redacted so that it can be saved and shown."""

from contextlib import suppress

from agentic_test.cassette.redaction.messages import redact_message
from agentic_test.cassette.redaction.redactor import Redactor
from agentic_test.errors import CassetteError
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.results.records import NodeRecord, TurnRecord
from agentic_test.trace.nodes import NodeRun, plain


def node_record(node: NodeRun, redactor: Redactor) -> NodeRecord:
    """A run of a node, redacted."""
    record = NodeRecord(id=node.id, type=node.type, status=node.status, mocked=node.mocked)
    record.duration_ms = node.duration_ms
    record.error = node.error and redact_message(node.error, redactor)
    with suppress(CassetteError, RecursionError):  # What cannot be redacted is left out.
        record.input, record.output = redactor.data(plain([node.input, node.output]))
    return record


class Transcript:
    """Notes which tool calls and node runs belong to which turn."""

    def __init__(self, run: AgentRun, redactor: Redactor) -> None:
        self._run, self._redactor = run, redactor
        # Each message, with how many tool calls and node runs there were before it.
        self._sent: list[tuple[str, int, int]] = []

    def begin_turn(self, message: str) -> None:
        """Note that a message is about to be sent."""
        self._sent.append((message, len(self._run.tool_calls), len(self._run.node_runs)))

    def used_this_turn(self) -> list[str]:
        """The names of the tools and nodes that were used since the last message."""
        _, first_tool, first_node = self._sent[-1]
        tools = [call.name for call in self._run.tool_calls[first_tool:]]
        return tools + [node.id for node in self._run.node_runs[first_node:]]

    def clean(self, text: str) -> str:
        """The text redacted, or a note in its place if `redact=` fails."""
        return redact_message(text, self._redactor)

    def records(self) -> list[TurnRecord]:
        """Every turn so far, including one that the agent did not finish."""
        run, records = self._run, []
        tools, nodes = run.tool_calls, run.node_runs
        ends = [*(sent[1:] for sent in self._sent[1:]), (len(tools), len(nodes))]
        for number, (message, first_tool, first_node) in enumerate(self._sent):
            last_tool, last_node = ends[number]
            named = nodes[first_node:last_node]
            seen = {node.id for node in named if node.type == "tool"}
            asked = [NodeRun.of_tool(c) for c in tools[first_tool:last_tool] if c.name not in seen]
            turn = run.turns[number] if number < len(run.turns) else None
            records.append(
                TurnRecord(
                    message=self.clean(message),
                    reply=self.clean(turn.reply) if turn and turn.reply else None,
                    status=turn.status if turn else "error",
                    nodes=[node_record(node, self._redactor) for node in asked + named],
                )
            )
        return records
