"""The library's progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

PATIENCE_SECONDS = 1


@contextmanager
def progress_bar(total: int, unit: str, shown: bool | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the bar. By default it shows in a terminal or a notebook, after a second."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if shown is None else shown):
        yield lambda count: None
        return
    with tqdm(total=total, unit=unit, delay=0 if shown else PATIENCE_SECONDS, smoothing=0) as bar:
        yield bar.update
