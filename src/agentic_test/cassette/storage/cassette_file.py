"""Load and save one cassette file."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.options import Options
from agentic_test.cassette.storage import file_format
from agentic_test.errors import CassetteError, CassetteFormatError
from agentic_test.files import save_text, shown
from agentic_test.project import run_stats

if TYPE_CHECKING:
    from agentic_test.redaction.redactor import Redactor

MAX_FILE_SIZE = 2**28
VCR_SUFFIXES = (".yaml", ".yml")


def read_bytes(path: Path) -> bytes | None:
    """The file's bytes, or None if it does not exist."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_SIZE:
                raise CassetteFormatError(
                    f"{shown(path)} is over the limit of {MAX_FILE_SIZE // 2**20} MB for a "
                    "cassette. Split the test, or send smaller files."
                )
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CassetteError(f"Cannot read the cassette {shown(path)}: {error.strerror}.") from None


def beside_vcr_file(path: Path) -> Path:
    """Where we record in place of a vcrpy file, which may itself be JSON."""
    if path.suffix.lower() in VCR_SUFFIXES:
        return path.with_suffix(".json")
    return path.with_name(f"{path.name.removesuffix('.json')}.agentic.json")


class CassetteFile:
    """A cassette's place on disk. It is read from `source` and written to `target`.

    The two differ if the `given` path is a vcrpy file. We never write to such a file: recordings go
    to the `.json` beside it, which is read from then on. They also differ while the cassette exists
    only at an `older` path.
    """

    def __init__(self, path: Path, older: Path | None = None, *, is_vcr: bool = False) -> None:
        self.given = self.source = self.target = path
        # Under the setting vcr_marker, recording beside a vcrpy file needs no warning.
        self.is_expected_to_move = is_vcr
        if older and not path.exists() and older.exists():
            self.source = older
        elif is_vcr or str(path).lower().endswith(VCR_SUFFIXES):
            self.target = beside_vcr_file(path)
            self.source = self.target if self.target.exists() else path
        self._stamp_when_opened = self._stamp()
        for opened in run_stats.opened:
            opened.update(str(file.resolve()) for file in {self.target, self.source})

    @property
    def is_vcr(self) -> bool:
        """Whether the file that is read is vcrpy's."""
        return self.source is not self.target and self.source is self.given

    @property
    def was_saved_by_another(self) -> bool:
        """Whether the target has been replaced since it was opened."""
        return self._stamp() != self._stamp_when_opened

    def note_current_state(self) -> None:
        """Count the target as opened now."""
        self._stamp_when_opened = self._stamp()

    def _stamp(self) -> tuple[int, int, int] | None:
        """A value that changes whenever the target is replaced."""
        try:
            status = os.stat(self.target)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load(self, options: Options, redactor: Callable[[], "Redactor"]) -> Contents | None:
        """The file's contents, or None if it does not exist. A vcrpy file is redacted now."""
        if (data := read_bytes(self.source)) is None:
            return None
        if not self.is_vcr:
            return file_format.read(data, self.source)
        from agentic_test.cassette.storage import vcr_reader

        return vcr_reader.read(data, shown(self.source), options, redactor())

    def save(self, contents: Contents, merge: Callable[[Contents], Contents]) -> None:
        """Replace the file. If someone else saved it since it was opened, save `merge(theirs)`."""

        def merged() -> Contents:
            return (
                merge(theirs)
                if self.was_saved_by_another and (theirs := self.read_target())
                else contents
            )

        self.rewrite(merged)

    def replace(self, contents: Contents) -> None:
        """Replace a file that is never merged with another's, and so needs no lock."""
        with self._saving():
            self._write(contents)

    def read_target(self) -> Contents | None:
        """What the target holds now."""
        data = read_bytes(self.target)
        return file_format.read(data, self.target) if data else None

    def lock(self, digits: int) -> AbstractContextManager[object]:
        """A lock between processes. Files whose hashes start with the same `digits` share it."""
        from filelock import FileLock

        # The lock file is in the temporary folder, so that none is left among the cassettes.
        name = hashlib.sha256(bytes(self.target.resolve())).hexdigest()[:digits]
        path = Path(tempfile.gettempdir(), f"agentic-test-{_user()}-{name}.lock")
        return FileLock(path, thread_local=False)

    def rewrite(
        self, new_contents: Callable[[], Contents | None], *, compact_vectors: bool = False
    ) -> None:
        """Under a lock, replace the file with what the function returns, unless that is None."""
        with self._saving(), self.lock(digits=2):
            if (contents := new_contents()) is not None:
                self._write(contents, compact_vectors=compact_vectors)

    def _write(self, contents: Contents, *, compact_vectors: bool = False) -> None:
        text = file_format.write(contents, compact_vectors=compact_vectors)
        if len(text) > MAX_FILE_SIZE:
            raise OSError(0, f"it would be over the limit of {MAX_FILE_SIZE // 2**20} MB")
        save_text(self.target, text)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CassetteError(
                f"Cannot save the cassette {shown(self.target)}: {error.strerror}. "
                "Any earlier file is as it was."
            ) from error


def _user() -> str:
    return hashlib.sha256(bytes(Path("~").expanduser())).hexdigest()[:8]
