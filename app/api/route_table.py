"""Every route: its handler, and for /docs what it takes and gives."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Response

from app.api import examples
from app.api.body import Body
from app.api.routes import (
    chat,
    embeddings,
    generate,
    health,
    openai,
    openai_replies,
    playground,
    score,
    tgi,
    tgi_replies,
    tokenize,
)
from model.engine.results import Event


class Form(NamedTuple):
    """One way to call a route. A route that speaks two dialects has two."""

    body: type[Body] | None = None  # what it takes by POST. With none, it is a GET
    example: examples.Example = lambda _: {}
    replies: tuple[Any, ...] = ()  # the types of its reply as JSON
    event: Any = None  # the type of each event, if it can stream


class Route(NamedTuple):
    path: str
    handler: Callable[..., Awaitable[Response]]
    forms: list[Form]
    text_type: str | None = None  # the media type of a reply that is not JSON

    @property
    def method(self) -> str:
        return "POST" if self.forms[0].body else "GET"


GENERATE = Form(generate.GenerateBody, examples.generate, (generate.OneChoiceReply, generate.ChoicesReply), Event)
TGI = Form(tgi.TgiBody, examples.tgi, (tgi_replies.TgiReply,), tgi_replies.TgiEvent)
SCORE = Form(score.ScoreBody, examples.score, (score.ScoreReply,))
CLASSIFY = Form(embeddings.ClassifyBody, examples.classify, (embeddings.ClassifyReply,))
EMBEDDINGS = Form(embeddings.EmbeddingsBody, examples.embeddings, (embeddings.EmbeddingsReply,))
COMPLETIONS = Form(
    openai.CompletionsBody, examples.generate, (openai_replies.CompletionsReply,), openai_replies.CompletionsChunk
)
CHAT = Form(chat.ChatBody, examples.chat, (openai_replies.ChatReply,), openai_replies.ChatChunk)
TOKENIZE = Form(tokenize.TokenizeBody, examples.tokenize, (tokenize.TokenizeReply,))
TGI_TOKENIZE = Form(tgi.TgiBody, examples.tgi_tokenize, (list[tokenize.TgiTokenSpan],))
DETOKENIZE = Form(tokenize.DetokenizeBody, examples.detokenize, (tokenize.DetokenizeReply,))
TOKENIZER_INFO = Form(example=examples.tokenizer_info, replies=(tokenize.TokenizerInfo,))
HEALTH = Form(replies=(health.Health,))

ROUTES = [
    Route("/generate", generate.generate, [GENERATE, TGI]),
    Route("/score", score.score, [SCORE]),
    Route("/classify", embeddings.classify, [CLASSIFY]),
    Route("/v1/embeddings", embeddings.embeddings, [EMBEDDINGS]),
    Route("/v1/completions", openai.completions, [COMPLETIONS]),
    Route("/v1/chat/completions", chat.chat_completions, [CHAT]),
    Route("/v1/models", openai.list_models, [Form(replies=(openai_replies.ModelList,))]),
    Route("/v1/models/{id:path}", openai.retrieve_model, [Form(replies=(openai_replies.ModelCard,))]),
    Route("/", tgi.root, [TGI._replace(replies=(list[tgi_replies.TgiReply],))]),
    Route("/generate_stream", tgi.generate_stream, [TGI._replace(replies=())]),
    Route("/info", tgi.info, [Form(replies=(tgi_replies.Info,))]),
    Route("/tokenize", tokenize.tokenize, [TOKENIZE, TGI_TOKENIZE]),
    Route("/detokenize", tokenize.detokenize, [DETOKENIZE]),
    Route("/tokenizer_info", tokenize.tokenizer_info, [TOKENIZER_INFO]),
    Route("/health", health.health, [HEALTH]),
    Route("/ping", health.health, [HEALTH]),
    Route("/metrics", health.metrics, [Form()], text_type="text/plain"),
    Route("/", playground.playground, [Form()], text_type="text/html"),
]
