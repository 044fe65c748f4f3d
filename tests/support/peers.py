"""The tools that we are tested beside."""

from importlib.metadata import version
from pathlib import Path

import pytest

PEERS = Path(__file__).parents[2] / ".peers"
# We read vcrpy's files with any release that we declare. Only its own recording needs a newer one.
VCRPY_RECORDS = pytest.mark.skipif(
    int(version("vcrpy").partition(".")[0]) < 9,
    reason="this vcrpy cannot itself record with today's httpx2 and aiohttp",
)
