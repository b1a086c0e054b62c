"""What the HTTP workers and the engine say to each other. Importing this does not import torch."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from model.tokenizers.tokenizer import Vocabulary


class Options(msgspec.Struct, omit_defaults=True, kw_only=True):
    """How to continue a prompt. The engine trusts these values: they are validated where they come in."""

    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # the engine only keeps these from coming before `min_tokens`
    ignore_eos: bool = False
    sliding_window: bool = False
    logprobs: int | None = None  # score each new token, with this many alternatives
    prompt_logprobs: int | None = None  # and the same for the prompt's tokens


class Prompt(msgspec.Struct, omit_defaults=True):
    tokens: list[int]
    healed: bytes = b""  # what token healing took off the end: the first new token has to begin with it
    score_from: int = 1  # the first position that `prompt_logprobs` scores


class Submit(msgspec.Struct, tag=True):
    """One request. Its sequences, `n` for each prompt in turn, are numbered from `id` on."""

    id: int
    prompts: list[Prompt]
    options: Options
    n: int = 1
    seed: int = 0
    tenant: bytes = b""  # only requests of the same tenant share cached prefixes


class Cancel(msgspec.Struct, tag=True):
    ids: list[int]


class ModelInfo(msgspec.Struct):
    """The engine's first message to a worker. A worker serves nothing before it has this."""

    name: str
    hub_id: str | None
    context: int
    vocab_size: int
    vocabulary: Vocabulary | None
    device: str
    backend: str
    max_batch: int


class Score(msgspec.Struct, array_like=True):
    """A token's log-probability, and the likeliest tokens in its place, before any option has changed them."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


Ending = Literal["length", "eos"]


class Update(msgspec.Struct, omit_defaults=True):
    """All that one step did for one worker. Scores belong to the tokens, and endings come after them."""

    ids: list[int] = []  # whose each token is
    tokens: list[int] = []
    scores: list[tuple[int, Score]] = []
    prompt_scores: list[tuple[int, Score]] = []
    endings: list[tuple[int, Ending]] = []
    refused: list[int] = []  # requests that found the queue full


def frame(message: msgspec.Struct) -> bytes:
    """A message as it goes down a socket: its length, then MessagePack."""
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(4, "little") + payload


class Frames:
    """Puts the bytes from a socket back together into messages."""

    def __init__(self, kind: Any) -> None:
        self.decoder, self.buffer = msgspec.msgpack.Decoder(kind), bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self.buffer += data
        while len(self.buffer) >= (end := 4 + int.from_bytes(self.buffer[:4], "little")):
            payload = self.buffer[4:end]
            del self.buffer[:end]
            yield self.decoder.decode(payload)
