"""Runs a job from its input to its output, and says how it went."""

import hashlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from app.jobs.formats import Format, check_name, choose_format
from app.jobs.job import Job
from app.jobs.output import Fingerprint, Output, OutputFile
from app.jobs.source import Record, RecordSource
from app.settings import JobSettings
from model import LLM
from model.checkpoints import Checkpoint, open_checkpoint
from model.engine.config import EngineConfig
from model.errors import UserError

HAD_BAD_RECORDS = 3  # the exit status. 1 is for a job that stopped, and 2 for a wrong command line
INTERRUPTED = 130
LOG_SECONDS = 10  # between lines of progress, where there is no terminal for a bar


def run_job(job: Job[Any], settings: JobSettings, config: EngineConfig, out: Path | None) -> None:
    if out is not None:
        check_name(out)
        if settings.file.is_dir() and out.resolve().is_relative_to(settings.file.resolve()):
            raise UserError(f"{out} would become part of the input: choose an `out` outside {settings.file}.")
    with ExitStack() as cleanup:
        source = RecordSource(settings.file, settings.column, job.usual_column, cleanup)
        job.check(source)
        to_terminal = out is None and sys.stdout.isatty()
        format = choose_format(out, job, source, to_terminal)
        checkpoint = open_checkpoint(settings.model, config.heads, settings.tokenizer, settings.revision)
        llm = cleanup.enter_context(LLM(checkpoint, **config.given()))
        waiting: deque[Record] = deque()  # the records that have been started, and not yet written
        output = Output()

        def records() -> Iterator[Record]:
            for record in islice(source.records(), output.progress.records, None):
                waiting.append(record)
                yield record

        outcomes = cleanup.enter_context(closing(job.run(llm, records())))  # which reads nothing yet
        if out is not None:
            output = OutputFile(out, _fingerprint(job, source, checkpoint, config, llm), source.count, cleanup)
        del checkpoint
        if 0 < output.progress.records < source.count:
            _say(f"Going on after record {output.progress.records:,} of {source.count:,}.")
        try:
            with _showing_progress(output.progress.records, source.count, is_shown=not to_terminal) as advance:
                _write_all(((waiting.popleft(), outcome) for outcome in outcomes), format, output, advance)
        except (UserError, KeyboardInterrupt) as error:
            with suppress(UserError):  # on a full disk, the save before this one stands
                output.save()
            advice = " Run the same command to go on." if out else ""
            if isinstance(error, UserError):
                raise UserError(f"{error}{advice}") from error
            _say(f"Stopped after {output.progress.records:,} of {source.count:,} records.{advice}")
            sys.exit(INTERRUPTED)
    if output.progress.records < source.count:
        raise UserError(f"{settings.file} was changed while it was being read: run the job again.")
    errors = output.progress.errors
    where = f" in {out}" if out else ""
    _say(f"{_counted(source.count, 'record')}{where}, {_counted(errors, 'error')}.")
    if errors:
        sys.exit(HAD_BAD_RECORDS)


def _write_all(
    results: Iterator[tuple[Record, Any]], format: Format, output: Output, advance: Callable[[], object]
) -> None:
    if not output.progress.size:
        output.write(format.header)
    for record, outcome in results:
        data = format.encode(output.progress.records, record, outcome)
        output.write(data, records=1, errors=isinstance(outcome, UserError))
        advance()
    output.write(format.ending())
    output.save()


def _say(message: str) -> None:
    with suppress(OSError):  # a log that cannot be written is no reason to stop
        print(message, file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _fingerprint(
    job: Job[Any], source: RecordSource, checkpoint: Checkpoint, config: EngineConfig, llm: LLM
) -> Fingerprint:
    """The sizes of the batch and the number of threads change no result, so a job may go on with others."""
    numerics = (version("gpt2-server"), llm.info.device, config.plain, config.weights)
    settings = msgspec.msgpack.encode((type(job).__name__, repr(sorted(job.settings.items())), numerics))
    return Fingerprint(source.digest, _model_digest(checkpoint), hashlib.sha256(settings).hexdigest())


def _model_digest(checkpoint: Checkpoint) -> str:
    """Of what it holds, so that a folder which was trained further is another model, and one that was moved is not."""
    described = (checkpoint.network.config, checkpoint.vocabulary, checkpoint.end_ids, checkpoint.sampling_defaults)
    digest = hashlib.sha256(msgspec.msgpack.encode(described, order="sorted"))
    for weight in checkpoint.network.parameters():
        is_transposed = weight.ndim == 2 and weight.T.is_contiguous()  # it is then read as it lies, without a copy
        digest.update((weight.T if is_transposed else weight.contiguous()).detach().numpy().data)
    return digest.hexdigest()


@contextmanager
def _showing_progress(done: int, total: int, is_shown: bool) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each record."""
    if sys.stderr.isatty():
        with tqdm(total=total, initial=done, unit="record", smoothing=0, disable=not is_shown) as bar:
            yield bar.update
        return
    started = logged = time.monotonic()
    finished = 0

    def advance() -> None:
        nonlocal finished, logged
        finished += 1
        if (now := time.monotonic()) > logged + LOG_SECONDS:
            logged = now
            left = tqdm.format_interval((total - done - finished) * (now - started) / finished)
            _say(f"{done + finished:,} of {total:,} records, {left} left.")

    yield advance
