"""One continuation as its client sees it: the engine's tokens go in, and text and a reason to finish come out."""

from functools import cached_property
from typing import Literal

from model.engine.detokenize import Detokenizer
from model.engine.model_info import ModelInfo
from model.engine.request import Ending, Logprobs, Request

Finish = Literal["length", "eos", "stop"]
FinishReason = Literal["length", "stop"]  # as a reply words it
FINISHES: dict[Ending, Finish] = {"length": "length", "eos": "eos", "complete": "stop"}


class Completion:
    def __init__(
        self, request: Request, index: int, model: ModelInfo, stops: list[str], first: "Completion | None"
    ) -> None:
        """`stops` is sorted. `first` is the first completion of the same prompt, unless this is it."""
        self.params = request.params
        self.index = index  # in the request
        self.model = model
        self._first = first
        self.prompt = request.prompts[index // request.samples]
        scored = request.prompt_logprobs is not None
        self._prompt_logprobs_due = len(self.prompt.tokens) - self.prompt.score_from if scored else 0
        self._detokenizer = Detokenizer(stops, self.params.include_stop_str_in_output)
        self._decode = model.decode_stream(self.prompt.tokens)
        self._healed = b"".join(model.pieces[token] for token in self.prompt.healed)  # until it has come again
        self._redrawn = b""
        # From the engine.
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = first.prompt_logprobs if first else []
        self.ending: Ending | None = None
        # Made by `detokenize`.
        self.pieces: list[bytes] = []  # the bytes that each token added
        self.texts: list[str] = []  # the text that could be sent with each token
        self.finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @cached_property
    def prompt_text(self) -> str:
        return self._first.prompt_text if self._first else self.model.decode(self.prompt.tokens[self.prompt.added :])

    @property
    def prompt_pieces(self) -> list[bytes]:
        """The bytes that each of the prompt's tokens has in `prompt_text`."""
        written = self.prompt.tokens[self.prompt.added :]
        return [b""] * self.prompt.added + list(map(self.model.decode_stream([]), written))

    @property
    def finish_reason(self) -> FinishReason | None:
        return "stop" if self.finish == "eos" else self.finish

    @property
    def mean_logprob(self) -> float:
        return sum(entry.logprob for entry in self.logprobs) / max(len(self.logprobs), 1)

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return len(self.prompt_logprobs) < self._prompt_logprobs_due

    def detokenize(self) -> range:
        """Turns the tokens that have arrived into text, and returns their positions. Those after a stop are dropped."""
        params = self.params
        first = len(self.texts)
        last = len(self.tokens) - 1 if self.ending else None
        for position in range(first, len(self.tokens)):
            token = self.tokens[position]
            is_stop_token = token in params.stop_token_ids
            is_hidden = (
                (params.skip_special_tokens and token in self.model.special_ids)
                or (is_stop_token and not params.include_stop_str_in_output)
                or (position == last and self.ending == "eos")
            )
            piece = b"" if is_hidden else self._decode(token)
            if self._healed:
                piece = self._without_healed(piece, position)
            self.pieces.append(piece)
            is_last = is_stop_token or position == last
            self.texts.append(self._detokenizer.feed(piece, is_last, may_stop=position + 1 >= params.min_tokens))
            if is_stop_token or self._detokenizer.stopped:
                del self.tokens[position + 1 :]
                del self.logprobs[position + 1 :]
                self.finish = "stop"
                return range(first, position + 1)
        if self.ending:
            self.finish = FINISHES[self.ending]
        return range(first, len(self.texts))

    def _without_healed(self, piece: bytes, position: int) -> bytes:
        """The prompt has the healed bytes already, and any space that the tokenizer puts before them."""
        self._redrawn += piece
        _, found, rest = self._redrawn.partition(self._healed)
        if found or position + 1 == len(self.prompt.healed):
            self._healed = b""
        return rest
