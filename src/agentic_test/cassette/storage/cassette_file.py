"""Load and save one cassette file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.options import Options
from agentic_test.cassette.ownership import Owners
from agentic_test.cassette.storage import file_format
from agentic_test.errors import CassetteError, CassetteFormatError
from agentic_test.files import lock_for, save_bytes, shown, stamp_of
from agentic_test.project.run import current_run
from agentic_test.wire.jsontext import to_bytes

if TYPE_CHECKING:
    from agentic_test.cassette.storage.parsed_files import ParsedFile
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
    only at its `fallback` path.

    A transaction gives the file a `draft`, which is read in its place once it exists. While the
    file `is_held`, writing goes there too.
    """

    def __init__(self, path: Path, fallback: Path | None = None, *, is_vcr: bool = False) -> None:
        self.given = self.source = self.target = path
        self.draft: Path | None = None
        self.is_held = False
        # Set for a run that will record again the exchanges whose references lead nowhere.
        self.skips_broken = False
        self.parsed: ParsedFile | None = None
        # Under the setting vcr_marker, recording beside a vcrpy file needs no warning.
        self.is_expected_to_move = is_vcr
        if fallback and fallback.exists() and not path.exists():
            self.source = fallback
        elif is_vcr or str(path).lower().endswith(VCR_SUFFIXES):
            self.target = beside_vcr_file(path)
            self.source = self.target if self.target.exists() else path
        self._stamp_when_read = stamp_of(self.target)
        current_run().part(Owners).note_opened({self.target, self.source})

    @property
    def is_vcr(self) -> bool:
        """Whether the file that is read is vcrpy's."""
        return self.source is not self.target and self.source is self.given

    @property
    def has_draft(self) -> bool:
        """Whether this run has saved a new version that is not yet committed."""
        return self.draft is not None and self.draft.exists()

    @property
    def was_saved_by_another(self) -> bool:
        """Whether the target has been replaced since it was read."""
        return stamp_of(self.target) != self._stamp_when_read

    def note_current_state(self) -> None:
        """Count the target as read now."""
        self._stamp_when_read = stamp_of(self.target)

    def reuse_parsed_file(self) -> None:
        """Use and add to what the run has already parsed and laid out of the file."""
        from agentic_test.cassette.storage.parsed_files import ParsedFiles

        self.parsed = current_run().part(ParsedFiles)[self.target]

    def load(self, options: Options, redactor: Callable[[], "Redactor"]) -> Contents | None:
        """The file's contents, or None if it does not exist. A vcrpy file is redacted now."""
        if self.has_draft:
            return self.read_target()
        if self.parsed and not self.is_vcr:
            with suppress(CassetteFormatError):  # It shares only what is sound.
                return self.parsed.read(self.source, read_bytes)
        if (data := read_bytes(self.source)) is None:
            return None
        if not self.is_vcr:
            return file_format.read(data, self.source, skip_broken=self.skips_broken)
        from agentic_test.cassette.storage import vcr_reader

        return vcr_reader.read(data, shown(self.source), options, redactor())

    def read_target(self) -> Contents | None:
        """What the target holds now, or will hold once its draft is committed."""
        data = (self.draft and read_bytes(self.draft)) or read_bytes(self.target)
        if not data:
            return None
        if self.parsed:
            with suppress(CassetteFormatError):
                return self.parsed.parse(data, self.target)
        return file_format.read(data, self.target, skip_broken=self.skips_broken)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from saving the file during a block."""
        with self._reporting_failure(), lock_for(self.target, digits=2):
            yield

    def write(self, contents: Contents) -> None:
        """Replace the file."""
        from agentic_test.cassette.storage import writing

        if self.parsed:
            self.write_bytes(self.parsed.lay_out(contents))
        else:
            self.write_bytes(to_bytes(writing.write(contents)))

    def write_bytes(self, data: bytes) -> None:
        """Replace the file with the bytes of a cassette."""
        with self._reporting_failure():
            if len(data) > MAX_FILE_SIZE:
                raise OSError(0, f"it would be over the limit of {MAX_FILE_SIZE // 2**20} MB")
            save_bytes(self.draft if self.draft and self.is_held else self.target, data)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CassetteError(
                f"Cannot save the cassette {shown(self.target)}: {error.strerror}. "
                "Any earlier file is as it was."
            ) from error


def read_if_sound(path: Path) -> Contents | None:
    """What a file holds, or None if it is missing or damaged, and so has nothing to lose."""
    with suppress(CassetteError):
        if data := read_bytes(path):
            return file_format.read(data, path)
    return None


def is_complete(path: Path) -> bool:
    """Whether a file holds a whole recording."""
    contents = read_if_sound(path)
    return contents is not None and not contents.incomplete
