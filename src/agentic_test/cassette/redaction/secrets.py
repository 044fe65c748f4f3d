"""`Secrets`: the credentials that are known, and removing them from any text."""

import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from agentic_test.cassette.redaction import credentials
from agentic_test.cassette.redaction.credentials import REDACTED
from agentic_test.cassette.redaction.randomness import MIN_LENGTH
from agentic_test.wire.messages import Request


class Secrets:
    """The credentials seen so far, starting with those in the environment."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        # Longest first, since one credential may contain another.
        self.spellings: tuple[str, ...] = ()
        # What has been replaced so far. `cassette check` reports it.
        self.removed: set[str] = set()
        self.learn(credentials.in_environment())

    def learn(self, values: Iterable[str]) -> None:
        """Add credentials. Values that are too short to be real are ignored."""
        new = {v for v in values if len(v) >= MIN_LENGTH and v not in self._seen}
        if new := {value for value in new if "REDACTED" not in value}:
            self._seen |= new
            spelled = {s for value in new for s in _spellings(value)}.union(self.spellings)
            self.spellings = tuple(sorted(spelled, key=lambda text: (-len(text), text)))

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
        if len(text) >= MIN_LENGTH:
            for secret in self.spellings:
                if secret in text:
                    text = text.replace(secret, self.remove(secret))
        return text

    def scrub_bytes(self, data: bytes) -> bytes:
        """The bytes with every known credential replaced."""
        for secret in self.spellings:
            if (encoded := secret.encode(errors="surrogatepass")) in data:
                data = data.replace(encoded, self.remove(secret).encode())
        return data


def _spellings(value: str) -> tuple[str, ...]:
    """The forms in which a credential can appear: plain, in a URL and in escaped JSON."""
    if value.isascii() and value.replace("-", "").replace("_", "").isalnum():
        return (value,)
    encoded = value.encode(errors="surrogatepass")
    in_urls = quote(encoded, safe=""), quote(encoded), quote_plus(encoded)
    return value, *in_urls, json.dumps(value)[1:-1], value.replace("/", "\\/")
