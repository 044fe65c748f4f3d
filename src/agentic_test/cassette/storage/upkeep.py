"""Find cassettes among other files, and convert vcrpy's."""

from pathlib import Path

from agentic_test.cassette.interactions import Contents, Interaction
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.cassette_file import VCR_SUFFIXES, read_bytes
from agentic_test.dialects.failures import outage
from agentic_test.errors import CassetteMissingError
from agentic_test.files import save_text, shown
from agentic_test.redaction.redactor import Redactor


def is_cassette(path: Path) -> bool:
    """Whether the file is one of our cassettes, damaged or not."""
    with path.open("rb") as file:
        return file_format.is_ours(file.read(file_format.HEAD_SIZE))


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
    save_text(target, file_format.write(Contents(kept)))
    return f"{shown(path)} -> {shown(target)}: {len(kept)} model calls"
