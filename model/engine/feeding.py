"""Keeps the library's engine full from a stream of work of any length, in memory that does not grow with it.

A `UserError` may stand in the place of any item. It comes out in that place, and so does the failure of one item.
Closing one of these generators cancels whatever it has started.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

from model.engine.client import Measurement
from model.engine.request import Measure, Prompt, Request
from model.engine.results import Result, result_of
from model.engine.tasks import MeasureTask, Outcome, request_for
from model.engine.thread import EngineThread, LocalGeneration, Report
from model.errors import NotFiniteError, ParameterError, UserError

BATCHES_AHEAD = 2  # the engine holds this many batches of generations at a time
MOST_OVERTAKING = 64  # batches that may be started behind the oldest generation, to wait for it when they finish
CHUNKS_AHEAD = 3  # the engine holds this many requests of windows at a time
CHUNK_TOKENS_A_SLOT = 64  # with the default sizes, a chunk is 8 to 20 steps


def run_generations(
    thread: EngineThread, requests: Iterable[Request | UserError], report: Report, streamed: bool = False
) -> Generator[tuple[int, Any], None, None]:
    """Yields each report as it comes, with its request's number."""
    inbox: SimpleQueue[tuple[int, Any, bool]] = SimpleQueue()
    running: dict[int, LocalGeneration] = {}  # the oldest first
    numbered = enumerate(requests)
    number = -1  # the latest that was taken
    room = BATCHES_AHEAD * thread.model.max_batch  # in sequences
    furthest_ahead = MOST_OVERTAKING * max(thread.model.max_batch, 64)
    try:
        while True:
            while room > 0 and number - next(iter(running), number) < furthest_ahead:
                if (following := next(numbered, None)) is None:
                    break
                number, request = following
                if isinstance(request, UserError):
                    yield number, request
                    continue
                running[number] = LocalGeneration(request, thread.model, number, inbox, report, streamed)
                thread.start(running[number])
                room -= request.width
            if not running:
                return
            whose, reported, is_last = inbox.get()
            has_failed = isinstance(reported, NotFiniteError | ParameterError)
            if isinstance(reported, Exception) and not has_failed:  # the engine itself has stopped
                raise reported
            if whose not in running:  # a further sample of a request that has failed
                continue
            if has_failed:
                thread.abandon(running[whose])
            if is_last:
                room += running.pop(whose).request.width
            yield whose, reported
    finally:
        for generation in running.values():
            thread.abandon(generation)


def generate_in_order(
    thread: EngineThread, requests: Iterable[Request | UserError]
) -> Generator[Result | UserError, None, None]:
    reports = run_generations(thread, requests, lambda generation, _: result_of(generation))
    early: dict[int, Result | UserError] = {}
    try:
        for wanted in itertools.count():
            while wanted not in early:
                if (report := next(reports, None)) is None:
                    return
                early[report[0]] = report[1]
            yield early.pop(wanted)
    finally:
        reports.close()


class _Chunk(NamedTuple):
    """The windows of one request. A long text's may be spread over many chunks."""

    windows: list[Prompt]
    # The tasks that end here, and after how many of the windows.
    finished: list[tuple[MeasureTask[Any] | UserError, int]]


def _chunks(tasks: Iterable[MeasureTask[Any] | UserError], max_batch: int) -> Iterator[_Chunk]:
    """The first chunks are small. Results then start early, and the chunks in the engine never all end at once."""
    most_tokens = CHUNK_TOKENS_A_SLOT * max(max_batch, 16)
    room = size = most_tokens // 2**CHUNKS_AHEAD
    chunk = _Chunk([], [])
    context: list[int] = []
    for task in tasks:
        for window in itertools.chain(() if isinstance(task, UserError) else task.windows(), [None]):
            if room <= 0:
                yield chunk
                chunk = _Chunk([], [])
                room = size = min(2 * size, most_tokens)
            if window is None:
                chunk.finished.append((task, len(chunk.windows)))
                room -= 1
                continue
            chunk.windows.append(window)
            is_shared = window.tokens[: window.score_from] == context
            context = window.tokens[: window.score_from]
            room -= len(window.tokens) - is_shared * (len(context) * 63 // 64)  # a shared one costs only its memory
    yield chunk


def run_tasks(
    thread: EngineThread,
    tasks: Iterable[MeasureTask[Outcome] | UserError],
    measure: Measure,
    on_window: Callable[[bytes], object] | None = None,
) -> Generator[Outcome | UserError, None, None]:
    """Yields each task's outcome, in order. `on_window` hears of each window's result."""
    chunks = _chunks(tasks, thread.model.max_batch)
    running: deque[tuple[_Chunk, Measurement]] = deque()
    results: list[bytes] = []  # of the task that is next to finish

    def start_chunks() -> None:
        for chunk in itertools.islice(chunks, CHUNKS_AHEAD - len(running)):
            measurement = Measurement(request_for(chunk.windows, measure))
            running.append((chunk, measurement))
            thread.start_measurement(measurement)

    try:
        start_chunks()
        while running:
            chunk, measurement = running[0]
            measured = measurement.done.result()
            running.popleft()
            start_chunks()
            if on_window:
                for result in measured:
                    on_window(result)
            taken = 0
            for task, end in chunk.finished:
                yield _finish(task, results + measured[taken:end])
                results = []
                taken = end
            results += measured[taken:]
    finally:
        for _, measurement in running:
            thread.abandon_measurement(measurement)


def _finish(task: MeasureTask[Outcome] | UserError, results: list[bytes]) -> Outcome | UserError:
    try:
        return task if isinstance(task, UserError) else task.finish(results)
    except NotFiniteError as error:
        return error
