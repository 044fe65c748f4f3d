"""`Wording`: the errors and notes of one cassette, each with the command that helps."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from agentic_test.cassette.interactions import (
    AnyRequest,
    HttpExchange,
    Interaction,
    Invocation,
    ToolRun,
    with_redacted_request,
)
from agentic_test.cassette.matching.index import RecordingIndex
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.transaction import WITHOUT_XDIST
from agentic_test.errors import (
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    CassetteNotExhaustedError,
)
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import ResolvedMode
from agentic_test.project.run_stats import MIXED_EFFECTS, RERUN_TOOLS
from agentic_test.redaction.lazy import LazyRedactor

_UNUSED_SHOWN = 5


def record_command(
    resolved_mode: ResolvedMode, variable: str = "AGENTIC_RECORD=1", flags: Sequence[str] = ()
) -> str:
    """The command that records the current test or script again. `flags` are for pytest."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        start = f"{variable} pytest"
        if sys.platform == "win32":  # Its shells cannot set a variable for one command.
            start = f"pytest --cassette-mode={'update' if 'update' in variable else 'record'}"
        command = f"{start} {shlex.join([test.rpartition(' (')[0], *flags])}"
    else:
        command = f"{variable} python {shlex.join(_python_arguments())}"
    if resolved_mode.source == "mode=":
        return f'{command} (first remove mode="{resolved_mode.mode}", which overrides it)'
    return command


def _python_arguments() -> list[str]:
    """What names the running program. Its own arguments are left out: they may hold a secret."""
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        return ["-m", spec.name.removesuffix(".__main__")]
    return sys.argv[:1]


def _summary(interaction: Interaction) -> str:
    if not isinstance(interaction, HttpExchange):
        return interaction.request.route.operation
    request = interaction.request
    summary = f"{request.method} {request.url}"
    for last in request.route.dialect.messages(request.body.fields)[-1:]:
        if text := last.text or (last.results and str(last.results[-1].value)):
            summary += f", after {text[:80]!r}"
    return summary


