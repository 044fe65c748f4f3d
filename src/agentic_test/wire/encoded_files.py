"""An image or another file inside JSON: a `data:` URL, or bare Base64 in either alphabet."""

import base64
import codecs
import hashlib
import re
from typing import NamedTuple

_PREFIX = r"data:([\w.+/-]*)(?:;[\w.+-]+=[\w.+-]+)*;base64,"
DATA_URL = re.compile(rf"{_PREFIX}[\w+/=-]*", re.ASCII)
_START = re.compile(rf"({_PREFIX})?[\w+/-]{{4}}", re.ASCII)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")
_SAMPLE = 8192
# A mark of UTF-32 starts like one of UTF-16, so it comes first.
_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def text_encodings(data: bytes) -> list[tuple[str, str]]:
    """Each encoding that a text file may have, with its handler of errors. A binary one has none.

    What is not valid UTF-8 may be damaged UTF-8, or in the encoding that Excel writes. Either
    reading shows the ASCII in a file of another code page.
    """
    for mark, encoding in _BY_MARK.items():
        if data.startswith(mark):
            return [(encoding, "replace")]
    if b"\0" in data:
        return []
    try:
        data.decode()
    except UnicodeDecodeError:
        sample = data[:_SAMPLE]
        if len(_CONTROL.findall(sample)) > 2 + len(sample) // 50:  # Random bytes have 10%.
            return []
        return [("utf-8", "surrogateescape"), ("cp1252", "surrogateescape")]
    return [("utf-8", "surrogateescape")]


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
    def media_type(self) -> str:
        """The type that its data URL gives, if any."""
        return re.split("[:;]", self.prefix)[1] if self.prefix else ""

    @property
    def summary(self) -> str:
        """A few words that stand for it in a message."""
        kind = self.media_type or "Base64"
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
