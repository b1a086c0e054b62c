"""One continuation of one prompt, and the queue in which such sequences wait."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from app.engine.messages import Submit
from model.backends.step import Floats, Ints


@dataclass(eq=False, slots=True)
class Sequence:
    owner: int  # the worker that asked
    id: int
    request: Submit  # without its prompts
    prompt: Ints  # what is read on admission: after the window has slid, the newest half of it
    healed: bytes
    score_from: int | None  # the first position in `prompt` to score
    key: int  # the random bits of (seed, choice)
    leader: "Sequence | None"  # an earlier choice for the same prompt
    queued_at: float
    biases: tuple[NDArray[np.intp], Floats] | None  # `logit_bias` as ids and values, converted once
    dropped: int = 0  # tokens that have slid out of the window
    generated: int = 0  # tokens drawn before the window last slid
    slot: int | None = None
    pages: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        """The tokens still to draw after `prompt`."""
        return self.request.options.max_tokens - self.generated


def sequences_of(owner: int, request: Submit) -> Iterator[Sequence]:
    """A prompt gives the same choices in a list as alone. Only if it stands there twice do its choices count on."""
    prompts, request.prompts = request.prompts, []  # arrays take a tenth of the memory while they wait
    choices: dict[tuple[bytes, bytes], int] = {}
    scoring, now = request.options.prompt_logprobs is not None, time.monotonic()
    bias = request.options.logit_bias
    biases = (np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)) if bias else None
    for number, prompt in enumerate(prompts):
        tokens, leader = np.array(prompt.tokens, np.int32), None
        text = tokens.tobytes(), prompt.healed
        for choice in range(request.n):
            choices[text] = choices.get(text, -1) + 1
            digest = hashlib.blake2b(b"%d,%d" % (request.seed, choices[text]), digest_size=8).digest()
            sequence = Sequence(
                owner,
                request.id + number * request.n + choice,
                request,
                tokens,
                prompt.healed,
                score_from=prompt.score_from if scoring and not leader and prompt.score_from < len(tokens) else None,
                key=int.from_bytes(digest, "little", signed=True),
                leader=leader,
                queued_at=now,
                biases=biases,
            )
            leader = leader or sequence
            yield sequence


class Queue:
    """Requests take turns, one sequence each, in the order they came: a large one neither starves nor blocks."""

    def __init__(self) -> None:
        self.requests: OrderedDict[tuple[int, int], OrderedDict[Sequence, None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self.requests)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        request = sequence.owner, sequence.request.id
        self.requests.setdefault(request, OrderedDict())[sequence] = None
        if first:
            self.requests.move_to_end(request, last=False)
            self.requests[request].move_to_end(sequence, last=False)

    def next(self) -> Sequence:
        return next(iter(next(iter(self.requests.values()))))

    def remove(self, sequence: Sequence) -> None:
        """Its request, if anything is left of it, goes to the back."""
        request = sequence.owner, sequence.request.id
        waiting = self.requests.pop(request)
        del waiting[sequence]
        if waiting:
            self.requests[request] = waiting
