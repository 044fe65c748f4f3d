"""Find, read and convert cassettes and files of traces, without running anything."""

import re
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agentic_test.api.cassette import StrPath
from agentic_test.cassette.interactions import Contents, Interaction, McpCall, ToolRun
from agentic_test.cassette.options import Options, resolve_options
from agentic_test.cassette.storage import file_format, writing
from agentic_test.cassette.storage.cassette_file import VCR_SUFFIXES, CassetteFile, read_bytes
from agentic_test.dialects.failures import outage
from agentic_test.errors import CassetteMissingError
from agentic_test.files import save_text, shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.modes import ResolvedMode
from agentic_test.project.settings import find_project
from agentic_test.redaction.messages import checking_production
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.model import Trace
from agentic_test.trace.tool_calls import ToolLog

if TYPE_CHECKING:
    from agentic_test.trace.importers.calls import Conversation

_VCR_JSON = re.compile(rb'\s*\{\s*"(version|interactions|exchanges)"')
PLAIN = Options(ResolvedMode(CassetteMode.REPLAY, "reading", may_spend=False))


def trace_of(contents: Contents) -> Trace:
    """The trace of the agent's own calls in a cassette."""
    observed_calls = [
        exchange.observed() for exchange in contents.exchanges if not exchange.purpose
    ]
    log = ToolLog()
    if any(isinstance(item, ToolRun | McpCall) for item in contents.interactions):
        from agentic_test.tools.stored_runs import log_of

        log = log_of(contents.interactions)
    trace = Trace(lambda: observed_calls, log)
    trace._redact = lambda value: Redactor(resolve_options({}).redact).data(value)  # noqa: SLF001
    return trace


def read_file(path: Path) -> Contents:
    """Read exactly this file, even if it is vcrpy's and one of ours lies beside it."""
    find_project().load_plugins()
    file = CassetteFile(path)
    if path.exists():
        file.source = file.given
    if (contents := file.load(PLAIN, Redactor)) is None:
        raise CassetteMissingError(f"There is no cassette at {shown(path)}.")
    return contents


def load_trace(path: StrPath) -> Trace:
    """The trace of the calls in a cassette, which may be ours or vcrpy's."""
    return trace_of(read_file(Path(path)))


def is_cassette_file(path: Path) -> bool:
    """Whether a file is a cassette, ours or vcrpy's, and not an export or a message log."""
    if path.suffix.lower() in VCR_SUFFIXES:
        return True
    with suppress(OSError):
        return is_cassette(path) or bool(_VCR_JSON.match(_head(path)))
    return False


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(file_format.HEAD_SIZE)


def load_conversations(path: Path) -> "list[Conversation]":
    """The conversations of an export, a message log or a cassette."""
    from agentic_test.trace.importers.calls import Conversation
    from agentic_test.trace.importers.loading import read_conversations

    if is_cassette_file(path):
        return [Conversation(path.stem, load_trace(path))]
    return read_conversations(path)


def load_traces(path: StrPath) -> list[Trace]:
    """A trace for each conversation in an OpenTelemetry export or a message log."""
    return [conversation.trace for conversation in load_conversations(Path(path))]


def checking(trace: Trace) -> AbstractContextManager[None]:
    """The block in which checks read a trace. What leaves a production trace is redacted."""
    if not trace.is_imported:
        return nullcontext()
    return checking_production(trace, Redactor(resolve_options({}).redact))


def is_cassette(path: Path) -> bool:
    """Whether the file is one of our cassettes, damaged or not."""
    return file_format.is_ours(_head(path))


def read_existing(path: Path) -> bytes:
    """The file's bytes. Raises CassetteMissingError if it does not exist."""
    if (data := read_bytes(path)) is None:
        raise CassetteMissingError(f"There is no cassette at {shown(path)}.")
    return data


def import_vcr(path: Path, options: Options) -> str:
    """Write a vcrpy cassette's model calls to a file beside it. Returns a line for the user."""
    from agentic_test.cassette.storage import vcr_reader  # vcrpy imports every HTTP library.

    from_yaml = path.suffix.lower() in VCR_SUFFIXES
    target = path.with_suffix(".json" if from_yaml else ".cassette.json")
    if target.exists():
        return f"{shown(path)}: skipped, {shown(target)} exists"
    contents = vcr_reader.read(read_existing(path), shown(path), options, Redactor(options.redact))
    kept: list[Interaction] = [
        exchange
        for exchange in contents.exchanges
        if not outage(exchange.response, is_service_call=exchange.request.is_service_call)
    ]
    if not kept:
        return f"{shown(path)}: skipped, it holds no answered model call"
    save_text(target, writing.write(Contents(kept)))
    return f"{shown(path)} -> {shown(target)}: {len(kept)} model calls"
