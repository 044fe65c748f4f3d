"""Read a cassette without running anything."""

from pathlib import Path

from agentic_test.cassette.cassette import StrPath
from agentic_test.cassette.cleaning import Cleaner
from agentic_test.cassette.exchange import Contents
from agentic_test.cassette.modes import CassetteMode, Choice
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage import Storage
from agentic_test.errors import CassetteMissingError
from agentic_test.files import shown
from agentic_test.trace.model import Trace

PLAIN = Options(Choice(CassetteMode.REPLAY, "reading", may_spend=False))


def trace_of(contents: Contents) -> Trace:
    sightings = [exchange.sighting() for exchange in contents.exchanges if not exchange.purpose]
    return Trace(lambda: sightings)


def load_trace(path: StrPath) -> Trace:
    """The trace of the calls in a cassette, ours or vcrpy's."""
    contents = Storage(Path(path)).load(PLAIN, Cleaner())
    if contents is None:
        raise CassetteMissingError(f"There is no cassette at {shown(Path(path))}.")
    return trace_of(contents)
