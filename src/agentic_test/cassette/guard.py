"""The live calls that must not happen."""

from agentic_test.cassette.modes import Choice
from agentic_test.cassette.placeholders import placeholder_in
from agentic_test.errors import CassetteError
from agentic_test.wire.messages import Request


def refuse_placeholder(request: Request) -> None:
    if variable := placeholder_in([request.url, *request.headers.values()]):
        raise CassetteError(
            f"A live call to {request.host} was refused: it carries the placeholder that stood in "
            f"{variable} during replay. Set {variable}, or give the client a key of its own."
        )


def refuse_spending(request: Request, choice: Choice) -> None:
    if not (choice.may_spend or request.loopback):
        raise CassetteError(
            f'A live call to {request.host} was refused: CI is set, and mode "{choice.mode}" comes '
            f"from {choice.source}. To allow it, start the run with AGENTIC_MODE={choice.mode}."
        )
