"""`LLM`: the server's engine, for use from Python."""

import itertools
import math
import numbers
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, overload

from numpy.typing import NDArray

from model.checkpoints import Checkpoint, open_checkpoint
from model.engine.client import Generation, News
from model.engine.config import EngineConfig
from model.engine.engine import Engine
from model.engine.loader import open_engine
from model.engine.prepare import naming_prompt, prepare
from model.engine.request import Request
from model.engine.results import Event, Result, events_of, result_of
from model.engine.thread import EngineThread, LocalGeneration, Report
from model.engine.windows import scoring_spans
from model.errors import ParameterError, UserError
from model.inputs import Batch, read_batch, read_prompt
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT
from model.progress import progress_bar
from model.sampling_params import SamplingParams
from model.tokenizers.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None

BATCHES_AHEAD = 2  # of a long list, the engine holds this many batches at a time
LARGEST_LOSS = 700  # whose exponential a float can hold


class Perplexity(NamedTuple):
    perplexity: float
    tokens: int  # in the text
    scored_tokens: int
    loss: float  # in nats a token


class LLM:
    """Runs a model on the fast kernels, batching all the calls that are made to it. Any thread may call it.

    It gives the same tokens as the server does for the same prompt, options and seed.
    """

    def __init__(
        self,
        model: str | Path | GPT | Bigram = "gpt2",
        tokenizer: str | Path | Tokenizer | None = None,
        *,
        revision: str | None = None,
        **config: Any,
    ) -> None:
        """`model` is a hub name, a folder, a checkpoint file, or a network, whose weights are copied.

        `tokenizer` replaces the checkpoint's own, and `revision` is a branch, tag or commit of a hub model.
        The other keywords are the fields of `EngineConfig`.
        """
        checked = EngineConfig(**config)

        def open_on_thread() -> Engine:
            return open_engine(_checkpoint_of(model, tokenizer, revision, checked), checked)

        self._thread = EngineThread(open_on_thread)
        self._close = weakref.finalize(self, self._thread.stop)
        self.info = self._thread.model

    def __repr__(self) -> str:
        return f"LLM({self.info.name!r}, device={self.info.device!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the engine's memory and threads. So does dropping the LLM."""
        self._close()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.info.tokenizer

    @overload
    def generate(
        self, prompts: str | Sequence[int], params: Params = None, *, progress: bool | None = None, **options: Any
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompts: Iterable[str | Sequence[int]],
        params: Params = None,
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Result]: ...

    def generate(
        self, prompts: Any, params: Params = None, *, progress: bool | None = None, **options: Any
    ) -> Result | list[Result]:
        """Continues a prompt, which is text or token ids. A list of prompts gives a list of results, in order.

        The options are the fields of `SamplingParams`, and take precedence over `params`, which may be a list with one
        entry for each prompt. By default a list that takes a while shows a progress bar in a terminal or a notebook.
        """
        batch = read_batch(prompts, params, options)
        requests = self._requests(batch, streamed=False)
        results: list[Any] = [None] * len(batch.prompts)
        with (
            progress_bar(len(results), "prompt", progress if batch.is_list else False) as advance,
            closing(self._run(requests, lambda generation, _: result_of(generation), streamed=False)) as reports,
        ):
            for number, result in reports:
                results[number] = result
                advance(1)
        return results if batch.is_list else results[0]

    def stream(self, prompts: Any, params: Params = None, **options: Any) -> Generator[Event, None, None]:
        """As `generate`, but yields an event for each token. Leaving the loop early cancels the rest."""
        batch = read_batch(prompts, params, options)
        return self._events(self._requests(batch, streamed=True), batch.is_list)

    def _events(self, requests: Iterator[Request], is_list: bool) -> Generator[Event, None, None]:
        with closing(self._run(requests, events_of, streamed=True)) as reports:
            for number, events in reports:
                for event in events:
                    event.prompt_index = number if is_list else None
                    yield event

    def perplexity(
        self, text: str | Sequence[int] | NDArray[Any], stride: int | None = None, *, progress: bool | None = None
    ) -> Perplexity:
        """How well the model predicts a text of any length, read in windows of its context that begin `stride` apart.

        By default the windows adjoin, and the first token of each is not scored. A text gets the start tokens of its
        tokenizer, of which GPT-2's has none.
        """
        context = self.info.context
        if stride is not None and not (isinstance(stride, numbers.Integral) and 1 <= stride <= context):
            raise ParameterError(f"`stride` has to be from 1 to this model's context of {context}.", "stride")
        tokens = self.info.start_ids + self.info.encode(text, "text") if isinstance(text, str) else text
        if not isinstance(tokens, Sized) or len(tokens) < 2:
            raise ParameterError("It takes a text of at least two tokens to predict one.", "text")
        params = SamplingParams(max_tokens=0, echo=True, logprobs=0)

        def requests() -> Iterator[Request]:
            for span in scoring_spans(len(tokens), context, stride or context):
                request = prepare([read_prompt(tokens[span.start : span.end])], params, self.info)
                request.prompts[0].score_from = span.first_scored - span.start + request.prompts[0].added
                yield request

        def total_and_count(generation: Generation, _: News) -> tuple[float, int]:
            entries = generation.completions[0].prompt_logprobs
            return math.fsum(entry.logprob for entry in entries), len(entries)

        totals = []
        scored = 0
        with (
            progress_bar(len(tokens), "token", progress) as advance,
            closing(self._run(requests(), total_and_count, streamed=False)) as reports,
        ):
            for _, (total, count) in reports:
                totals.append(total)
                scored += count
                advance(count)
        loss = -math.fsum(totals) / scored
        return Perplexity(math.exp(min(loss, LARGEST_LOSS)), len(tokens), scored, loss)

    def _requests(self, batch: Batch, streamed: bool) -> Iterator[Request]:
        """Checks every prompt at once, so that a mistake late in a list wastes no work. Keeps only the first few."""

        def request_for(index: int) -> Request:
            with naming_prompt(index, len(batch.prompts)):
                return prepare([read_prompt(batch.prompts[index])], batch.params[index], self.info, streamed=streamed)

        indices = range(len(batch.prompts))
        first = [request_for(index) for index in indices[: self.info.max_batch]]
        rest = indices[len(first) :]
        for index in rest:
            request_for(index)
        return itertools.chain(first, map(request_for, rest))

    def _run(
        self, requests: Iterator[Request], report: Report, streamed: bool
    ) -> Generator[tuple[int, Any], None, None]:
        """Keeps the engine supplied, and yields each report with its request's number. Closing it cancels the rest."""
        inbox: SimpleQueue[tuple[int, Any, bool]] = SimpleQueue()
        running: dict[int, LocalGeneration] = {}
        numbered = enumerate(requests)
        room = BATCHES_AHEAD * self.info.max_batch  # in sequences
        try:
            while True:
                while room > 0 and (following := next(numbered, None)):
                    number, request = following
                    running[number] = LocalGeneration(request, self.info, number, inbox, report, streamed)
                    self._thread.start(running[number])
                    room -= request.samples
                if not running:
                    return
                number, reported, is_last = inbox.get()
                if isinstance(reported, Exception):
                    raise reported
                if is_last:
                    room += running.pop(number).request.samples
                yield number, reported
        finally:
            for generation in running.values():
                self._thread.abandon(generation)


def _checkpoint_of(
    model: object, tokenizer: str | Path | Tokenizer | None, revision: str | None, config: EngineConfig
) -> Checkpoint:
    if isinstance(model, GPT | Bigram):
        if revision is not None:
            raise UserError("Only hub models have revisions: leave out `revision`.")
        return Checkpoint.of_network(model, tokenizer)
    if isinstance(model, str | Path):
        return open_checkpoint(model, config.heads, tokenizer, revision)
    raise UserError(
        f"An LLM takes a name, a path, or a network from `model.load` or `model.build`, not a {type(model).__name__}."
    )
