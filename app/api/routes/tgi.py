"""The dialect of Hugging Face's Text Generation Inference: `inputs` and `parameters`."""

from importlib.metadata import version
from typing import Any, ClassVar, Literal, cast

from fastapi import Request, Response
from pydantic import Field, model_validator

from app.api.body import Body, RequestBody, SamplingBody, read_body
from app.api.context import ModelQuery, context_of
from app.api.encoding import event, json_response
from app.api.metrics import WORKERS
from app.api.routes.tgi_replies import (
    Info,
    TgiDetails,
    TgiEvent,
    TgiFinishReason,
    TgiOtherSequence,
    TgiReply,
    TgiSequence,
    TgiSummary,
    TgiToken,
)
from app.api.streaming import Formatter, GenerationResponse, prepare_request
from app.limits import BODY_BYTES
from model import limits
from model.engine.client import Generation, News
from model.engine.completion import Completion, Finish
from model.engine.model_info import ModelInfo
from model.engine.scoring import score_start_ids
from model.engine.windows import sliding_length
from model.errors import ContextLengthError, ParameterError
from model.foreign_options import NOT_BUILT, OTHER_NAMES
from model.sampling_params import AlternativeCount, SamplingParams
from model.validation import Positive, Text

FINISH_REASONS: dict[Finish, TgiFinishReason] = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
FIELD_NAMES = {"max_tokens": "max_new_tokens", "truncate_prompt_tokens": "truncate"}
BYTES_PER_CHARACTER = 12  # of a prompt that is sent back: in Python, and twice as JSON


class TgiGrammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def constraint(self) -> dict[str, Any]:
        """For `json_schema`, the value has the schema inside it, beside a name."""
        value = self.value
        if self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        return SamplingParams.parse({"regex" if self.type == "regex" else "json_schema": value}).given()


class Parameters(SamplingBody):
    aliases: ClassVar = {
        alias: FIELD_NAMES.get(name, name) for alias, name in OTHER_NAMES.items() if alias != "max_new_tokens"
    } | FIELD_NAMES
    unsupported: ClassVar = NOT_BUILT | {
        "model": None,
        "n": 1,
        "echo": None,
        "logprobs": None,
        "include_stop_str_in_output": True,
    }

    max_new_tokens: Positive | None = Field(default=None, description="By default, the rest of the context.")
    do_sample: bool = Field(
        default=False, description="A temperature other than 1, or any filter, turns sampling on too."
    )
    truncate: Positive | None = Field(default=None, description="Keep the prompt's last tokens only.")
    return_full_text: bool = Field(default=False, description="Put the prompt before `generated_text`.")
    details: bool = Field(default=False, description="Add the tokens, their log-probabilities and the finish reason.")
    decoder_input_details: bool = Field(default=False, description="Add the prompt's tokens too.")
    grammar: TgiGrammar | None = Field(default=None, description="A JSON Schema or a pattern.")  # type: ignore[assignment]
    top_n_tokens: AlternativeCount = Field(default=0, description="Alternatives for each token.")

    @property
    def is_sampled(self) -> bool:
        """As opposed to taking the likeliest token."""
        filters = self.top_k > 0 or self.top_p < 1 or self.typical_p < 1 or self.min_p > 0
        return self.temperature > 0 and (self.do_sample or self.temperature != 1 or filters)

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class TgiBody(RequestBody):
    """As in TGI, a body with no `parameters` at all is sampled."""

    unsupported: ClassVar = NOT_BUILT

    inputs: Text
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in given.keys() & (Parameters.model_fields.keys() - cls.model_fields.keys()):
            if given[name] is not None:
                raise ParameterError(f"With `inputs`, `{name}` belongs inside `parameters`.", name)
        return given


def _token(model: ModelInfo, id: int, logprob: float) -> TgiToken:
    return {"id": id, "text": model.texts[id], "logprob": logprob, "special": id in model.special_ids}


def _drawn_token(completion: Completion, position: int) -> TgiToken:
    token = _token(completion.model, completion.tokens[position], completion.logprobs[position].logprob)
    if not token["special"]:
        token["text"] = completion.texts[position]
    return token


def _alternatives(completion: Completion, position: int) -> list[TgiToken]:
    entry = completion.logprobs[position]
    return [
        _token(completion.model, id, logprob) for id, logprob in zip(entry.top_ids, entry.top_logprobs, strict=True)
    ]


