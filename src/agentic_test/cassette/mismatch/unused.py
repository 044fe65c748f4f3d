"""Describe the recordings that a run left unused."""

from collections.abc import Mapping

from agentic_test.cassette.interactions import HttpExchange, Interaction, with_redacted_request
from agentic_test.redaction.redactor import Redactor

_UNUSED_SHOWN = 5


def explain_unused(
    unused: Mapping[int, Interaction], total: int, redactor: Redactor, *, name: str, command: str
) -> str:
    """The message for a run that left some of a cassette's `total` recordings unused."""
    lines = [
        f"{len(unused)} of the {total} recordings in {name} went unused: this run made fewer "
        "calls than were recorded.",
        *(
            f"  #{number}: {_summary(with_redacted_request(unused[number], redactor))}"
            for number in list(unused)[:_UNUSED_SHOWN]
        ),
        f"If the change is intended, record the cassette again: {command}",
    ]
    return "\n".join(lines)


def _summary(interaction: Interaction) -> str:
    if not isinstance(interaction, HttpExchange):
        return interaction.request.route.operation
    request = interaction.request
    summary = f"{request.method} {request.url}"
    for last in request.route.dialect.messages(request.body.fields)[-1:]:
        if text := last.text or (last.results and str(last.results[-1].value)):
            summary += f", after {text[:80]!r}"
    return summary
