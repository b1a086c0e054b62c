"""What a client gives the engine, and what it gets back. All of it can travel between processes as MessagePack."""

from typing import Literal

from msgspec import Struct

from model.backends.step import Column
from model.sampling_params import SamplingParams

# What a request that draws nothing finds out about its prompts: see measures.py.
Measure = Literal["logprobs", "boundaries", "details", "mean"]
SCORE_COLUMNS = {
    "logprobs": [Column.LOGPROB],
    "boundaries": [Column.LOGPROB, Column.BOUNDARY],
    "details": [Column.LOGPROB, Column.ENTROPY, Column.RANK],
}


class Prompt(Struct, omit_defaults=True):
    tokens: list[int]  # what the engine reads
    added: int = 0  # how many of the first tokens are start tokens, which the user did not write
    healed: list[int] = []  # the tokens that healing took off the end: the new text has to begin with theirs
    score_from: int = 1  # the first position whose log-probability is wanted, if the prompt's are


class Request(Struct, tag=True, kw_only=True):
    """A request that `prepare` has checked. The engine trusts all of it."""

    id: int = 0  # its sequences, `samples` for each prompt in turn, are numbered from here on
    prompts: list[Prompt]
    params: SamplingParams
    prompt_tokens: int = 0  # as reported in the usage
    constraint: str | None = None  # the name of the option that holds one, such as "regex"
    grammar: str | None = None  # llguidance's form of it
    bad_token_runs: list[list[int]] = []  # `bad_words`, tokenized
    tenant: bytes = b""  # only requests of the same tenant share cached prefixes
    measure: Measure | None = None

    @property
    def samples(self) -> int:
        return self.params.samples

    @property
    def width(self) -> int:
        """The sequences that run for each prompt."""
        return max(self.samples, self.params.num_beams)

    @property
    def logprobs(self) -> int | None:
        """The alternatives to score each new token with, or None for no scores. Choosing the best takes scores."""
        if self.params.logprobs is None and self.samples > self.params.n:
            return 0
        return self.params.logprobs

    @property
    def prompt_logprobs(self) -> int | None:
        """The same for the prompt's tokens."""
        return self.params.logprobs if self.params.echo else None


class Cancel(Struct, tag=True):
    ids: list[int]  # of sequences


class Logprobs(Struct, array_like=True, gc=False):
    """A token's log-probability, and the likeliest tokens in its place, before any option has changed them."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


Ending = Literal["length", "eos", "complete", "not_finite"]  # "complete": its grammar allows nothing more


class StepOutput(Struct, omit_defaults=True):
    """All that one step did for one client. Each entry comes with the id of its sequence."""

    ids: list[int] = []
    tokens: list[int] = []  # one for each of `ids`
    logprobs: list[tuple[int, Logprobs]] = []
    prompt_logprobs: list[tuple[int, Logprobs]] = []
    endings: list[tuple[int, Ending]] = []  # they come after the tokens
    measured: list[tuple[int, bytes]] = []  # all that a measuring sequence puts out, in place of an ending
    errors: list[tuple[int, str]] = []  # why a sequence's grammar cannot be followed
    refused: list[int] = []  # the ids of requests that found the queue full
