"""The shapes of the replies in OpenAI's dialect. At run time they are plain dicts."""

from typing import Literal, NotRequired, TypedDict

from model.engine.client import Usage
from model.engine.completion import FinishReason


class TextLogprobs(TypedDict):
    """Each list has an entry for each token. Nothing predicts the first token of an echoed prompt, so it has null."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class ChatAlternative(TypedDict):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class ChatToken(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class AssistantMessage(TypedDict):
    """In a stream, only a choice's first chunk has the `role`."""

    role: NotRequired[Literal["assistant"]]
    content: str


class _ChatChoiceFields(TypedDict):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChoice(_ChatChoiceFields):
    message: AssistantMessage


class ChatChunkChoice(_ChatChoiceFields):
    delta: AssistantMessage


class _Envelope(TypedDict):
    id: str
    created: int
    model: str


class _ReplyFields(_Envelope):
    seed: int
    usage: Usage


class _ChunkFields(_Envelope):
    seed: NotRequired[int]
    usage: NotRequired[Usage]


class CompletionsReply(_ReplyFields):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class CompletionsChunk(_ChunkFields):
    """One token. A choice's last chunk has the `seed`, and `stream_options` says which chunks have `usage`."""

    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatReply(_ReplyFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    dropped_messages: NotRequired[int]


class ChatChunk(_ChunkFields):
    """One token. A choice's last chunk has the `seed`, and `stream_options` says which chunks have `usage`."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    dropped_messages: NotRequired[int]


class ModelCard(TypedDict):
    """`root` is the model's hub name, if it has one. `max_model_len` is its context."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: None
    root: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
