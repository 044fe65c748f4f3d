"""The five cassette modes. Settings, flags and cassettes all take their names from here."""

from enum import StrEnum


class CassetteMode(StrEnum):
    """What a cassette does with a model call.

    - `auto` replays a cassette that exists, and records one that does not.
    - `replay` never makes a live call.
    - `record` makes every call live, and replaces the cassette.
    - `update` replays the calls that match, records the others, and drops unused recordings.
    - `live` makes every call live, and neither reads nor writes the cassette.
    """

    AUTO = "auto"
    REPLAY = "replay"
    RECORD = "record"
    UPDATE = "update"
    LIVE = "live"


MODE_NAMES = [mode.value for mode in CassetteMode]
