"""`LLM`: the server's engine, for use from Python."""

import itertools
import numbers
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from model.checkpoints import Checkpoint, open_checkpoint
from model.engine.config import EngineConfig
from model.engine.engine import Engine
from model.engine.feeding import generate_in_order, run_generations, run_tasks
from model.engine.loader import open_engine
from model.engine.pooling import Classification, ClassifyTask, Embedding, EmbedTask
from model.engine.prepare import naming_prompt, prepare
from model.engine.request import Measure, Request
from model.engine.results import Event, Result, events_of, result_of
from model.engine.scoring import Perplexity, PerplexityTask, Score, Scorer
from model.engine.tasks import MeasureTask, Outcome, named_tasks
from model.engine.thread import EngineThread, Report
from model.errors import ParameterError, UserError, checked_call
from model.inputs import (
    GivenPrompts,
    GivenTexts,
    check_text,
    map_pairs,
    read_contexts,
    read_ids,
    read_prompt,
    read_prompts,
    read_texts,
    read_texts_or_ids,
)
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT
from model.progress import progress_bar
from model.sampling_params import SamplingParams
from model.scoring_params import ClassifyParams, Detail, EmbedParams, ScoreParams
from model.tokenizers.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Item = TypeVar("Item")


class LLM:
    """Runs a model on the fast kernels, batching all the calls that are made to it. Any thread may call it.

    It gives the same tokens as the server does for the same prompt, options and seed.
    """

    def __init__(
        self,
        model: str | Path | GPT | Bigram | Checkpoint = "gpt2",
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
        self, prompt: str | Sequence[int], params: Params = None, *, progress: bool | None = None, **options: Any
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompt: Iterable[str | Sequence[int]],
        params: Params = None,
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Result]: ...

    @checked_call
    def generate(
        self, prompt: Any, params: Params = None, *, progress: bool | None = None, **options: Any
    ) -> Result | list[Result]:
        """Continues a prompt, which is text or token ids. A list of prompts gives a list of results, in order.

        The options are the fields of `SamplingParams`, and take precedence over `params`, which may be a list with one
        entry for each prompt. By default a list that takes a while shows a progress bar in a terminal or a notebook.
        """
        given = read_prompts(prompt, params, options)
        requests = self._requests(given, streamed=False)
        results: list[Any] = [None] * len(given.prompts)
        with (
            progress_bar(len(results), "prompt", progress if given.is_list else False) as advance,
            closing(self._run(requests, lambda generation, _: result_of(generation), streamed=False)) as reports,
        ):
            for number, result in reports:
                results[number] = result
                advance(1)
        return results if given.is_list else results[0]

    @checked_call
    def stream(self, prompt: Any, params: Params = None, **options: Any) -> Generator[Event, None, None]:
        """As `generate`, but yields an event for each token. Closing or dropping the stream cancels the rest."""
        given = read_prompts(prompt, params, options)
        return self._events(self._requests(given, streamed=True), given.is_list)

    def _events(self, requests: Iterator[Request], is_list: bool) -> Generator[Event, None, None]:
        with closing(self._run(requests, events_of, streamed=True)) as reports:
            for number, events in reports:
                for event in events:
                    event.prompt_index = number if is_list else None
                    yield event

    @checked_call
    def perplexity(
        self, text: str | Sequence[int] | NDArray[Any], stride: int | None = None, *, progress: bool | None = None
    ) -> Perplexity:
        """How well the model predicts a text of any length, read in windows of its context that begin `stride` apart.

        By default the windows adjoin, and the first token of each is not scored. A text gets the start tokens of its
        tokenizer, of which GPT-2's has none.
        """
        self.info.require_language_model("score text")
        context = self.info.context
        if stride is not None and not (isinstance(stride, numbers.Integral) and 1 <= stride <= context):
            raise ParameterError(f"`stride` has to be from 1 to this model's context of {context}.", "stride")
        tokens = self.info.start_ids + self.info.encode(text, "text") if isinstance(text, str) else text
        if not isinstance(tokens, Sized) or min(len(tokens), context) < 2:
            raise ParameterError("It takes a text of at least two tokens to predict one.", "text")
        ids = read_ids(tokens, "text")
        self.info.check_ids([int(ids.min()), int(ids.max())], "text")
        task = PerplexityTask(ids, context, stride or context)
        with progress_bar(len(ids), "token", progress) as advance:
            outcomes = run_tasks(self._thread, [task], task.measure, lambda result: advance(task.rows_in(result)))
            [result] = _raising_errors(outcomes)
        return result

    @overload
    def score(self, text: str, context: str | None = None, detail: Detail = "text", **options: Any) -> Score: ...

    @overload
    def score(
        self, text: Iterable[str], context: str | Iterable[str] | None = None, detail: Detail = "text", **options: Any
    ) -> list[Score]: ...

    @checked_call
    def score(
        self, text: Any, context: Any = None, detail: Detail = "text", *, progress: bool | None = None, **options: Any
    ) -> Score | list[Score]:
        """The log-probability of a text of any length, and of its "words" or "tokens". A list gives a list, in order.

        `context` comes before the text and is not scored. The options are the fields of `ScoreParams`.
        """
        texts = read_texts(text)
        contexts = read_contexts(context, len(texts.items))
        scorer = Scorer(self.info, ScoreParams(detail=detail, **options))

        def task_for(index: int) -> MeasureTask[Score]:
            return scorer.task(texts.items[index], contexts.items[index])

        scores = self._run_tasks(task_for, scorer.measure, progress, texts, contexts)
        return scores if texts.is_list else scores[0]

    @checked_call
    def embed(self, text: Any, *, progress: bool | None = None, **options: Any) -> Embedding:
        """A vector of length 1 for a text or its token ids. A list gives an array with a row for each.

        The options are the fields of `EmbedParams`.
        """
        texts = read_texts_or_ids(text)
        params = EmbedParams(**options)
        rows = self._run_tasks(lambda index: EmbedTask(texts.items[index], params, self.info), "mean", progress, texts)
        return np.array(rows, np.float32).reshape(len(rows), self.info.width) if texts.is_list else rows[0]

    @overload
    def classify(self, text: str | Sequence[int], **options: Any) -> Classification: ...

    @overload
    def classify(self, text: Iterable[str | Sequence[int]], **options: Any) -> list[Classification]: ...

    @checked_call
    def classify(
        self, text: Any, *, progress: bool | None = None, **options: Any
    ) -> Classification | list[Classification]:
        """The class of a text or its token ids, by a model with a classification head. A list gives a list, in order.

        The options are the fields of `ClassifyParams`.
        """
        texts = read_texts_or_ids(text)
        params = ClassifyParams(**options)

        def task_for(index: int) -> MeasureTask[Classification]:
            return ClassifyTask(texts.items[index], params, self.info)

        results = self._run_tasks(task_for, "mean", progress, texts)
        return results if texts.is_list else results[0]

    def generate_each(
        self, items: Iterable[tuple[Any, SamplingParams] | UserError]
    ) -> Generator[Result | UserError, None, None]:
        """For any number of (prompt, params), which are read as they are needed. Yields the results in order.

        An item that fails gives its `UserError`, and stops nothing. An item that is one already is passed on.
        """
        self.info.require_language_model("generate text")

        def request_for(prompt: Any, params: SamplingParams) -> Request:
            if not isinstance(params, SamplingParams):
                raise ParameterError(f"`params` should be a SamplingParams, not {type(params).__name__}.", "params")
            return prepare([read_prompt(prompt)], params, self.info)

        return generate_in_order(self._thread, map_pairs(request_for, items))

    def score_each(
        self, items: Iterable[tuple[str, str] | UserError], **options: Any
    ) -> Generator[Score | UserError, None, None]:
        """As `generate_each`, for (text, context). The options are the fields of `ScoreParams`."""
        scorer = Scorer(self.info, ScoreParams(**options))

        def task_for(text: Any, context: Any) -> MeasureTask[Score]:
            return scorer.task(check_text(text, "text"), check_text("" if context is None else context, "context"))

        return run_tasks(self._thread, map_pairs(task_for, items), scorer.measure)

    def _run_tasks(
        self,
        task_for: Callable[[int], MeasureTask[Outcome]],
        measure: Measure,
        progress: bool | None,
        texts: GivenTexts,
        contexts: GivenTexts | None = None,
    ) -> list[Outcome]:
        tasks = self._checked(lambda: named_tasks(task_for, texts, contexts))
        outcomes = []
        with (
            progress_bar(len(texts.items), "text", progress if texts.is_list else False) as advance,
            closing(_raising_errors(run_tasks(self._thread, tasks, measure))) as finished,
        ):
            for outcome in finished:
                outcomes.append(outcome)
                advance(1)
        return outcomes

    def _requests(self, given: GivenPrompts, streamed: bool) -> Iterator[Request]:
        def request_for(index: int) -> Request:
            with naming_prompt(index, len(given.prompts)):
                return prepare([read_prompt(given.prompts[index])], given.params[index], self.info, streamed=streamed)

        return self._checked(lambda: map(request_for, range(len(given.prompts))))

    def _checked(self, make_all: Callable[[], Iterator[Item]]) -> Iterator[Item]:
        """Makes every item at once, so that a mistake late in a list wastes no work.

        A long list is made again as it runs, since keeping a request takes about 2 KB more than its prompt does.
        """
        items = make_all()
        first = list(itertools.islice(items, self.info.max_batch))
        has_more = sum(1 for _ in items)
        return make_all() if has_more else iter(first)

    def _run(
        self, requests: Iterator[Request], report: Report, streamed: bool
    ) -> Generator[tuple[int, Any], None, None]:
        with closing(run_generations(self._thread, requests, report, streamed)) as reports:
            for number, reported in reports:
                if isinstance(reported, UserError):
                    raise reported
                yield number, reported


def _raising_errors(outcomes: Generator[Item | UserError, None, None]) -> Generator[Item, None, None]:
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
            yield outcome


def _checkpoint_of(
    model: object, tokenizer: str | Path | Tokenizer | None, revision: str | None, config: EngineConfig
) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, GPT | Bigram):
        if revision is not None:
            raise UserError("Only hub models have revisions: leave out `revision`.")
        return Checkpoint.of_network(model, tokenizer)
    if isinstance(model, str | Path):
        return open_checkpoint(model, config.heads, tokenizer, revision)
    raise UserError(
        f"An LLM takes a name, a path, or a network from `model.load` or `model.build`, not a {type(model).__name__}."
    )
