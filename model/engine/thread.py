"""Runs an engine on a thread of the caller's process.

Only that thread touches the engine and the generations, so Ctrl-C in a caller can never leave them half updated.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from model.engine.client import EngineClient, Generation, Measurement, News
from model.engine.completion import Completion
from model.engine.engine import Engine
from model.engine.model_info import ModelInfo
from model.engine.request import Cancel, Request
from model.errors import UserError, first_sentence

IDLE_SECONDS = 1.0
ONLY_CLIENT = 0

Report = Callable[[Generation, News], Any]


class LocalGeneration(Generation):
    """Puts (number, report, whether it is the last) in `inbox`. In place of a report there may be an exception."""

    def __init__(
        self, request: Request, model: ModelInfo, number: int, inbox: SimpleQueue[Any], report: Report, streamed: bool
    ) -> None:
        """`report` makes what the caller gets: from each piece of news if streamed, and otherwise at the end."""
        super().__init__(request, model)
        self.number = number
        self.inbox = inbox
        self.report = report
        self.streamed = streamed
        self.reads_every_token = streamed or self.has_stops
        self.with_news: dict[LocalGeneration, None] = {}  # the thread's own set, once it is submitted

    def notify(self, completion: Completion) -> None:
        if self.reads_every_token or completion.ending:
            self.with_news[self] = None

    def fail(self, error: Exception) -> None:
        self.inbox.put((self.number, error, True))


class EngineThread(EngineClient[LocalGeneration]):
    """Other threads may call `start`, `abandon`, their twins for measurements, and `stop`."""

    def __init__(self, open_engine: Callable[[], Engine]) -> None:
        """Returns once the engine is ready."""
        super().__init__()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()  # a finalizer may safely put to this kind
        self._with_news: dict[LocalGeneration, None] = {}
        self._stopping = False
        self._failure: UserError | None = None
        self._lock = threading.Lock()  # no generation is started between a failure and the end of the thread
        self._opener = [open_engine]  # taken out when it is used, so that it keeps no network alive
        ready: Future[ModelInfo] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="gpt2-engine", daemon=True)
        self._thread.start()
        try:
            self.model = ready.result()
        except BaseException:  # Ctrl-C too
            self.stop(wait=False)
            raise

    def start(self, generation: LocalGeneration) -> None:
        generation.with_news = self._with_news
        self._put_if_running(lambda: self.submit(generation))

    def start_measurement(self, measurement: Measurement) -> None:
        self._put_if_running(lambda: self.measure(measurement))

    def _put_if_running(self, command: Callable[[], None]) -> None:
        with self._lock:
            if self._failure:
                raise self._failure
            if not self._thread.is_alive():
                raise UserError("An LLM cannot be used in a forked process: make a new one there.")
            self._commands.put(command)

    def abandon(self, generation: LocalGeneration) -> None:
        self._commands.put(lambda: self.cancel(generation, generation.completions))

    def abandon_measurement(self, measurement: Measurement) -> None:
        self._commands.put(lambda: self.cancel_measurement(measurement))

    def stop(self, wait: bool = True) -> None:
        self._commands.put(lambda: setattr(self, "_stopping", True))
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def send(self, message: Request | Cancel) -> None:
        if self._failure:
            return
        if isinstance(message, Request):
            self.engine.submit(ONLY_CLIENT, message)
        else:
            self.engine.cancel(ONLY_CLIENT, message.ids)

    def _run(self, ready: Future[ModelInfo]) -> None:
        try:
            self.engine = self._opener.pop()()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(self.engine.model)
        failure = UserError("This LLM is closed: make a new one.")
        try:
            while not self._stopping:
                self._turn()
        except Exception as error:
            failure = UserError(f"The engine has failed ({first_sentence(error)}): make a new LLM.")
            failure.__cause__ = error
        self._fail_all(failure)

    def _turn(self) -> None:
        if not self.engine.busy:
            self._wait_for_command()()
        while not self._commands.empty():
            self._commands.get()()
        if self.engine.busy and not self._stopping:
            for output in self.engine.step().values():
                self.deliver(output)
            self._report_news()

    def _wait_for_command(self) -> Callable[[], None]:
        with suppress(Empty):
            return self._commands.get(timeout=IDLE_SECONDS)
        self.engine.rest()
        return self._commands.get()

    def _report_news(self) -> None:
        for generation in self._with_news:
            news = generation.take_news()
            self.cancel(generation, [completion for completion, _ in news if completion.finish == "stop"])
            is_last = not generation.unfinished
            if news and (generation.streamed or is_last):
                generation.inbox.put((generation.number, generation.report(generation, news), is_last))
        self._with_news.clear()

    def _fail_all(self, failure: UserError) -> None:
        with self._lock:
            self._failure = failure
        while not self._commands.empty():
            self._commands.get()()
        for generation in {*self._with_news, *(generation for generation, _ in self.routes.values())}:
            generation.fail(failure)
        for measurement in self.measurements.values():
            measurement.fail(failure)
        self.routes.clear()
        self.measurements.clear()
        del self.engine
