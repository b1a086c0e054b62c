"""Holds requests while their grammars are compiled. That happens on other threads, so no stream waits for it."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, TypeAlias

from model.engine.grammar_errors import cause_of
from model.engine.grammars import guidance_tokenizer, parser_limits
from model.engine.model_info import ModelInfo
from model.engine.request import Request
from model.errors import first_sentence

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A matcher at the grammar's start, which has to be copied before use; or why there can be none.
Compiled: TypeAlias = "LLMatcher | str"

KEPT_GRAMMARS = 16
THREADS = 2
POLL_SECONDS = 0.001


class GrammarCompiler:
    def __init__(self, model: ModelInfo) -> None:
        self.waiting: dict[tuple[int, int], tuple[Request, Future[Compiled]]] = {}  # by client and id
        self._threads = ThreadPoolExecutor(THREADS, "grammar")  # llguidance lets go of the GIL
        tokenizer = cache(lambda: guidance_tokenizer(model.require_tokenizer("grammar"), model.end_ids))
        self._compile = lru_cache(KEPT_GRAMMARS)(partial(_compile, tokenizer))

    def add(self, client: int, request: Request) -> None:
        self.waiting[client, request.id] = (request, self._threads.submit(self._compile, request.grammar))

    def cancel(self, key: tuple[int, int]) -> None:
        if key in self.waiting:
            _, future = self.waiting.pop(key)
            future.cancel()

    def take_ready(self, may_wait: bool) -> Iterator[tuple[int, Request, Compiled]]:
        """Each with its client. An engine with nothing else to do waits a moment, so that it does not spin."""
        if may_wait:
            wait([future for _, future in self.waiting.values()], POLL_SECONDS, FIRST_COMPLETED)
        for (client, id), (request, future) in list(self.waiting.items()):
            if future.done():
                del self.waiting[client, id]
                error = future.exception()  # whatever llguidance makes of a vocabulary, it must not end the engine
                yield client, request, first_sentence(error) if error else future.result()


def _compile(tokenizer: Callable[[], "LLTokenizer"], grammar: str) -> Compiled:
    from llguidance import LLMatcher

    matcher = LLMatcher(tokenizer(), grammar, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()  # the first takes longest, and copies keep what it has worked out
    return cause_of(matcher.get_error()) if matcher.is_error() else matcher
