"""Read the cases of eval files."""

from agentic_test.evals.files.steps import Message


def texts_of(case):
    """The texts of a loaded case's messages."""
    return [step.text for step in case.spec.steps if isinstance(step, Message)]
