"""Every error and warning that the package raises.

RuntimeError
  AgenticTestError
    CassetteError
      CassetteMismatchError       a request matches no recording
      CassetteMissingError        there is nothing to replay
      CassetteNotExhaustedError   recordings went unused
      CassetteFormatError         the file is damaged
      SettingsError               a mode, argument or setting is wrong (also a ValueError)
    FakeError                     a fake or a mock cannot answer
    TrialStoppedError             raised in an agent whose time or budget is spent
    ModelError                    a judge or another helper model gave no usable reply
    InputError                    an eval file, a saved run or a flag is wrong
  NodeError                       what a node mocked with an error raises in the agent
UserWarning
  CassetteWarning
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple


class AgenticTestError(RuntimeError):
    """It is no AssertionError, because LangGraph retries those."""

    # litellm retries whatever does not look like a client error.
    status_code = 400


class CassetteError(AgenticTestError):
    """A cassette cannot do what was asked."""


class Difference(NamedTuple):
    """One place where a request differs from a recording. The absent side is None."""

    path: str
    recorded: Any
    actual: Any
    kind: Literal["changed", "added", "removed"] = "changed"


class CassetteMismatchError(CassetteError):
    """No recording matches. `path`, `recorded` and `actual` are of the first difference.

    `cause` says it in a few words, which are the same for tests that miss for the same reason.
    """

    def __init__(
        self, message: str, differences: Sequence[Difference] = (), *, cause: str = ""
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.differences = list(differences)
        first = differences[0] if differences else Difference("$", None, None)
        self.path = first.path
        self.recorded = first.recorded
        self.actual = first.actual


class CassetteMissingError(CassetteError):
    """The mode forbids recording, and there is no cassette."""


class CassetteNotExhaustedError(CassetteError):
    """The code made fewer calls than were recorded."""


class CassetteFormatError(CassetteError):
    """The file is not a cassette that this version can read."""


class SettingsError(CassetteError, ValueError):
    """A mode, an argument or an entry of `[tool.agentic-test]` is wrong."""


class FakeError(AgenticTestError):
    """A script has run out, a mock cannot be put in place, or a webhook has no mock."""


class TrialStoppedError(AgenticTestError):
    """The trial is over, so its agent may call no model."""


class ModelError(AgenticTestError):
    """A model that we asked could not be reached, or its reply cannot be used."""


class InputError(AgenticTestError):
    """A file or flag is wrong. Each line of the message is one problem."""


class NodeError(RuntimeError):
    """A failure that a mock was told to have."""


class CassetteWarning(UserWarning):
    """A recording may not be what its author expects."""
