"""The id of a saved run, which begins with the time at which the run began."""

import os
from datetime import UTC, datetime


def new_id() -> str:
    """An id that sorts after all earlier ones."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{os.urandom(2).hex()}"


def date_of(id: str) -> str:
    """When the run began. It is empty if the id does not say."""
    if not (len(id) > 15 and id[:8].isdecimal() and id[9:15].isdecimal()):
        return ""
    return f"{id[:4]}-{id[4:6]}-{id[6:8]} {id[9:11]}:{id[11:13]} UTC"


def run_name(id: str) -> str:
    """A run's id with its date, such as "run 20260301-091500-123abcd (2026-03-01 09:15 UTC)"."""
    date = date_of(id)
    return f"run {id} ({date})" if date else f"run {id}"