class Wording:
    """Writes the messages. What it needs for that is imported only when one is asked for."""

    def __init__(self, file: CassetteFile, options: Options, redactor: LazyRedactor) -> None:
        self._file, self._options, self._redactor = file, options, redactor

    @property
    def _name(self) -> str:
        return shown(self._file.source)

    def record_command(self) -> str:
        """The command that records this cassette again."""
        command = self._options.remedy or record_command(self._options.resolved_mode)
        if self._file.is_vcr and self._file.given.exists():
            return f"{command} (this writes {shown(self._file.target)}; the vcrpy file stays)"
        return command

    def missing(self, candidate: Path | None = None) -> CassetteMissingError:
        """The error for a replay without a file. `candidate` may be its file under an old name."""
        message = (
            f"There is no cassette at {self._name}, and the mode is replay (set by "
            f"{self._options.resolved_mode.source})."
        )
        if candidate is None:
            remedy = f"Record it and commit the file: {self.record_command()}"
        else:
            command = record_command(self._options.resolved_mode, "AGENTIC_MODE=update")
            remedy = (
                f"Was it renamed? {shown(candidate)} holds its request, and its owner is gone. To "
                f"copy it, with no model call: {self._options.remedy or command}"
            )
        return CassetteMissingError(f"{message} {remedy}")

    def miss(
        self, request: AnyRequest, index: RecordingIndex, name: str, *, incomplete: bool = False
    ) -> CassetteMismatchError:
        """The error for a redacted request that matches no recording of the file `name`."""
        command = self.record_command()
        try:
            from agentic_test.cassette.mismatch.explanation import explain_miss

            miss = explain_miss(
                request, index, self._redactor(), name=name, incomplete=incomplete, command=command
            )
        except Exception as error:  # deepdiff fails if a test has mocked datetime or numpy.
            return CassetteMismatchError(
                f"No recorded exchange in {name} matches this request. The differences cannot be "
                f"shown, because comparing raised {type(error).__name__}; a mock that is in place "
                f"can cause that.\nIf the change is intended, record the cassette again: {command}",
                cause="the request changed",
            )
        running = (r for r in index.recordings if isinstance(r, ToolRun) and r.ending == "runs")
        if tool := next(
            (r.request.name for r in running if f"`{r.request.name}`" in miss.cause), ""
        ):
            miss.args = (
                f"{miss}\n{tool} runs in replay too, because it makes a generation or steers the "
                f'agent. To replay it whole, add "{tool}" to tools=.',
            )
        return miss

    def no_own_result(self, request: AnyRequest, *, can_record: bool) -> CassetteMismatchError:
        """The error for a call that the file holds only for other tests."""
        name = request.name if isinstance(request, Invocation) else request.url.partition("?")[0]
        remedy = "Their results do differ, so replay a file that only one of them uses."
        if can_record:
            command = record_command(self._options.resolved_mode, "AGENTIC_MODE=update")
            remedy = (
                "This test is new or renamed, or did not make the call before. To make it, and "
                f"replay the model calls that match: {command}"
            )
        return CassetteMismatchError(
            f"{self._name} holds this call of {name} only for other tests, whose data may differ. "
            f"{remedy}",
            cause="a test has no result of its own in a file that others use too",
        )

    def read_too_far(self, number: int) -> CassetteMismatchError:
        """The error for reading past the end of a stream that was cut."""
        return CassetteMismatchError(
            f"Recording #{number} of {self._name} holds a stream that its reader abandoned, and "
            f"this run read further. Record the cassette again: {self.record_command()}",
            cause="a stream was read further than when it was recorded",
        )

    def unused(self, unused: dict[int, Interaction], total: int) -> CassetteNotExhaustedError:
        """The error for recordings that answered no call."""
        lines = [
            f"{len(unused)} of the {total} recordings in {self._name} went unused: this run made "
            "fewer calls than were recorded."
        ]
        for number in list(unused)[:_UNUSED_SHOWN]:
            redacted = with_redacted_request(unused[number], self._redactor())
            lines.append(f"  #{number}: {_summary(redacted)}")
        lines.append(
            f"If the change is intended, record the cassette again: {self.record_command()}"
        )
        return CassetteNotExhaustedError("\n".join(lines))

    def forked(self) -> CassetteError:
        """The error for a call that a forked child would have had to record."""
        remedy = "Pass subprocesses=True to record a child's model calls, or use threads."
        if self._options.subprocesses:
            remedy = "A child's tools cannot be recorded: take it out of tools=, or use threads."
        return CassetteError(
            f"A forked process made a call that {self._name} does not hold, and that could not be "
            f"recorded. {remedy}"
        )

    def mixed_effects(self, name: str, replayed: Sequence[str]) -> CassetteMismatchError:
        """The error for a real call that would follow replayed ones."""
        options, variable = self._options, "AGENTIC_MODE=update"
        how = "run all tools for real, and replay the model while it matches"
        if options.remedy:
            command = f"{options.remedy} {RERUN_TOOLS}"
        elif "PYTEST_CURRENT_TEST" in os.environ:
            if options.resolved_mode.mode is CassetteMode.RECORD:
                variable, how = "AGENTIC_RECORD=1", "record it with real tools in its set-up too"
            flags = [RERUN_TOOLS]
            if "PYTEST_XDIST_WORKER" in os.environ:
                flags.append(WITHOUT_XDIST)
            command = record_command(options.resolved_mode, variable, flags)
        else:
            command = record_command(options.resolved_mode, "AGENTIC_RERUN_TOOLS=1")
        return CassetteMismatchError(
            f"{name} has no recording in {self._name}, and would run for real after "
            f"{', '.join(replayed)}, which had no effect because it was replayed. Nothing was "
            f"saved. To {how}: {command}",
            cause=MIXED_EFFECTS,
        )

    def setup_differs(self, name: str) -> CassetteError:
        """The error for set-up that runs twice in one run, and really calls a tool both times."""
        return CassetteError(
            f"{self._name} was not saved again: {name} gave another result earlier in this run, "
            f"and other tests rest on that. Record without xdist ({WITHOUT_XDIST}). If one process "
            f"runs this set-up twice, list the tool in run_tools and leave out {RERUN_TOOLS}."
        )

    def rerun_is_not_free(self, tool: str) -> str:
        """Why a tool that runs again cannot have its model calls replayed."""
        return (
            f"{RERUN_TOOLS} cannot run {tool} for free: it calls a model and is replayed whole, so "
            f"{self._name} holds only its result. The mode update pays for those calls each time, "
            "and replay refuses them. To record them, list the tool in run_tools and run the mode "
            "update once. It then runs in every replay."
        )

    def replayed(self, effects: Sequence[str]) -> str:
        """The note for the report of a test that fails. `effects` are the replayed tools."""
        note = (
            f"The answers in this test were replayed from {self._name}. If a recorded answer is at "
            f"fault, record them anew: {self.record_command()}"
        )
        if not effects:
            return note
        return (
            f"These were replayed, and so had no effect: {', '.join(effects)}. If the test needs "
            f"what a tool does, list it in run_tools.\n{note}"
        )
