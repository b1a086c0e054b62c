"""POST /score, whose replies are those of the library."""

from collections.abc import Iterator
from typing import ClassVar, TypedDict

from fastapi import Request, Response
from pydantic import Field, SkipValidation

from app.api.body import read_body
from app.api.context import context_of
from app.api.encoding import encoded_one_by_one, json_response
from app.api.measuring import MeasureBody, check_count, respond
from model.engine.client import Usage
from model.engine.scoring import Score, Scorer
from model.engine.tasks import named_tasks
from model.inputs import read_contexts, read_texts
from model.scoring_params import ScoreParams


class ScoreBody(MeasureBody, ScoreParams):
    """An unknown field is an error."""

    ignores_unknown: ClassVar = False

    text: SkipValidation[str | list[str]] = Field(description="A text, or a list of them.")
    context: SkipValidation[str | list[str]] = Field(
        default="", description="What comes before the text, and is not scored: one for all, or one for each."
    )


class ScoreReply(TypedDict):
    """A score for each text. Log-probabilities are in nats, and offsets are in characters."""

    scores: list[Score]


def _write(scores: Iterator[Score], usage: Usage) -> Response:
    reply: ScoreReply = {"scores": encoded_one_by_one(scores)}
    return json_response(reply)


async def score(request: Request) -> Response:
    """The log-probability of each text, and of its words or tokens."""
    body = await read_body(request, ScoreBody)
    check_count(body.text, "text")
    check_count(body.context, "context")
    texts = read_texts(body.text)
    contexts = read_contexts(body.context, len(texts.items))
    scorer = Scorer(context_of(request).model, body)
    tasks = named_tasks(lambda index: scorer.task(texts.items[index], contexts.items[index]), texts, contexts)
    characters = sum(map(len, [*texts.items, *contexts.items])) + len(texts.items) * len(body.separator)
    return await respond(request, body, tasks, characters, _write)
