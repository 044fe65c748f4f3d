"""Read the images and other files that a message holds."""

import base64
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from agentic_test.files import shown
from agentic_test.project.settings import find_project

MAX_SIZE = 20 * 2**20

# A media type goes into requests, and so into takes. `mimetypes` differs between machines.
_BY_CONTENT = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"BM....\0\0\0\0": "image/bmp",
    rb"II\*\0|MM\0\*": "image/tiff",
    rb"....ftypavi[fs]": "image/avif",
    rb"....ftyphei[cx]": "image/heic",
    rb"%PDF-": "application/pdf",
    rb"RIFF....WAVE": "audio/wav",
}
_OFFICE = "application/vnd.openxmlformats-officedocument"
_BY_SUFFIX = {
    ".csv": "text/csv",
    ".htm": "text/html",
    ".html": "text/html",
    ".md": "text/markdown",
    ".json": "application/json",
    ".xml": "application/xml",
    ".svg": "image/svg+xml",
    ".doc": "application/msword",
    ".xls": "application/vnd.ms-excel",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".flac": "audio/flac",
    ".mp3": "audio/mpeg",
    ".ogg": "audio/ogg",
    ".mov": "video/quicktime",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}
_URL = re.compile(r"[a-z][a-z\d+.-]+://|data:", re.I)


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Attachment:
    """An image or another file in a message. `name` is the file's name, without its folder.

    `path` is where it was read, if it was.
    """

    name: str
    media_type: str
    data: bytes = field(repr=False)
    path: Path | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Attachment":
        """The file at a path. Raises ValueError."""
        try:
            return _read(Path(path))
        except OSError as error:
            raise ValueError(f"cannot read {shown(Path(path))}: {error.strerror}.") from None

    @property
    def is_image(self) -> bool:
        """Whether it is an image."""
        return self.media_type.startswith("image/")

    @property
    def base64(self) -> str:
        """Its content in Base64."""
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """Its content as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"


# Thousands of a dataset's rows may name one file.
_in_use: WeakValueDictionary[tuple[Path, bytes], Attachment] = WeakValueDictionary()


def _media_type(data: bytes, suffix: str) -> str:
    for start, media_type in _BY_CONTENT.items():
        if re.match(start, data, re.S):
            return media_type
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    try:
        data.decode()
    except UnicodeDecodeError:
        return "application/octet-stream"
    return "text/plain"


def suffix_for(data: bytes, media_type: str) -> str:
    """The suffix with which `Attachment.read` gives a content this type, as far as it can."""
    for suffix, known in _BY_SUFFIX.items():
        if known == media_type:
            return suffix
    found = _media_type(data, "")
    if found in _BY_CONTENT.values():
        return "." + found.partition("/")[2]
    return ".txt" if found == "text/plain" else ".bin"


def _read(path: Path) -> Attachment:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ValueError(f"{shown(path)} is a folder. Name each file in it.")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{shown(path)} is not an ordinary file.")
    if status.st_size > MAX_SIZE:
        raise ValueError(
            f"{shown(path)} is over the limit of {MAX_SIZE // 2**20} MB. Make it smaller."
        )
    if not (data := path.read_bytes()):
        raise ValueError(f"{shown(path)} is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{shown(path)} is a Git LFS pointer. Run `git lfs pull`, or in a workflow give "
            "actions/checkout `lfs: true`."
        )
    path = Path(os.path.abspath(path))
    attachment = Attachment(path.name, _media_type(data, path.suffix.lower()), data, path)
    return _in_use.setdefault((path, data), attachment)


def path_in_project(written: str, folder: Path) -> Path:
    """The path that a text names, from a folder. Raises ValueError.

    A text may come from a dataset that someone else wrote, and its file goes to a model and into a
    take. So it must lead, after any links, to a file of the project that is not hidden.
    """
    if _URL.match(written):
        raise ValueError(
            f'"{written[:60]}" is a URL. Save the file in the project, and give its path.'
        )
    if not written.strip() or not written.isprintable():
        raise ValueError(f"{written[:60]!r} is not the path of a file.")
    path = folder / written.replace("\\", "/")  # A dataset may have been made on Windows.
    real = Path(os.path.realpath(path))
    roots = [find_project(start).root.resolve() for start in (folder, None)]
    inside = [real.relative_to(root) for root in roots if real.is_relative_to(root)]
    if written.startswith("~") or not inside:
        raise ValueError(f'"{written}" is outside the project. Copy the file into the project.')
    if all(any(part.startswith(".") for part in one.parts) for one in inside):
        raise ValueError(
            f'"{written}" is a hidden file or in a hidden folder, where secrets are kept. If you '
            "mean to send it, copy it to a name that does not start with a dot."
        )
    return path
