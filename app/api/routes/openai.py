"""OpenAI's POST /v1/completions with vLLM's extensions, /v1/models, and what chat shares with them."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import Field

from app.api.body import Body, RequestBody, SamplingBody, read_body
from app.api.context import RequestContext, context_of
from app.api.encoding import DONE, encoded_one_by_one, event, json_response
from app.api.routes.openai_replies import ModelCard, ModelList, TextLogprobs
from app.api.streaming import Formatter, GenerationResponse, prepare_request
from model import limits
from model.engine.client import Generation, News
from model.engine.completion import Completion
from model.engine.detokenize import Detokenizer
from model.engine.model_info import ModelInfo
from model.engine.request import Logprobs
from model.errors import ParameterError
from model.sampling_params import JsonSchema, SamplingParams
from model.validation import Count, Items, Text, expecting

WRAPPERS = ("response_format", "structured_outputs")  # the fields that have a constraint inside them
Few = Field(max_length=limits.PROMPTS)  # so that a million items are not even looked at


class StreamOptions(Body):
    include_usage: bool = Field(default=False, description="End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far on every chunk.")


class NamedSchema(Body):
    """`schema` is OpenAI's name for `json_schema`."""

    aliases: ClassVar = {"schema": "json_schema"}

    json_schema: JsonSchema = Field(default={})


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"json_schema": {"type": "object"}} if self.type == "json_object" else {}
        if self.json_schema is None:
            raise ParameterError("`response_format` of this type needs a `json_schema`.", "response_format")
        return {"json_schema": self.json_schema.json_schema}


class StructuredOutputs(Body):
    """vLLM's. `json` is another name for `json_schema`."""

    aliases: ClassVar = {"json": "json_schema"}
    unsupported: ClassVar = dict.fromkeys(["structural_tag", "whitespace_pattern", "disable_additional_properties"])

    json_schema: JsonSchema | None = None
    json_object: bool = False
    regex: Text | None = None
    choice: Annotated[Items[Text], Field(min_length=1)] | None = None
    grammar: Text | None = None

    def constraint(self) -> dict[str, Any]:
        values = self.given()
        return ({"json_schema": {"type": "object"}} if values.pop("json_object", False) else {}) | values


class OpenAIBody(SamplingBody, RequestBody):
    unsupported: ClassVar = {name: off for name, off in SamplingBody.unsupported.items() if name not in WRAPPERS}

    response_format: ResponseFormat | None = Field(default=None, description="JSON, with or without a schema.")
    structured_outputs: StructuredOutputs | None = Field(default=None, description="A constraint, as vLLM takes it.")
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def _wrapped_constraints(self) -> Iterator[tuple[str, str, Any]]:
        """The field that holds each, the library's name for it, and its value."""
        for field in WRAPPERS:
            wrapper = getattr(self, field)
            for name, value in wrapper.constraint().items() if wrapper else ():
                yield field, name, value

    def constraint_fields(self) -> dict[str, str]:
        """For errors to name the field that was sent, by the library's name for the constraint in it."""
        return {name: field for field, name, _ in self._wrapped_constraints()}

    def sampling_params(self, **changes: Any) -> SamplingParams:
        for _, name, value in self._wrapped_constraints():
            if name in changes or getattr(self, name) is not None:
                raise ParameterError(f"`{name}` is given twice.", name)
            changes[name] = value
        return super().sampling_params(**changes)


class CompletionsBody(OpenAIBody):
    prompt: Annotated[
        Text | Items[int] | Annotated[Items[Text], Few] | Annotated[Items[Items[int]], Few],
        expecting(f"text, a list of token ids, or a list of at most {limits.PROMPTS} of one of these"),
    ] = ""
    max_tokens: Count = Field(default=16, description=SamplingParams.model_fields["max_tokens"].description)

    @property
    def prompts(self) -> Any:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt


