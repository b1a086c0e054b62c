"""What `LLM` returns. Written as JSON, these are also the replies of POST /generate."""

from typing import Any

import msgspec
from msgspec import Struct

from model.engine.client import Generation, News, Usage
from model.engine.completion import Completion, FinishReason
from model.engine.model_info import ModelInfo
from model.engine.request import Logprobs


class Alternative(Struct, gc=False):
    token_id: int
    token: str  # a part of a character reads as U+FFFD
    bytes: tuple[int, ...]
    logprob: float


class ScoredToken(Struct, gc=False):
    token_id: int
    token: str
    bytes: tuple[int, ...]
    logprob: float | None  # nothing predicts a prompt's first token
    top_logprobs: list[Alternative]


class Choice(Struct, omit_defaults=True, repr_omit_defaults=True):
    """One continuation."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[ScoredToken] | None = None
    prompt_logprobs: list[ScoredToken] | None = None
    healed_tokens: int = 0  # how many of the prompt's last tokens `token_ids` take the place of


class Result(Choice, kw_only=True):
    """The reply to one prompt. Its own text is that of the first of its `choices`."""

    seed: int
    usage: Usage
    others: list[Choice] = []  # the choices after the first

    @property
    def choices(self) -> list[Choice]:
        """All `n` continuations."""
        first = Choice(*(getattr(self, name) for name in Choice.__struct_fields__))
        return [first, *self.others]

    def as_reply(self) -> "Result | dict[str, Any]":
        """In the shape of /generate's reply, for msgspec to encode."""
        return {"seed": self.seed, "usage": self.usage, "choices": self.choices} if self.others else self


class Event(Struct, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """One token of a stream. A choice that ends with no token at all has one event, whose `token_id` is None."""

    text: str
    token_id: int | None
    index: int | None = None  # of the choice, if `n` is above 1
    prompt_index: int | None = None  # if a list of prompts was given
    # With `logprobs`.
    token: str | None = None
    bytes: tuple[int, ...] | None = None
    logprob: float | None = None
    top_logprobs: list[Alternative] | None = None
    prompt_logprobs: list[ScoredToken] | None = None  # with `echo` too, in a choice's first event
    healed_tokens: int = 0  # with `token_healing`, in a choice's first event
    # In a choice's last event.
    finish_reason: FinishReason | None = None
    seed: int | None = None
    usage: Usage | None = None  # in the prompt's last event


def _scored(model: ModelInfo, token: int, logprobs: Logprobs | None) -> ScoredToken:
    texts = model.texts
    values = model.piece_values
    if logprobs is None:
        return ScoredToken(token, texts[token], values[token], None, [])
    top = zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
    alternatives = [Alternative(id, texts[id], values[id], logprob) for id, logprob in top]
    return ScoredToken(token, texts[token], values[token], logprobs.logprob, alternatives)


def _scored_prompt(completion: Completion) -> list[ScoredToken] | None:
    if completion.params.logprobs is None or not completion.params.echo:
        return None
    pairs = zip(completion.prompt.tokens, [None, *completion.prompt_logprobs], strict=True)
    return [_scored(completion.model, token, logprobs) for token, logprobs in pairs]


def _choice_of(completion: Completion) -> Choice:
    text = completion.prompt_text + completion.text if completion.params.echo else completion.text
    choice = Choice(text, completion.tokens, completion.finish_reason, prompt_logprobs=_scored_prompt(completion))
    choice.healed_tokens = len(completion.prompt.healed)
    if completion.params.logprobs is not None:
        pairs = zip(completion.tokens, completion.logprobs, strict=True)
        choice.logprobs = [_scored(completion.model, token, logprobs) for token, logprobs in pairs]
    return choice


def result_of(generation: Generation) -> Result:
    """For a finished generation of one prompt."""
    first, *others = map(_choice_of, generation.chosen())
    seed = generation.request.params.seed
    return Result(**msgspec.structs.asdict(first), seed=seed, usage=generation.usage(), others=others)


def events_of(generation: Generation, news: News) -> list[Event]:
    """For the latest news of a generation of one prompt."""
    events = []
    for completion, new in news:
        events += _completion_events(completion, new)
    if not generation.unfinished:
        events[-1].usage = generation.usage()
    return events


def _completion_events(completion: Completion, new: range) -> list[Event]:
    params = completion.params
    index = completion.index if params.n > 1 else None
    events = [Event(completion.texts[position], completion.tokens[position], index) for position in new]
    if params.logprobs is not None:
        for event, position in zip(events, new, strict=True):
            scored = _scored(completion.model, completion.tokens[position], completion.logprobs[position])
            event.token = scored.token
            event.bytes = scored.bytes
            event.logprob = scored.logprob
            event.top_logprobs = scored.top_logprobs
    events = events or [Event("", None, index)]
    if new.start == 0:
        events[0].healed_tokens = len(completion.prompt.healed)
    if params.echo and new.start == 0:
        events[0].text = completion.prompt_text + events[0].text
        events[0].prompt_logprobs = _scored_prompt(completion)
    if completion.finish:
        events[-1].finish_reason = completion.finish_reason
        events[-1].seed = params.seed
    return events
