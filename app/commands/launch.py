"""Runs a server of our own for the length of a `with` block: for `bench`, the benchmarks and the tests."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model.errors import UserError

COMMAND = (sys.executable, "-P", "-m", "gpt2_server")  # -P keeps the working folder off the import path


@dataclass
class Launched:
    url: str
    process: subprocess.Popen[bytes]
    log: Path


@contextlib.contextmanager
def launch(
    *arguments: str, env: Mapping[str, str] | None = None, command: Sequence[str] = COMMAND
) -> Iterator[Launched]:
    """`arguments` are those of `gpt2-server serve`. The port is any free one, unless they name it.

    The server's address is read from its log, so the log level is set here, whatever the environment says.
    """
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        process = subprocess.Popen(
            [*command, "serve", "--port=0", "--log-level=info", *arguments], stderr=output, env=env
        )
        log = Path(output.name)
        try:
            while not (serving := re.search(r"Serving on (http://[^\s\"]+)[\s\"]", log.read_text())):
                if process.poll() is not None:
                    raise UserError(f"The server did not start: {log.read_text().strip()}")
                time.sleep(0.02)
            yield Launched(serving[1], process, log)
        finally:
            process.terminate()
            process.wait()
