"""`Secrets`: the credentials that are known, and removing them from any text."""

import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from agentic_test.redaction import credentials
from agentic_test.redaction.credentials import MIN_LENGTH, REDACTED
from agentic_test.wire.messages import Request

# With more spellings than this, as after a list of signed URLs, trying each in turn is too slow.
MANY = 200


class Secrets:
    """The credentials seen so far, starting with those in the environment."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        # Each spelling, under its first characters. Longest first, since one may contain another.
        self._by_start: dict[str, list[str]] = {}
        # Every spelling, in the order in which they were learned. The list only grows.
        self.spellings: list[str] = []
        # What has been replaced so far. `cassette check` reports it.
        self.removed: set[str] = set()
        self.learn(credentials.in_environment())

    def learn(self, values: Iterable[str]) -> None:
        """Add credentials. Values that are too short to be real are ignored."""
        for value in values:
            if len(value) >= MIN_LENGTH and value not in self._seen and "REDACTED" not in value:
                self._seen.add(value)
                for spelling in dict.fromkeys(_spellings(value)):
                    self.spellings.append(spelling)
                    same_start = self._by_start.setdefault(spelling[:MIN_LENGTH], [])
                    same_start[:] = sorted([*same_start, spelling], key=len, reverse=True)

    def learn_from(self, *requests: Request) -> None:
        """Add the credentials in requests' headers and URLs, and any new in the environment."""
        for request in requests:
            self.learn(credentials.in_request(request))
        self.learn(credentials.in_environment())

    def remove(self, value: str) -> str:
        """What to store in place of a value that is a credential as a whole."""
        if value != REDACTED:
            self.removed.add(value)
        return REDACTED

    def scrub(self, text: str) -> str:
        """The text with every known credential replaced."""
        if len(text) < MIN_LENGTH:
            return text
        if len(self.spellings) > MANY:
            return self._scrub_in_one_pass(text)
        for secret in sorted(filter(text.__contains__, self.spellings), key=len, reverse=True):
            if secret in text:
                text = text.replace(secret, self.remove(secret))
        return text

    def _scrub_in_one_pass(self, text: str) -> str:
        pieces, done, by_start = list[str](), 0, self._by_start
        starts = [n for n in range(len(text)) if text[n : n + MIN_LENGTH] in by_start]
        for start in starts:
            candidates = by_start[text[start : start + MIN_LENGTH]]
            if secret := next((s for s in candidates if text.startswith(s, start)), None):
                if start >= done:
                    pieces += text[done:start], self.remove(secret)
                done = max(done, start + len(secret))
        return "".join([*pieces, text[done:]])

    def scrub_bytes(self, data: bytes) -> bytes:
        """The bytes with every known credential replaced."""
        return self.scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _spellings(value: str) -> tuple[str, ...]:
    """The forms in which a credential can appear: plain, in a URL and in escaped JSON."""
    if value.isascii() and value.replace("-", "").replace("_", "").isalnum():
        return (value,)
    encoded = value.encode(errors="surrogatepass")
    in_urls = quote(encoded, safe=""), quote(encoded), quote_plus(encoded)
    return value, *in_urls, json.dumps(value)[1:-1], value.replace("/", "\\/")
