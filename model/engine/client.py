"""The client's side of the engine: which request each token belongs to. The library and the server both build on it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from msgspec import Struct

from model.engine.completion import Completion
from model.engine.model_info import ModelInfo
from model.engine.request import Cancel, Request, StepOutput
from model.errors import NotFiniteError, UserError

News = list[tuple[Completion, range]]  # completions that have grown or finished, with their new tokens' positions


class QueueFullError(UserError):
    """The engine has refused a request."""


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Generation(ABC):
    """A request's completions, as they grow. Tokens pile up until `take_news`, so a slow reader holds nobody up."""

    def __init__(self, request: Request, model: ModelInfo) -> None:
        self.request = request
        self.model = model
        stop = request.params.stop
        stops = [stop] if isinstance(stop, str) else sorted(set(stop))
        self.completions: list[Completion] = []
        for index in range(len(request.prompts) * request.samples):
            sample = index % request.samples
            first = self.completions[-sample] if sample else None
            self.completions.append(Completion(request, index, model, stops, first))
        self.unfinished = len(self.completions)
        self.changed: dict[Completion, None] = {}  # an ordered set

    @property
    def has_stops(self) -> bool:
        """Stops are the client's business: it has to read each token as it comes, and cancel the sequence."""
        return bool(self.request.params.stop or self.request.params.stop_token_ids)

    @abstractmethod
    def notify(self, completion: Completion) -> None:
        """Called when a completion joins `changed`, and when the engine has ended it."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Called when the request cannot go on."""

    def take_news(self) -> News:
        news = [(each, each.detokenize()) for each in self.changed if not each.awaits_prompt_logprobs]
        for completion, _ in news:
            del self.changed[completion]
            self.unfinished -= completion.finish is not None
        return news

    def chosen(self) -> list[Completion]:
        """What to return. With `best_of`, those `n` of each prompt's that have the highest mean log-probability."""
        samples = self.request.samples
        wanted = self.request.params.n
        if samples == wanted:
            return self.completions
        chosen = []
        for first in range(0, len(self.completions), samples):
            ranked = sorted(self.completions[first : first + samples], key=lambda each: -each.mean_logprob)
            chosen += ranked[:wanted]
        return chosen

    def usage(self, written: int | None = None) -> Usage:
        read = self.request.prompt_tokens
        if written is None:
            written = sum(len(completion.texts) for completion in self.completions)
        return Usage(read, written, read + written)


GenerationType = TypeVar("GenerationType", bound=Generation)


class EngineClient(ABC, Generic[GenerationType]):
    def __init__(self) -> None:
        self.routes: dict[int, tuple[GenerationType, Completion]] = {}  # by id, the sequences that the engine has
        self._next_id = 0

    @abstractmethod
    def send(self, message: Request | Cancel) -> None:
        """Hands a message to the engine."""

    def submit(self, generation: GenerationType) -> None:
        generation.request.id = self._next_id
        for completion in generation.completions:
            self.routes[self._next_id] = (generation, completion)
            self._next_id += 1
        self.send(generation.request)

    def cancel(self, generation: GenerationType, completions: Iterable[Completion]) -> None:
        ids = (generation.request.id + completion.index for completion in completions)
        if running := [id for id in ids if self.routes.pop(id, None)]:
            self.send(Cancel(running))

    def deliver(self, output: StepOutput) -> int:
        """Returns how many tokens were taken. An id with no route was cancelled while this output was on its way."""
        routes = self.routes
        taken = 0
        for id, token in zip(output.ids, output.tokens, strict=True):
            if id in routes:
                generation, completion = routes[id]
                completion.tokens.append(token)
                taken += 1
                if completion not in generation.changed:
                    generation.changed[completion] = None
                    generation.notify(completion)
        for id, logprobs in output.logprobs:
            if id in routes:
                routes[id][1].logprobs.append(logprobs)
        for id, logprobs in output.prompt_logprobs:
            if id in routes:
                routes[id][1].prompt_logprobs.append(logprobs)
        for id, ending in output.endings:
            if id not in routes:
                continue
            generation, completion = routes.pop(id)
            if ending == "not_finite":
                message = "The model computed NaN or infinity for this text: its weights may be damaged or too large."
                generation.fail(NotFiniteError(message))
            else:
                completion.ending = ending
                generation.changed[completion] = None
                generation.notify(completion)
        for id in output.refused:
            if id in routes:
                routes[id][0].fail(QueueFullError("The queue is full. Try again shortly."))
        return taken
