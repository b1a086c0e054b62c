"""POST /generate, whose replies are those of the library."""

from typing import Annotated, ClassVar

from fastapi import Request, Response

from app.api.body import RequestBody, SamplingBody, read_body
from app.api.encoding import event, json_response
from app.api.routes import tgi
from app.api.streaming import Formatter, GenerationResponse, prepare_request
from model.engine.client import Generation, News
from model.engine.results import events_of, result_of
from model.validation import Items, Text, expecting


class GenerateBody(SamplingBody, RequestBody):
    """`max_new_tokens` is another name for `max_tokens`. An unknown field is an error."""

    example: ClassVar = {"prompt": "One, two, three,", "max_tokens": 3}
    ignores_unknown: ClassVar = False

    prompt: Annotated[Text | Items[int], expecting("text or a list of token ids")]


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
