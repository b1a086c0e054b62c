"""A sequence: one continuation of one prompt, from its arrival in the engine to its end."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from model.backends.step import PAGE, Ints
from model.engine.constraints import Constraint
from model.engine.request import Prompt, Request
from model.engine.windows import kept_length, sliding_length, sliding_spans

if TYPE_CHECKING:
    from llguidance import LLMatcher

PROMPT_TOKENS_PER_DRAW = 4  # about this many tokens of a prompt take as long to read as one new token takes to draw


class Window(NamedTuple):
    """The tokens that a sequence reads when it is admitted."""

    tokens: Ints
    score_from: int | None = None  # the first position whose log-probability is wanted


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    client: int
    id: int
    request: Request  # without its prompts
    window: Window
    later_windows: list[Window]  # a long prompt is scored in several, and tokens are drawn only after the last
    healed: list[int]  # the tokens whose text it has yet to draw again
    key: int  # the random bits of its seed and its number among the samples
    leader: "Sequence | None"  # the first sample of the same prompt
    work: int  # an estimate for its whole request, in drawn tokens
    queued_at: float
    admitted_at: float | None = None  # the first time
    generated: int = 0  # tokens drawn before this window was made
    dropped: int = 0  # tokens that have slid out of the window
    preempted: bool = False  # since it last ran
    is_beam: bool = False  # it draws nothing, and only finds the likeliest next tokens
    compiled_grammar: "LLMatcher | None" = None
    constraint: Constraint | None = None  # its progress through that, from its first admission on
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    # In a request that measures.
    context_length: int = 0  # the rows before those that are measured
    context_key: tuple[bytes, bytes] | None = None  # its tenant and those tokens, unless the cache had them all
    measured: list[NDArray[Any]] = field(default_factory=list)

    @property
    def reusable(self) -> Ints:
        """The tokens that may come from the prefix cache. It holds no logits, so every pick has to be computed."""
        tokens, score_from = self.window
        return tokens[: self.context_length if self.request.measure else (score_from or len(tokens)) - 1]

    @property
    def worth_caching(self) -> Ints:
        """Of its window. Texts that are measured would only push the contexts that they share out of the cache."""
        if self.is_beam:  # the next round goes on from its last token
            return self.window.tokens
        return self.reusable if self.request.measure else self.window.tokens[:-1]

    @property
    def remaining(self) -> int:
        """The tokens still to draw after this window."""
        if self.is_beam:
            return 1
        return 0 if self.later_windows else self.request.params.max_tokens - self.generated

    def final_position(self, context: int) -> int:
        """Where the last token will stand before it ends, or goes on with another window."""
        slides = self.remaining and self.request.params.sliding_window
        if self.request.measure:  # its last token is never read, so it may stand beyond the context
            return len(self.window.tokens) - 1
        return min(len(self.window.tokens) + self.remaining, sliding_length(context) if slides else context) - 1

    def resume_from(self, tokens: Ints, keep: int) -> None:
        """`tokens` are its window and those drawn since. The newest `keep` of them become its next window."""
        drawn = tokens[len(self.window.tokens) :].tolist()
        self.generated += len(drawn)
        self.dropped += len(tokens) - keep
        self.window = Window(tokens[-keep:].copy())
        self.healed = self.healed[len(drawn) :] if self.healed[: len(drawn)] == drawn else []
        self.leader = None


def sequences_of(client: int, request: Request, context: int) -> Iterator[Sequence]:
    """A prompt gives the same samples in a list as alone. If it is there twice, its second samples are new ones."""
    prompts = request.prompts
    request = replace(request, prompts=[])  # arrays are smaller
    read = sum(len(prompt.tokens) for prompt in prompts)
    written = len(prompts) * request.width * request.params.max_tokens
    work = 1 + read // PROMPT_TOKENS_PER_DRAW + written
    now = time.monotonic()
    if request.measure:
        yield from _measuring_sequences(client, request, prompts, work, context)
        return
    drawn_before: Counter[tuple[bytes, tuple[int, ...]]] = Counter()
    for number, prompt in enumerate(prompts):
        tokens = np.array(prompt.tokens, np.int32)
        text = (tokens.tobytes(), tuple(prompt.healed))
        leader = None
        for sample in range(request.samples):
            scored = request.prompt_logprobs is not None and leader is None
            window, *later_windows = _windows_of(prompt, tokens, scored, request, context)
            sequence = Sequence(
                client=client,
                id=request.id + number * request.samples + sample,
                request=request,
                window=window,
                later_windows=later_windows,
                healed=prompt.healed,
                key=_random_key(request.params.seed, drawn_before[text] + sample),
                leader=leader,
                work=work,
                queued_at=now,
            )
            leader = leader or sequence
            yield sequence
        drawn_before[text] += request.samples


def _measuring_sequences(
    client: int, request: Request, prompts: list[Prompt], work: int, context: int
) -> list[Sequence]:
    """In the order in which to run them.

    A sequence waits while another computes the context that they share, and holds up the queue meanwhile. So the first
    reader of each of several contexts goes ahead, for as many contexts as the prefix cache can be trusted to keep.
    """
    now = time.monotonic()
    groups: dict[tuple[bytes, bytes] | None, int] = {}  # by context
    context_tokens = 0
    turns = {}
    for number, prompt in enumerate(prompts):
        tokens = np.array(prompt.tokens, np.int32)
        length = prompt.score_from - 1
        key = (request.tenant, tokens[:length].tobytes()) if length else None
        sequence = Sequence(
            client=client,
            id=request.id + number,
            request=request,
            window=Window(tokens, len(tokens) - 1 if request.measure == "mean" else prompt.score_from),
            later_windows=[],
            healed=[],
            key=0,
            leader=None,
            work=work,
            queued_at=now,
            context_length=length,
            context_key=key,
        )
        is_follower = key in groups
        if not is_follower:
            context_tokens += length + PAGE
            groups[key] = context_tokens // context
        turns[sequence] = (groups[key], is_follower)
    return sorted(turns, key=turns.__getitem__)


def _random_key(seed: int, sample: int) -> int:
    digest = hashlib.blake2b(b"%d,%d" % (seed, sample), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _windows_of(prompt: Prompt, tokens: Ints, scored: bool, request: Request, context: int) -> list[Window]:
    """Usually one. A prompt that is too long for that is scored whole, and then continued from its newest half."""
    params = request.params
    slides_at_once = params.sliding_window and params.max_tokens and len(tokens) >= sliding_length(context)
    if len(tokens) <= context and not slides_at_once:
        return [Window(tokens, prompt.score_from if scored and prompt.score_from < len(tokens) else None)]
    spans = sliding_spans(len(tokens), context) if scored else ()
    windows = [Window(tokens[span.start : span.end], span.first_scored - span.start) for span in spans]
    if params.max_tokens or not windows:
        windows.append(Window(tokens[-kept_length(context) :]))
    return windows
