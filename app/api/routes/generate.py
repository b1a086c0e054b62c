"""POST /generate, whose replies are those of the library."""

from typing import Annotated, ClassVar, TypedDict

from fastapi import Request, Response

from app.api.body import RequestBody, SamplingBody, read_body
from app.api.encoding import event, json_response
from app.api.routes import tgi
from app.api.streaming import Formatter, GenerationResponse, prepare_request
from model.engine.client import Generation, News, Usage
from model.engine.results import Choice, events_of, result_of
from model.validation import Items, Text, expecting


class GenerateBody(SamplingBody, RequestBody):
    """`max_new_tokens` is another name for `max_tokens`. An unknown field is an error."""

    ignores_unknown: ClassVar = False

    prompt: Annotated[Text | Items[int], expecting("text or a list of token ids")]


class OneChoiceReply(Choice, kw_only=True):
    """The reply when `n` is 1. `healed_tokens` is how many of the prompt's last tokens `token_ids` replace."""

    seed: int
    usage: Usage


class ChoicesReply(TypedDict):
    """The reply when `n` is above 1."""

    seed: int
    usage: Usage
    choices: list[Choice]


class GenerateFormatter(Formatter):
    def whole(self, generation: Generation) -> Response:
        return json_response(result_of(generation).as_reply())

    def events(self, generation: Generation, news: News) -> list[bytes]:
        return list(map(event, events_of(generation, news)))


async def generate(request: Request) -> Response:
    """Continues a prompt, whole or as server-sent events. A body with `inputs` is read as TGI's."""
    body = await read_body(request, GenerateBody, tgi.TgiBody)
    if isinstance(body, tgi.TgiBody):
        return await tgi.respond(request, body, body.stream)
    assert isinstance(body, GenerateBody)
    prepared = await prepare_request(request, [body.prompt], body.sampling_params(), body.stream)
    return GenerationResponse(request, prepared, GenerateFormatter(), body.stream)
