"""From prompts and options to a `Request`. Whatever depends on the model or on the limits is checked here."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from model import limits
from model.engine.grammars import CONSTRAINTS, constraint_of, grammar_of
from model.engine.model_info import ModelInfo
from model.engine.request import Prompt, Request
from model.engine.windows import kept_length, sliding_length, truncated
from model.errors import ContextLengthError, ParameterError, naming_item
from model.sampling_params import FIT_THE_CONTEXT, RANDOM_SEED, SamplingParams

TOO_LONG_ADVICE = "shorten it, or set `truncate_prompt_tokens` or `sliding_window`"


def prepare(
    prompts: Sequence[str | list[int]],
    params: SamplingParams,
    model: ModelInfo,
    *,
    streamed: bool = False,
    tenant: bytes = b"",
    start_tokens: bool = True,
) -> Request:
    """With `start_tokens`, a text gets the tokens that its tokenizer puts first. Token ids are taken as they are."""
    model.require_language_model("generate text")
    params = _with_defaults(params, model)
    _check_combinations(params, len(prompts), streamed)
    _check_exclusions(params)
    _check_against_model(params, model)
    request = Request(prompts=[], params=_resolve(params, model), tenant=tenant + params.cache_salt.encode())
    if constraint := constraint_of(params):
        model.require_tokenizer(constraint)
        request.constraint = constraint
        request.grammar = grammar_of(params, constraint)
    request.bad_token_runs = _bad_token_runs(params.bad_words, model)
    for index, prompt in enumerate(prompts):
        with naming_prompt(index, len(prompts)):
            start = model.start_ids if start_tokens and isinstance(prompt, str) else []
            ids = _fit(start + _tokenize(prompt, params, model), params, model.context)
            if len(ids) > len(start):  # a prompt that was cut on the left still starts as the model expects
                ids[: len(start)] = start
            added = len(start) if ids[: len(start)] == start else 0
            request.prompts.append(_to_prompt(ids, added, params, model))
        request.prompt_tokens += len(ids) or 1
        if request.prompt_tokens > limits.TOKENS:  # refused below, without tokenizing the rest
            break
    _check_size(size_of(request, model))
    return request


def naming_prompt(index: int, count: int) -> AbstractContextManager[None]:
    return naming_item(index, ["prompt"] if count > 1 else [])


def _with_defaults(params: SamplingParams, model: ModelInfo) -> SamplingParams:
    """Fills in the checkpoint's defaults. Its lengths give way to the request's own."""
    if not model.sampling_defaults:
        return params
    given = params.given()
    values = model.sampling_defaults | given
    if "min_tokens" not in given:
        values["min_tokens"] = min(values.get("min_tokens", 0), values.get("max_tokens", params.max_tokens))
    elif "max_tokens" in values and "max_tokens" not in given:
        values["max_tokens"] = max(values["max_tokens"], params.min_tokens)
    return SamplingParams.unchecked(values)


def _check_combinations(params: SamplingParams, prompts: int, streamed: bool) -> None:
    samples = params.samples
    if samples < params.n or (samples > params.n and streamed):
        raise ParameterError("`best_of` cannot be less than `n`, nor more than `n` in a stream.", "best_of")
    if not 0 < prompts <= limits.PROMPTS:
        raise ParameterError(f"`prompt` should hold 1 to {limits.PROMPTS} prompts.", "prompt")
    if prompts * samples > limits.SEQUENCES:
        raise ParameterError(f"The prompts times `n` come to more than {limits.SEQUENCES}: split the request.", "n")
    if params.token_healing and params.echo:
        raise ParameterError("`token_healing` changes the prompt's tokens, so they cannot be echoed.", "token_healing")
    if params.sliding_window and params.max_tokens > limits.SLIDING_TOKENS:
        raise ParameterError(
            f"`max_tokens` can be at most {limits.SLIDING_TOKENS} with a sliding window.", "max_tokens"
        )
    if params.min_tokens > params.max_tokens:
        raise ParameterError(f"`min_tokens` is more than `max_tokens` ({params.max_tokens}).", "min_tokens")


def _check_exclusions(params: SamplingParams) -> None:
    """Refuses options that could not both be kept to."""
    constraint = constraint_of(params)
    excluded: dict[str, list[str]] = {}
    if constraint:  # a text that was cut at a stop would not conform
        excluded[constraint] = ["allowed_token_ids", "token_healing", "stop", "stop_token_ids"]
    if params.allowed_token_ids:
        excluded["allowed_token_ids"] = ["token_healing"]
    if params.num_beams > 1:
        excluded["num_beams"] = [*CONSTRAINTS, "token_healing", "stop", "sliding_window", "logprobs"]
        if not params.samples == params.n <= params.num_beams:
            raise ParameterError("`n` cannot be more than `num_beams`, and `best_of` does not go with it.", "num_beams")
    for name, others in excluded.items():
        for other in others:
            value = getattr(params, other)
            if value is not None and value is not False and value != []:
                raise ParameterError(f"`{name}` and `{other}` cannot be used together.", name)


def _bad_token_runs(words: list[str], model: ModelInfo) -> list[list[int]]:
    """A word has other tokens at the start of a line than after a space."""
    spellings = dict.fromkeys(space + word.lstrip(" ") for word in words for space in ("", " "))
    runs = (model.encode(spelling, "bad_words") for spelling in spellings)
    return [run for run in runs if run]


def _check_against_model(params: SamplingParams, model: ModelInfo) -> None:
    if params.stop:
        model.require_tokenizer("stop")
    if params.token_healing:
        model.require_tokenizer("token_healing")
    model.check_ids(list(params.logit_bias), "logit_bias")
    model.check_ids(params.stop_token_ids, "stop_token_ids")
    model.check_ids(params.allowed_token_ids, "allowed_token_ids")
    if len(params.allowed_token_ids) > model.vocab_size:
        raise ParameterError("`allowed_token_ids` has more entries than there are tokens.", "allowed_token_ids")


def _resolve(params: SamplingParams, model: ModelInfo) -> SamplingParams:
    """Fills in the seed, and cuts numbers down to the most that can make a difference."""
    values = params.given()
    for name in (*CONSTRAINTS, "bad_words"):  # the request holds these in another form
        values.pop(name, None)
    if params.num_beams > 1:  # its draws are not used, and these cost the least
        values["temperature"] = 0.0
    if params.seed == RANDOM_SEED:
        values["seed"] = secrets.randbits(32)
    if not params.sliding_window:
        values["max_tokens"] = min(params.max_tokens, model.context)
    if not 0 <= values.get("top_k", 0) < model.vocab_size:
        values["top_k"] = 0
    return SamplingParams.unchecked(values)


def _tokenize(prompt: str | list[int], params: SamplingParams, model: ModelInfo) -> list[int]:
    if not isinstance(prompt, str):
        model.check_ids(prompt, "prompt")
        return prompt
    may_be_cut = params.truncate_prompt_tokens or params.sliding_window
    longest_token = model.tokenizer.most_characters_a_token if model.tokenizer else None
    if not may_be_cut and longest_token and len(prompt) > model.context * longest_token:
        message = f"`prompt` has {len(prompt)} characters, far over {model.context} tokens: {TOO_LONG_ADVICE}."
        raise ContextLengthError(message, "prompt")
    return model.encode(prompt, "prompt")


def _fit(ids: list[int], params: SamplingParams, context: int) -> list[int]:
    """A prompt is cut only if the request says so. Otherwise it is refused if it leaves no room for a token."""
    keep = params.truncate_prompt_tokens
    if keep == FIT_THE_CONTEXT:
        keep = None if params.sliding_window else context - params.max_tokens
    if keep is not None:
        if keep < 1:
            message = "`truncate_prompt_tokens` -1 would leave no prompt: `max_tokens` fills the context."
            raise ParameterError(message, "truncate_prompt_tokens")
        ids = truncated(ids, keep, params.truncation_side)

    if params.sliding_window:
        will_slide = len(ids) >= sliding_length(context) if params.max_tokens else len(ids) > context
        return ids[-kept_length(context) :] if will_slide and not params.echo else ids
    if len(ids) + min(params.max_tokens, 1) > context:
        message = (
            f"`prompt` has {len(ids)} tokens, which leaves no room in the context of {context}: {TOO_LONG_ADVICE}."
        )
        raise ContextLengthError(message, "prompt")
    return ids


def _to_prompt(ids: list[int], added: int, params: SamplingParams, model: ModelInfo) -> Prompt:
    """The first `added` ids are start tokens. An empty prompt starts from the end-of-text token."""
    start = model.tokenizer.eos_id if model.tokenizer else None
    fewest_kept = max(added, 1 if start is None else 0)
    healed = _unfinished_word(ids[fewest_kept:], model) if params.token_healing else []
    ids = ids[: len(ids) - len(healed)]
    if ids:
        return Prompt(ids, added, healed)
    if start is None:
        raise ParameterError("`prompt` is empty, and this model has no end-of-text token to start from.", "prompt")
    return Prompt([start], added=1, healed=healed)


def _unfinished_word(ids: list[int], model: ModelInfo) -> list[int]:
    """The tokens to draw again: the last, and as many more of its word as a single token could stand for."""
    if not ids or ids[-1] in model.special_ids:
        return []
    count = 1
    for longer in range(2, min(len(ids), limits.HEALED_TOKENS) + 1):
        if ids[-longer] in model.special_ids or model.texts[ids[-longer + 1]][:1].isspace():
            break
        if model.tokens_beginning_with(ids[-longer:]):
            count = longer
    return ids[-count:]


class RequestSize(NamedTuple):
    """The most that a request can come to."""

    sequences: int
    read: int  # tokens
    written: int
    entries: int  # log-probabilities in the reply
    echoed: int  # bytes of the prompts in the reply


def size_of(request: Request, model: ModelInfo) -> RequestSize:
    params = request.params
    read = written = echoed = 0
    for prompt in request.prompts:
        room = params.max_tokens if params.sliding_window else model.context - len(prompt.tokens)
        read += len(prompt.tokens)
        written += request.width * min(params.max_tokens, room)
        if params.echo:
            echoed += request.samples * sum(len(model.pieces[token]) for token in prompt.tokens)
    entries = 0
    if request.logprobs is not None:
        entries += written * (1 + request.logprobs)
    if request.prompt_logprobs is not None:
        entries += request.samples * read * (1 + request.prompt_logprobs)
    return RequestSize(len(request.prompts) * request.width, read, written, entries, echoed)


def _check_size(size: RequestSize) -> None:
    if size.read + size.written > limits.TOKENS:
        message = f"The prompts and `max_tokens` come to over {limits.TOKENS} tokens, which is the limit."
        raise ParameterError(f"{message} Split the request.", "max_tokens")
    if size.entries > limits.ENTRIES:
        message = f"`logprobs` would come to {size.entries} entries; the limit is {limits.ENTRIES}."
        raise ParameterError(f"{message} Split the request.", "logprobs")
    if size.echoed > limits.ECHOED_BYTES:
        message = f"`echo` would repeat {size.echoed} bytes of text; the limit is {limits.ECHOED_BYTES}."
        raise ParameterError(f"{message} Split the request.", "echo")
