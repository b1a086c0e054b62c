"""The parent of the engine and the HTTP workers. It imports neither PyTorch nor FastAPI, so the two load side by side.

It replaces a worker that dies or hangs. If the engine does, or a worker keeps dying, it ends everything with a non-zero
status, for Docker, Kubernetes or systemd to start the server afresh.
"""

import errno
import signal
import socket
import sys
import time
from collections import Counter
from multiprocessing.connection import wait

from app import logs
from app.api import metrics
from app.api.access import check_access_settings
from app.logs import log
from app.server.children import EXPLAINED, FORK, POLL_SECONDS, Child
from app.server.served_models import open_engines, parse_models
from app.settings import ServerSettings
from model.engine.config import DEFAULT_SIZES, EngineConfig
from model.engine.stats import CURRENT_STEP, HEARTBEAT
from model.errors import UserError

CUDA_WORKERS = 4
# A worker that dies this many times in a row, each time within this many seconds of its start, ends the server.
MOST_CRASHES = 5
CRASH_SECONDS = 10
EXIT_SECONDS = 3  # for the workers to exit, after the grace period


def bind(settings: ServerSettings) -> socket.socket:
    """The workers start listening when they are ready. Until then a load balancer is refused, and goes elsewhere."""
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        advice = "stop what is using it, or choose another --port" if is_taken else "check --host and --port"
        raise UserError(
            f"Cannot listen on {settings.host} port {settings.port} ({error.strerror}): {advice}."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a deadline on every write, at no cost: Linux drops a stalled reader
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * settings.client_timeout))
    return listener


class Supervisor:
    engine: Child

    def __init__(self, settings: ServerSettings, config: EngineConfig) -> None:
        self.settings = settings
        self.config = config
        models = parse_models(settings, config)
        self.listener = bind(settings)
        self.engine_end, self.workers_end = socket.socketpair(type=socket.SOCK_DGRAM)  # workers join through it
        self.stats = metrics.ServerStats(settings.workers or CUDA_WORKERS, len(models))
        self.on_cuda = FORK.RawValue("b", False)  # set by the engine, once it knows
        self.workers: dict[int, Child] = {}
        self.crashes: Counter[int] = Counter()  # by worker
        self.signals = 0

    def run(self) -> int:
        """Serves until a signal or a fault. Returns the exit status."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)
        self.engine = Child("engine", self.run_engine, self.settings, lambda: self.stats.engines[0].value(HEARTBEAT))
        try:
            healthy = True
            while healthy and not self.signals:
                healthy = self.watch_engine() and self.watch_workers()
                wait([self.engine.process.sentinel], POLL_SECONDS)
            return 0 if self.drain(healthy) else 1
        finally:
            for child in (self.engine, *self.workers.values()):
                child.kill()

    def _note_signal(self, *_: object) -> None:
        self.signals += 1

    def run_engine(self) -> None:
        from app.server.engine_process import EngineServer

        self.listener.close()
        engines = open_engines(self.settings, self.config, self.stats.engines)
        self.on_cuda.value = any(engine.model.device == "cuda" for engine in engines)
        EngineServer(engines, self.engine_end, self.settings.max_queue).run()

    def watch_engine(self) -> bool:
        """False, with the reason logged, if the engine has died or hung."""
        if (status := self.engine.process.exitcode) is not None:
            if status != EXPLAINED:
                hint = ": if memory ran out, lower --cache-tokens" if status == -signal.SIGKILL else ""
                log.error("The engine died with status %d%s.", status, hint)
            return False
        # A step that is larger than usual gets more time in proportion.
        usual_step = DEFAULT_SIZES["cuda" if self.on_cuda.value else "cpu"].step_tokens
        step = max(stats.value(CURRENT_STEP) for stats in self.stats.engines)
        timeout = self.settings.engine_timeout * max(1, step / usual_step)
        if self.engine.heartbeat.silence() > timeout:
            log.error("The engine has hung: it was silent for %.0f seconds.", timeout)
            self.engine.kill()
            return False
        return True

    def watch_workers(self) -> bool:
        """Starts and replaces workers. False, with the reason logged, if one of them cannot be kept running."""
        wanted = self.settings.workers or (CUDA_WORKERS if self.on_cuda.value else 1)
        self.stats.supervisor.set(metrics.WORKERS, wanted)
        for number in range(wanted):
            if worker := self.workers.get(number):
                if worker.heartbeat.silence() > max(self.settings.engine_timeout, self.settings.client_timeout):
                    log.warning("An HTTP worker has hung.")
                    worker.kill()
                if worker.process.exitcode is None:
                    continue
                if not self._may_replace(number, worker):
                    return False
            self._start_worker(number)
        return True

    def _may_replace(self, number: int, worker: Child) -> bool:
        status = worker.process.exitcode
        if status == EXPLAINED:
            return False
        if status == 0:  # it has lost the engine, which is probably on its way out
            self.engine.process.join(EXIT_SECONDS)
            if not self.watch_engine():
                return False
        died_young = time.monotonic() - worker.started_at < CRASH_SECONDS
        self.crashes[number] = self.crashes[number] + 1 if died_young else 0
        if self.crashes[number] >= MOST_CRASHES:
            log.error("An HTTP worker keeps dying, now with status %d: %d times in a row.", status, MOST_CRASHES)
            return False
        log.warning("An HTTP worker died with status %d; starting another.", status)
        self.stats.supervisor.add(metrics.WORKER_RESTARTS)
        return True

    def _start_worker(self, number: int) -> None:
        def run() -> None:
            from app.server.worker import run_worker

            run_worker(self.settings, self.listener, self.workers_end, self.stats, number)

        stats = self.stats.workers[number]
        stats.set(metrics.RESERVED_BYTES, 0)  # what the one before it held
        self.workers[number] = Child("HTTP worker", run, self.settings, lambda: stats.value(metrics.WORKER_HEARTBEAT))

    def drain(self, healthy: bool) -> bool:
        """Lets the workers finish their requests, unless a second signal comes. Returns whether all stayed healthy."""
        if not self.stats.engines[0].value(HEARTBEAT):  # nothing was served yet
            return healthy
        log.info("Shutting down.")
        deadline = time.monotonic() + self.settings.grace_seconds + EXIT_SECONDS
        while self.signals < 2 and time.monotonic() < deadline:
            alive = [worker.process for worker in self.workers.values() if worker.process.is_alive()]
            if not alive:
                break
            for process in alive:  # at every poll, for one that was still starting
                process.terminate()
            wait([process.sentinel for process in alive], POLL_SECONDS)
            healthy = healthy and self.watch_engine()
        return healthy


def serve(settings: ServerSettings, config: EngineConfig) -> None:
    check_access_settings(settings)
    logs.configure(settings.log_format, settings.log_level, background=True)
    sys.exit(Supervisor(settings, config).run())