class TgiFormatter(Formatter):
    def __init__(self, body: TgiBody, in_array: bool) -> None:
        self.parameters = body.parameters
        self.in_array = in_array
        self.prefix = body.inputs if body.parameters.return_full_text else ""
        self.held_bytes = BYTES_PER_CHARACTER * len(self.prefix) * body.parameters.samples

    def whole(self, generation: Generation) -> Response:
        best, *others = sorted(generation.completions, key=lambda completion: -completion.mean_logprob)
        reply: TgiReply = {"generated_text": self.prefix + best.text}
        if self.parameters.detailed:
            reply["details"] = cast(TgiDetails, self._details(best))
            if others:
                sequences: list[TgiOtherSequence] = [
                    {"generated_text": self.prefix + other.text, **self._details(other)} for other in others
                ]
                reply["details"]["best_of_sequences"] = sequences
        headers = {
            "x-prompt-tokens": str(generation.request.prompt_tokens),
            "x-generated-tokens": str(len(best.tokens)),
        }
        return json_response([reply] if self.in_array else reply, headers=headers)

    def events(self, generation: Generation, news: News) -> list[bytes]:
        [(completion, new)] = news
        events = []
        for position in new:
            token = _drawn_token(completion, position)
            payload: TgiEvent = {"index": position + 1, "token": token, "generated_text": None, "details": None}
            if self.parameters.top_n_tokens:
                payload["top_tokens"] = _alternatives(completion, position)
            if completion.finish and position == new[-1]:
                payload["generated_text"] = self.prefix + completion.text
                if self.parameters.detailed:
                    payload["details"] = {**self._summary(completion), "input_length": generation.request.prompt_tokens}
            events.append(event(payload))
        return events

    def closing(self, generation: Generation) -> bytes:
        return b""

    def _summary(self, completion: Completion) -> TgiSummary:
        used_up = len(completion.tokens) == self.parameters.max_new_tokens  # TGI tests this first
        return {
            "finish_reason": FINISH_REASONS["length" if used_up else completion.finish or "length"],
            "generated_tokens": len(completion.tokens),
            "seed": completion.params.seed if self.parameters.is_sampled else None,
        }

    def _details(self, completion: Completion) -> TgiSequence:
        positions = range(len(completion.tokens))
        tokens = [_drawn_token(completion, position) for position in positions]
        details = cast(TgiSequence, {**self._summary(completion), "prefill": [], "tokens": tokens})
        if self.parameters.decoder_input_details:
            logprobs = [None, *(entry.logprob for entry in completion.prompt_logprobs)]
            details["prefill"] = [
                {"id": id, "text": completion.model.texts[id], "logprob": logprob}
                for id, logprob in zip(completion.prompt.tokens, logprobs, strict=True)
            ]
        if self.parameters.top_n_tokens:
            details["top_tokens"] = [_alternatives(completion, position) for position in positions]
        return details


async def respond(request: Request, body: TgiBody, streamed: bool, in_array: bool = False) -> Response:
    context = context_of(request)
    context.field_names = FIELD_NAMES | {"prompt": "inputs", "echo": "decoder_input_details"}
    parameters = body.parameters
    several = parameters.samples > 1
    if streamed and (several or parameters.decoder_input_details):
        raise ParameterError("`best_of` and `decoder_input_details` cannot be streamed.", "parameters")
    if parameters.num_beams > 1 and (parameters.do_sample or streamed or parameters.detailed):
        raise ParameterError("`num_beams` does not go with `do_sample`, `details` or a stream.", "parameters")
    if several and not parameters.is_sampled:
        raise ParameterError("`best_of` needs sampling: set `do_sample`.", "parameters")
    if several and parameters.return_full_text and len(body.inputs) * parameters.samples > BODY_BYTES:
        raise ParameterError(
            f"With `return_full_text`, `inputs` times `best_of` can be at most {BODY_BYTES}.", "inputs"
        )

    model = context.model
    room = model.context
    # A request that asks for sampling gets it, even from a checkpoint whose default is to take the likeliest token.
    usual_temperature = model.sampling_defaults.get("temperature") or 1.0
    temperature = parameters.given().get("temperature", usual_temperature) if parameters.is_sampled else 0.0
    constraint = parameters.grammar.constraint() if parameters.grammar else {}
    context.field_names |= dict.fromkeys(constraint, "grammar")
    params = parameters.sampling_params(
        max_tokens=parameters.max_new_tokens or model.open_ended_length,
        truncate_prompt_tokens=parameters.truncate,
        include_stop_str_in_output=True,
        logprobs=parameters.top_n_tokens if streamed or several or parameters.detailed else None,
        echo=parameters.decoder_input_details,
        temperature=temperature,
        grammar=None,
        **constraint,
    )
    prepared = await prepare_request(request, [body.inputs], params, streamed)
    read = prepared.prompt_tokens
    if not params.sliding_window and read + (parameters.max_new_tokens or 0) > room:
        message = (
            f"`inputs` has {read} tokens and `max_new_tokens` is {parameters.max_new_tokens}: over {room} together."
        )
        raise ContextLengthError(message, "max_new_tokens")
    return GenerationResponse(request, prepared, TgiFormatter(body, in_array), streamed)


async def root(request: Request) -> Response:
    """Continues `inputs`, for Hugging Face's clients. The reply is an array of one, or a stream."""
    body = await read_body(request, TgiBody)
    return await respond(request, body, body.stream, in_array=True)


async def generate_stream(request: Request) -> Response:
    """Continues `inputs` as a stream, for Hugging Face's clients."""
    return await respond(request, await read_body(request, TgiBody), streamed=True)


async def info(request: Request, name: ModelQuery = None) -> Response:
    """The model, the back end and the limits."""
    worker = context_of(request).worker
    model = context_of(request).select_model(name)
    reply: Info = {
        "model_id": model.name,
        "model_sha": None,
        "model_pipeline_tag": "text-classification" if model.classifier else "text-generation",
        "max_concurrent_requests": model.max_batch + worker.settings.max_queue,
        "max_best_of": limits.CHOICES,
        "max_stop_sequences": limits.STOPS,
        "max_input_tokens": model.context - 1,
        "max_total_tokens": model.context,
        "validation_workers": int(worker.stats.supervisor.value(WORKERS)),
        "max_client_batch_size": limits.PROMPTS,
        "router": "gpt2-server",
        "version": version("gpt2-server"),
        "sha": None,
        "docker_label": None,
        "device": model.device,
        "backend": model.backend,
        "vocab_size": model.vocab_size,
        "has_tokenizer": model.vocabulary is not None,
        "has_chat_template": bool(model.vocabulary and model.vocabulary.chat_template),
        "vocabulary_digest": model.vocabulary_digest,
        "end_token_ids": model.end_ids,
        "score_start_ids": score_start_ids(model.tokenizer) if model.tokenizer else [],
        "sliding_window_length": sliding_length(model.context),
    }
    return json_response(reply)
