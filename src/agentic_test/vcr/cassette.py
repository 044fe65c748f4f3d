"""`VcrCassette`: what a test that was written for vcrpy sees of its recorder."""

from collections import Counter
from typing import Any

from agentic_test.cassette.storage.vcr_reader import StoredPair
from agentic_test.vcr.traffic import VcrTraffic


class VcrCassette:
    """What a test gets from the fixture `vcr`: the parts of vcrpy's cassette that tests read."""

    def __init__(self, traffic: VcrTraffic) -> None:
        self._traffic, recorder = traffic, traffic.recorder
        self.path = self._path = str(recorder.path)
        self.write_protected = recorder.replay_only

    @property
    def data(self) -> list[StoredPair]:
        """Each request with its response."""
        return self._traffic.pairs()

    @property
    def requests(self) -> list[Any]:
        """The requests."""
        return [request for request, _ in self.data]

    @property
    def responses(self) -> list[dict[str, Any]]:
        """The responses."""
        return [response for _, response in self.data]

    @property
    def play_counts(self) -> Counter[int]:
        """How often each recording has answered, by its number."""
        return self._traffic.play_counts()

    @property
    def play_count(self) -> int:
        """How many requests have been answered from the file."""
        return self.play_counts.total()

    @property
    def all_played(self) -> bool:
        """Whether every recording has answered."""
        return len(self.play_counts) == len(self)

    @property
    def allow_playback_repeats(self) -> bool:
        """Whether a recording may answer more than once."""
        return self._traffic.config.allow_playback_repeats

    @allow_playback_repeats.setter
    def allow_playback_repeats(self, value: bool) -> None:
        self._traffic.config.allow_playback_repeats = value

    def rewind(self) -> None:
        """Let every recording answer again."""
        self._traffic.rewind()

    def __len__(self) -> int:
        return len(self.data)
