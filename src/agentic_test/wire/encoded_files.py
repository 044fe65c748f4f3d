"""An image or another file inside JSON: a `data:` URL, or bare Base64 in either alphabet."""

import base64
import hashlib
import re
from typing import NamedTuple

_PREFIX = r"data:([\w.+/-]*)(?:;[\w.+-]+=[\w.+-]+)*;base64,"
DATA_URL = re.compile(rf"{_PREFIX}[\w+/=-]*", re.ASCII)
_START = re.compile(rf"({_PREFIX})?[\w+/-]{{4}}", re.ASCII)


class EncodedFile(NamedTuple):
    """A file's content, and how it is spelled. `prefix` is the start of its data URL, if any."""

    data: bytes
    prefix: str = ""
    is_url_safe: bool = False

    @property
    def text(self) -> str:
        """The file as JSON has it."""
        encode = base64.urlsafe_b64encode if self.is_url_safe else base64.b64encode
        return self.prefix + encode(self.data).decode()

    @property
    def digest(self) -> str:
        """A short hash of its content."""
        return hashlib.sha256(self.data).hexdigest()[:16]

    @property
    def summary(self) -> str:
        """A few words that stand for it in a message."""
        kind = re.split("[:;]", self.prefix)[1] if self.prefix else "Base64"
        return f"({kind}, {len(self.data):,} bytes, SHA-256 {self.digest})"


def encoded_file(text: str) -> EncodedFile | None:
    """The file that a whole text spells, or None. Its `text` may differ in the padding."""
    if not (start := _START.match(text)):
        return None
    prefix = start[1] or ""
    content = text[len(prefix) :].rstrip("=")
    is_url_safe = "-" in content or "_" in content
    try:
        data = base64.b64decode(
            content + "=" * (-len(content) % 4), b"-_" if is_url_safe else None, validate=True
        )
    except ValueError:
        return None
    return EncodedFile(data, prefix, is_url_safe)
