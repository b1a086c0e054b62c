"""Logging, as plain lines or as JSON. No record holds a prompt, an output or a key."""

import contextlib
import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime
from queue import SimpleQueue

from app.flags import with_flags

log = logging.getLogger("gpt2")

MOST_WAITING_LINES = 10_000
FLUSH_SECONDS = 1


class LogFormatter(logging.Formatter):
    """Shows the `fields` that were passed as `extra`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = with_flags(super().format(record))
        fields = getattr(record, "fields", {})
        if self.as_json:
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **fields})
        return " ".join([time, record.levelname, message, *(f"{name}={value}" for name, value in fields.items())])


class BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread. While nobody reads that, lines are dropped, and the server goes on.

    It writes to the file descriptor: a thread that was stuck inside `sys.stderr` would hold its lock for ever.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lines: SimpleQueue[str | threading.Event] = SimpleQueue()
        self.dropped = 0
        self.pid = os.getpid()
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() >= MOST_WAITING_LINES:
            self.dropped += 1
            return
        if self.dropped:
            message = f"{self.dropped} lines of this log were dropped, because nobody was reading it."
            self.lines.put(self.format(log.makeRecord(log.name, logging.WARNING, "", 0, message, (), None)))
            self.dropped = 0
        self.lines.put(self.format(record))

    def flush(self) -> None:
        """Waits, but not for long, until all that was logged has been written."""
        if os.getpid() == self.pid:  # a forked child has no copy of the thread
            self.lines.put(written := threading.Event())
            written.wait(FLUSH_SECONDS)

    def _write_lines(self) -> None:
        while True:
            line = self.lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # a closed pipe or a full disk
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]


def configure(log_format: str = "plain", level: str = "warning", background: bool = False) -> None:
    """Libraries get to log only warnings and errors. With `background`, call it again after each fork."""
    handler = BackgroundHandler() if background else logging.StreamHandler()
    handler.setFormatter(LogFormatter(log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