class OpenAIFormatter(Formatter):
    """The envelope around the choices, whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: RequestContext, stream_options: StreamOptions) -> None:
        self.model = context.model
        self.stream_options = stream_options
        self.streamed_tokens = 0
        self.envelope = {
            "id": self.id_prefix + context.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self.model.name,
        }

    @abstractmethod
    def choice(self, completion: Completion, positions: range, streamed: bool) -> dict[str, Any]:
        """The choice that holds the tokens at these positions. Its `finish_reason` is filled in later."""

    def whole(self, generation: Generation) -> Response:
        choices = (
            self.choice(completion, range(len(completion.tokens)), streamed=False)
            | {"index": index, "finish_reason": completion.finish_reason}
            for index, completion in enumerate(generation.chosen())
        )
        reply = {
            "choices": encoded_one_by_one(choices),
            "seed": generation.request.params.seed,
            "usage": generation.usage(),
        }
        return json_response({**self.envelope, "object": self.whole_object, **reply})

    def events(self, generation: Generation, news: News) -> list[bytes]:
        events = []
        for completion, new in news:
            for position in new or [new.start]:
                positions = range(position, min(position + 1, new.stop))
                choice = self.choice(completion, positions, streamed=True)
                chunk = {**self.envelope, "choices": [choice]}
                if completion.finish and positions.stop == new.stop:
                    choice["finish_reason"] = completion.finish_reason
                    chunk["seed"] = completion.params.seed
                if self.stream_options.continuous_usage_stats:
                    self.streamed_tokens += len(positions)
                    chunk["usage"] = generation.usage(self.streamed_tokens)
                events.append(event(chunk))
        return events

    def closing(self, generation: Generation) -> bytes:
        if not self.stream_options.include_usage:
            return DONE
        return event({**self.envelope, "choices": [], "usage": generation.usage()}) + DONE


class TextOffsets:
    """Where each of a choice's tokens starts in its text, in characters."""

    def __init__(self) -> None:
        self.detokenizer = Detokenizer([], keep_stop=False)
        self.length = 0

    def of_next(self, piece: bytes) -> int:
        start = self.length
        self.length += len(self.detokenizer.feed(piece))
        return start


class CompletionsFormatter(OpenAIFormatter):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, context: RequestContext, stream_options: StreamOptions) -> None:
        super().__init__(context, stream_options)
        self.offsets: defaultdict[Completion, TextOffsets] = defaultdict(TextOffsets)

    def choice(self, completion: Completion, positions: range, streamed: bool) -> dict[str, Any]:
        params = completion.params
        text = "".join(completion.texts[positions.start : positions.stop])
        echoes = params.echo and positions.start == 0
        return {
            "index": completion.index,
            "text": completion.prompt_text + text if echoes else text,
            "logprobs": None if params.logprobs is None else self._logprobs(completion, positions, echoes),
            "finish_reason": None,
        }

    def _logprobs(self, completion: Completion, positions: range, echoes: bool) -> TextLogprobs:
        span = slice(positions.start, positions.stop)
        tokens = completion.tokens[span]
        pieces = completion.pieces[span]
        entries: list[Logprobs | None] = [*completion.logprobs[span]]
        if echoes:  # nothing predicts the first token
            tokens = completion.prompt.tokens + tokens
            pieces = completion.prompt_pieces + pieces
            entries = [None, *completion.prompt_logprobs, *entries]
        return {
            "tokens": [self.model.token_names[token] for token in tokens],
            "token_logprobs": [entry.logprob if entry else None for entry in entries],
            "top_logprobs": [
                self._top(token, entry) if entry else None for token, entry in zip(tokens, entries, strict=True)
            ],
            "text_offset": [self.offsets[completion].of_next(piece) for piece in pieces],
        }

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        """The alternatives, and the token itself if it is not among them."""
        names = self.model.token_names
        pairs: Iterable[tuple[int, float]] = zip(entry.top_ids, entry.top_logprobs, strict=True)
        return {names[id]: logprob for id, logprob in pairs} | {names[token]: entry.logprob}


async def completions(request: Request) -> Response:
    """Continues one prompt or several, for OpenAI's clients."""
    body = await read_body(request, CompletionsBody)
    context = context_of(request)
    defaults = context.model.sampling_defaults
    length = {} if "max_tokens" in defaults else {"max_tokens": body.max_tokens}  # this route has its own default
    params = body.sampling_params(**length)
    context.field_names |= body.constraint_fields()
    prepared = await prepare_request(request, body.prompts, params, body.stream)
    formatter = CompletionsFormatter(context, body.stream_options)
    return GenerationResponse(request, prepared, formatter, body.stream)


def _model_card(model: ModelInfo) -> ModelCard:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "gpt2-server",
        "parent": None,
        "root": model.hub_id or model.name,
        "max_model_len": model.context,
    }


async def list_models(request: Request) -> Response:
    """The models that are served."""
    return json_response(ModelList(object="list", data=list(map(_model_card, context_of(request).worker.models))))


async def retrieve_model(request: Request, id: str) -> Response:
    """One model. If only one is served, any name will do."""
    return json_response(_model_card(context_of(request).select_model(id)))
