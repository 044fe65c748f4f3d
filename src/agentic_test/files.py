"""Read, name and save files safely."""

import hashlib
import json
import os
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_][a-z0-9_-]{0,59}")
_PAUSES_ON_WINDOWS = (0.01, 0.05, 0.2, 0.5, 1.0)
STATE_FOLDER = ".agentic-test"

Stamp = tuple[int, int, int] | None

# Wraps the wait for the disk, which takes milliseconds. An eval run does other work meanwhile.
while_syncing: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar(
    "agentic_test_while_syncing", default=nullcontext
)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """The text of a JSON or YAML file in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    return data.decode(json.detect_encoding(data), errors)


def safe_name(text: str) -> str:
    """A short file name that is unique to this text, even where the file system ignores case."""
    if _PLAIN_NAME.fullmatch(text):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", text)[:50].strip("-")
    # A plain name has no dot, so it cannot collide with this one.
    return f"{readable or 'x'}_.{digest}" if len(readable) < 5 else f"{readable}.{digest}"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make an OSError name this file. Otherwise it would name no file, or the temporary one."""
    try:
        yield
    except OSError as error:
        error.filename = shown(path)
        raise


def save_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader or a crash sees the old text or the new."""
    # A lone surrogate becomes \udxxx, which JSON reads back as itself.
    save_bytes(path, text.encode(errors="backslashreplace"))


def save_bytes(path: Path, data: bytes) -> None:
    """Like `save_text`."""
    target = os.path.realpath(path) if os.path.islink(path) else os.fspath(path.absolute())
    with writing_to(path):
        _replace(target, data)


def _replace(path: str, data: bytes) -> None:
    """It uses few system calls, because a run saves thousands of takes beside a busy event loop."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with _created(draft) as file:
            file.write(data)
            file.flush()
            with while_syncing.get()():
                os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        _move_into_place(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _created(path: str) -> BinaryIO:
    """A new file to write to, in a folder that is made if it is missing."""
    try:
        return open(path, "wb")
    except (FileNotFoundError, NotADirectoryError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb")


def _move_into_place(draft: str, path: str) -> None:
    """Windows cannot replace a file while another process reads it, which is soon over."""
    for pause in _PAUSES_ON_WINDOWS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(draft, path)
        threading.Event().wait(pause)  # A FakeClock would skip time.sleep.
    return os.replace(draft, path)


def relative(path: Path, start: Path) -> str:
    """The path from `start`, with forward slashes. On Windows, another drive has no such path."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def shown(path: Path) -> str:
    """The path as a person in the working directory would type it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def is_installed(file: object) -> bool:
    """Whether a path lies in a folder of installed packages."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(str(file)).parts)


def digest_of(*names: object) -> str:
    """A short hash of some paths or texts, for the name of a file in the state folder."""
    text = "\0".join(map(str, names))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def lock_for(path: Path, digits: int = 16) -> AbstractContextManager[object]:
    """A lock between processes. Paths whose hashes start with the same `digits` share it."""
    from filelock import FileLock

    # The lock file is in the temporary folder, so that none is left among the cassettes.
    user, name = digest_of(Path("~").expanduser())[:8], digest_of(path.resolve())[:digits]
    lock_file = Path(tempfile.gettempdir(), f"agentic-test-{user}-{name}.lock")
    return FileLock(lock_file, thread_local=False)


def stamp_of(path: Path) -> Stamp:
    """A value that changes whenever the file is replaced. It is None if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def files_under(paths: Iterable[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    """The given files, and the files with these suffixes in the given folders."""
    for path in paths:
        if not path.is_dir():
            yield path
        for parent, names in project_folders(str(path)):
            yield from (Path(parent, n) for n in sorted(names) if n.lower().endswith(suffixes))


def project_folders(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names, without hidden folders and installed packages."""
    # Every pytest run in CI does this, and os.path is several times quicker than pathlib.
    for folder, subfolders, names in os.walk(top):
        if folder != top and "pyvenv.cfg" in names:
            subfolders.clear()
            continue
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n != "node_modules")
        yield folder, names


def state_folder(root: Path) -> Path:
    """The project's `.agentic-test/` folder. It holds a `.gitignore` that excludes it."""
    folder = root / STATE_FOLDER
    if not (folder / ".gitignore").exists():
        save_text(folder / ".gitignore", "*\n")
    return folder
