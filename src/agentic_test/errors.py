"""Every error and warning that the package raises.

RuntimeError
  AgenticTestError
    CassetteError
      CassetteMismatchError       a request matches no recording
      CassetteMissingError        there is nothing to replay
      CassetteNotExhaustedError   recordings went unused
      CassetteFormatError         the file is damaged
      DialectError                a plugin's dialect raised, or returned a wrong type
      SettingsError               a mode, argument or setting is wrong (also a ValueError)
    FakeError                     a fake or a mock cannot answer
    TrialStoppedError             raised in an agent whose time or budget is spent
    ModelError                    a judge or another helper model gave no usable reply
    InputError                    an eval file, a saved run or a flag is wrong
  NodeError                       raised in the agent by a node that is mocked with an error
    InjectedToolError             raised in the agent by the fault `tool_error`
UserWarning
  CassetteWarning
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple


class AgenticTestError(RuntimeError):
    """The base of our errors. It is not an AssertionError, because LangGraph retries those."""

    # litellm retries whatever does not look like a client error.
    status_code = 400
    # Some SDKs retry any error that is not their own, so they are given a copy that is. A copy has
    # the original here.
    copy_of: "AgenticTestError | None" = None
    # Set if a test expected it, as with `pytest.raises`. Its cassette then does not raise it again.
    expected = False


class CassetteError(AgenticTestError):
    """A cassette cannot do what was asked."""


class Difference(NamedTuple):
    """One place where a request differs from a recording. A side that is absent is None."""

    path: str
    recorded: Any
    actual: Any
    kind: Literal["changed", "added", "removed"] = "changed"


class CassetteMismatchError(CassetteError):
    """No recording matches a request.

    `differences` lists how it differs from the closest recording. `path`, `recorded` and `actual`
    describe the first difference. `cause` gives the reason in a few words, which are the same for
    all tests that miss for that reason. `texts` has each difference as its path and two whole,
    redacted texts.
    """

    def __init__(
        self,
        message: str,
        differences: Sequence[Difference] = (),
        *,
        cause: str = "",
        texts: Sequence[tuple[str, str, str]] = (),
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.texts = list(texts)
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


class DialectError(CassetteError):
    """A method of a plugin's dialect raised an error, or returned a value of the wrong type."""


class SettingsError(CassetteError, ValueError):
    """A mode, an argument or an entry of `[tool.agentic-test]` is wrong."""


class FakeError(AgenticTestError):
    """A script has run out, a mock cannot be put in place, or a webhook has no mock."""


class TrialStoppedError(AgenticTestError):
    """The trial is over, so its agent may call no model."""


class NoPriceError(AgenticTestError):
    """The cost of a model call cannot be told. The message says why."""


class ModelError(AgenticTestError):
    """A model that we asked could not be reached, or its reply cannot be used."""


class InputError(AgenticTestError):
    """A file or a flag is wrong. Each line of the message is one problem."""


class NodeError(RuntimeError):
    """The failure that a mock was told to simulate."""


class InjectedToolError(NodeError):
    """The failure of a tool that the fault `tool_error` simulates."""


class CassetteWarning(UserWarning):
    """A recording may not be what its author expects."""
