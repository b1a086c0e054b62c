"""Where a job's results go. A file has a hidden companion, which says whose it is and how much of it is on disk."""

import fcntl
import os
import sys
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from model.errors import UserError
from model.files import write_json, writing

SAVE_SECONDS = 1.0
_READ_BYTES = 1 << 20


class Fingerprint(Struct, frozen=True):
    """Digests of all that decides an output's bytes."""

    input: str
    model: str
    settings: str


class Progress(Struct, frozen=True):
    records: int = 0
    errors: int = 0
    size: int = 0  # of the output so far, in bytes
    checksum: int = 0  # their CRC-32

    def after(self, data: bytes, records: int, errors: int) -> "Progress":
        checksum = zlib.crc32(data, self.checksum)
        return Progress(self.records + records, self.errors + errors, self.size + len(data), checksum)


class _State(Struct, frozen=True):
    fingerprint: Fingerprint
    progress: Progress


class Output:
    """Standard output, where there is nothing to go on with."""

    progress = Progress()

    def write(self, data: bytes, records: int = 0, errors: int = 0) -> None:
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # as from `head`. The command line ends quietly
            raise
        except OSError as error:
            raise UserError(f"Standard output cannot be written ({error.strerror}): make room.") from error
        self.progress = self.progress.after(data, records, errors)

    def save(self) -> None:
        """Makes sure that all that was written is kept."""


class OutputFile(Output):
    """Goes on with the file if it is this job's, and refuses any other that holds something."""

    def __init__(self, path: Path, fingerprint: Fingerprint, total: int, cleanup: ExitStack) -> None:
        """`total` is the number of records in the whole job."""
        self.path = path
        self.state_path = path.with_name(f".{path.name}.progress")
        self.state = _State(fingerprint, Progress())
        with writing(path):
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is not a file: choose another `out`.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = cleanup.enter_context(path.open("a+b", buffering=0))
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another job is writing {path}: wait for it, or choose another `out`.") from None
            if size := os.fstat(self.file.fileno()).st_size:
                self.progress = self._saved_progress(size, total)
            if size > self.progress.size:  # what was written after the last save, perhaps half of a record
                self.file.truncate(self.progress.size)
        self.save()

    def _saved_progress(self, size: int, total: int) -> Progress:
        advice = "and nothing is overwritten: delete it, or choose another `out`."
        try:
            saved = msgspec.json.decode(self.state_path.read_bytes(), type=_State)
        except (FileNotFoundError, msgspec.DecodeError):
            raise UserError(f"{self.path} is already there, {advice}") from None
        for name, other in (("input", "another input"), ("model", "another model"), ("settings", "other settings")):
            if getattr(saved.fingerprint, name) != getattr(self.state.fingerprint, name):
                raise UserError(f"{self.path} holds the output of {other}, {advice}")
        progress = saved.progress
        was_added_to = size > progress.size and progress.records == total
        if size < progress.size or was_added_to or self._checksum(progress.size) != progress.checksum:
            raise UserError(f"{self.path} has been changed since this job wrote it, {advice}")
        return progress

    def _checksum(self, size: int) -> int:
        checksum = 0
        for offset in range(0, size, _READ_BYTES):
            checksum = zlib.crc32(os.pread(self.file.fileno(), min(_READ_BYTES, size - offset), offset), checksum)
        return checksum

    def write(self, data: bytes, records: int = 0, errors: int = 0) -> None:
        with writing(self.path):
            rest = memoryview(data)
            while rest:
                rest = rest[self.file.write(rest) :]
        self.progress = self.progress.after(data, records, errors)
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """The state never speaks of bytes that a power cut could still lose."""
        with writing(self.path):
            os.fsync(self.file.fileno())
        write_json(self.state_path, replace(self.state, progress=self.progress))
        self._saved_at = time.monotonic()
