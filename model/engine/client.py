"""The client's side of the engine: which request each token belongs to. The library and the server both build on it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Generic, TypeVar

from msgspec import Struct

from model.engine.completion import Completion
from model.engine.model_info import ModelInfo
from model.engine.request import Cancel, Request, StepOutput
from model.errors import NotFiniteError, ParameterError, UserError

News = list[tuple[Completion, range]]  # completions that have grown or finished, with their new tokens' positions


class QueueFullError(UserError):
    """The engine has refused a request."""

    def __init__(self) -> None:
        super().__init__("The queue is full. Try again shortly.")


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


class Measurement:
    """A request that draws nothing. `done` gives what was measured of each of its prompts."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.done: Future[list[bytes]] = Future()
        self.done.set_running_or_notify_cancel()  # whoever waits for it cannot cancel it under the client's hands
        self._results = [b""] * len(request.prompts)
        self._missing = len(request.prompts)

    def take(self, id: int, result: bytes) -> None:
        self._results[id - self.request.id] = result
        self._missing -= 1
        if not self._missing and not self.done.done():
            self.done.set_result(self._results)

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)


GenerationType = TypeVar("GenerationType", bound=Generation)


class EngineClient(ABC, Generic[GenerationType]):
    def __init__(self) -> None:
        self.routes: dict[int, tuple[GenerationType, Completion]] = {}  # by id, the sequences that the engine has
        self.measurements: dict[int, Measurement] = {}  # likewise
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

    def measure(self, measurement: Measurement) -> None:
        request = measurement.request
        if not request.prompts:
            measurement.done.set_result([])
            return
        request.id = self._next_id
        self._next_id += len(request.prompts)
        self.measurements |= dict.fromkeys(range(request.id, self._next_id), measurement)
        self.send(request)

    def cancel_measurement(self, measurement: Measurement) -> None:
        request = measurement.request
        ids = range(request.id, request.id + len(request.prompts))
        if running := [id for id in ids if self.measurements.get(id) is measurement]:
            for id in running:
                del self.measurements[id]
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
                generation.fail(NotFiniteError())
            else:
                completion.ending = ending
                generation.changed[completion] = None
                generation.notify(completion)
        for id, result in output.measured:
            if measurement := self.measurements.pop(id, None):
                measurement.take(id, result)
        for id, cause in output.errors:
            if id in routes:
                generation = routes[id][0]
                name = generation.request.constraint
                generation.fail(ParameterError(f"`{name}` cannot be followed: {cause}.", name))
        for id in output.refused:
            if id in routes:
                routes[id][0].fail(QueueFullError())
            elif id in self.measurements:
                self.measurements[id].fail(QueueFullError())
        return taken
