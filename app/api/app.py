"""Every route, and the application that serves them."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from app.api.access import AccessRules
from app.api.body import Body
from app.api.context import WorkerState
from app.api.errors import handle_error
from app.api.middleware import Cors, RequestMiddleware
from app.api.routes import chat, embeddings, generate, health, openai, score, tgi, tokenize
from model.errors import UserError

SCHEMAS = "#/components/schemas/{model}"


class PlaygroundFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Content-Security-Policy"] = "default-src 'self'; frame-ancestors 'none'"
        response.headers["Cache-Control"] = "no-cache"  # or an upgrade would mix old modules with new
        return response


PLAYGROUND = PlaygroundFiles(directory=Path(__file__).parent.parent / "playground")


async def playground(request: Request) -> Response:
    """The playground."""
    return await PLAYGROUND.get_response("index.html", request.scope)


class Route(NamedTuple):
    path: str
    handler: Callable[..., Awaitable[Response]]
    bodies: tuple[type[Body], ...] = ()  # what it takes by POST. With none, it is a GET


ROUTES = [
    Route("/generate", generate.generate, (generate.GenerateBody, tgi.TgiBody)),
    Route("/score", score.score, (score.ScoreBody,)),
    Route("/classify", embeddings.classify, (embeddings.ClassifyBody,)),
    Route("/v1/embeddings", embeddings.embeddings, (embeddings.EmbeddingsBody,)),
    Route("/v1/completions", openai.completions, (openai.CompletionsBody,)),
    Route("/v1/chat/completions", chat.chat_completions, (chat.ChatBody,)),
    Route("/v1/models", openai.list_models),
    Route("/v1/models/{id:path}", openai.retrieve_model),
    Route("/", tgi.root, (tgi.TgiBody,)),
    Route("/generate_stream", tgi.generate_stream, (tgi.TgiBody,)),
    Route("/info", tgi.info),
    Route("/tokenize", tokenize.tokenize, (tokenize.TokenizeBody, tgi.TgiBody)),
    Route("/detokenize", tokenize.detokenize, (tokenize.DetokenizeBody,)),
    Route("/tokenizer_info", tokenize.tokenizer_info),
    Route("/health", health.health),
    Route("/ping", health.health),
    Route("/metrics", health.metrics),
    Route("/", playground),
]


def describe_bodies(document: dict[str, Any]) -> dict[str, Any]:
    """The handlers read their own bodies, so FastAPI cannot know about them."""
    bodies = {body for route in ROUTES for body in route.bodies}
    _, definitions = models_json_schema([(body, "validation") for body in bodies], ref_template=SCHEMAS)
    document["components"] = {
        "schemas": definitions["$defs"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{}, {"key": []}]
    for path, _, taken in ROUTES:
        if taken:
            names = [body.__name__ for body in taken]
            content = {
                "schema": {"anyOf": [{"$ref": SCHEMAS.format(model=name)} for name in names]},
                "examples": {name: {"value": definitions["$defs"][name]["examples"][0]} for name in names},
            }
            document["paths"][path]["post"]["requestBody"] = {
                "required": True,
                "content": {"application/json": content},
            }
    return document


def create_app(worker: WorkerState) -> ASGIApp:
    api = FastAPIOffline(
        title="gpt2-server",
        version=version("gpt2-server"),
        redoc_url=None,
        exception_handlers={UserError: handle_error, HTTPException: handle_error},
    )
    for path, handler, bodies in ROUTES:
        api.add_api_route(path, handler, methods=["POST" if bodies else "GET"])
    api.mount("/static", PLAYGROUND)
    routes_only = api.openapi
    api.openapi = lambda: describe_bodies(routes_only())  # type: ignore[method-assign]

    rules = AccessRules(worker.settings, worker.bound_address)
    app = RequestMiddleware(api, worker, rules)
    return Cors(app, rules) if rules.origins else app
