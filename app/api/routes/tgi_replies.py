"""The shapes of the replies in TGI's dialect. At run time they are plain dicts."""

from typing import Literal, NotRequired, TypedDict

TgiFinishReason = Literal["length", "eos_token", "stop_sequence"]


class TgiToken(TypedDict):
    id: int
    text: str
    logprob: float
    special: bool


class TgiPromptToken(TypedDict):
    """Nothing predicts the first token, so its `logprob` is null."""

    id: int
    text: str
    logprob: float | None


class TgiSummary(TypedDict):
    finish_reason: TgiFinishReason
    generated_tokens: int
    seed: int | None


class TgiSequence(TgiSummary):
    prefill: list[TgiPromptToken]
    tokens: list[TgiToken]
    top_tokens: NotRequired[list[list[TgiToken]]]


class TgiOtherSequence(TgiSequence):
    generated_text: str


class TgiDetails(TgiSequence):
    """`seed` is null if the text was not sampled. `best_of_sequences` holds the samples that were not chosen."""

    best_of_sequences: NotRequired[list[TgiOtherSequence]]


class TgiReply(TypedDict):
    """The reply to a body with `inputs`."""

    generated_text: str
    details: NotRequired[TgiDetails]


class TgiStreamDetails(TgiSummary):
    input_length: int


class TgiEvent(TypedDict):
    """One token, for a body with `inputs`. `generated_text` and `details` are null until the last event."""

    index: int
    token: TgiToken
    generated_text: str | None
    details: TgiStreamDetails | None
    top_tokens: NotRequired[list[TgiToken]]


class Info(TypedDict):
    """TGI's fields, and this server's own."""

    model_id: str
    model_sha: None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None
    device: str
    backend: str
    vocab_size: int
    has_tokenizer: bool
    has_chat_template: bool
    vocabulary_digest: str | None
    end_token_ids: tuple[int, ...]
    score_start_ids: list[int]
    sliding_window_length: int
