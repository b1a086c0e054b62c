"""The supervisor's child processes: starting one, and telling whether it still makes progress."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable

from app import logs
from app.logs import log
from app.settings import ServerSettings
from model.errors import UserError

FORK = multiprocessing.get_context("fork")
POLL_SECONDS = 0.1
EXPLAINED = 3  # the exit status of a child that has logged why it cannot go on


class Heartbeat:
    """Watches a counter that a child raises as long as its loop turns."""

    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read
        self.count = read()
        self.has_begun = False  # before its first beat a child is loading, which may take any time
        self.silent_seconds = 0.0
        self.looked_at = time.monotonic()

    def silence(self) -> float:
        """Seconds since the last beat. Only time spent watching counts, so a server that was suspended can carry on."""
        now = time.monotonic()
        if (count := self.read()) != self.count:
            self.count = count
            self.has_begun = True
            self.silent_seconds = 0
        elif self.has_begun:
            self.silent_seconds += min(now - self.looked_at, 2 * POLL_SECONDS)
        self.looked_at = now
        return self.silent_seconds


class Child:
    def __init__(
        self, name: str, body: Callable[[], None], settings: ServerSettings, beats: Callable[[], float]
    ) -> None:
        self.heartbeat = Heartbeat(beats)
        self.started_at = time.monotonic()
        self.process = FORK.Process(target=_run, args=(name, body, settings), name=name)
        self.process.start()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _run(name: str, body: Callable[[], None], settings: ServerSettings) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C reaches every process, and is the parent's business
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    logs.configure(settings.log_format, settings.log_level, background=True)
    status = EXPLAINED
    try:
        body()
        status = 0
    except UserError as error:
        log.error("%s", error)
    except Exception:
        log.exception("The %s failed.", name)
    logging.shutdown()
    os._exit(status)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
