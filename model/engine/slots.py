"""What the engine keeps about each running sequence, in arrays with one entry for each slot.

A sequence keeps its slot from admission to release, so a step is planned with a few array operations however many run.
"""

import numpy as np
from numpy.typing import NDArray

from model.backends.step import LAST_DRAWN, Draws, Ints, pages_for
from model.engine.sequence import Sequence

Indices = NDArray[np.intp]  # NumPy converts any other type of index at each use

POSITION_STRIDE = np.int64(0x2545F4914F6CDD1D)  # any odd number: it spreads a sequence's positions over the keys
LOWEST_TEMPERATURE = 1e-6  # anything under it is greedy
NOT_SCORED = -1


class Slots:
    def __init__(self, count: int, context: int) -> None:
        self.free = list(reversed(range(count)))
        self.running: dict[int, Sequence] = {}  # by slot, the oldest first
        self.scored: set[int] = set()  # the slots that want log-probabilities
        self.edited: set[int] = set()  # the slots that have a logits processor at work
        self.measured: dict[int, Sequence] = {}  # by slot, those of requests that measure
        self.constrained: set[int] = set()  # the slots that follow a grammar
        self.beams: dict[int, Sequence] = {}  # by slot, the sequences of beam searches

        self.tokens = np.zeros((count, context + 1), np.int32)  # the last is for a measured row to predict
        self.page_table = np.zeros((count, pages_for(context)), np.int32)
        self.known = np.zeros(count, np.intp)  # tokens, counting one that is still being drawn, as LAST_DRAWN
        self.computed = np.zeros(count, np.intp)  # tokens whose keys and values are stored, or planned to be
        self.final = np.zeros(count, np.intp)  # the position of the last token that there can be
        self.releases = np.zeros(count, np.int64)  # tells whether a slot has changed hands since a step was planned

        self.clients = np.zeros(count, np.int32)
        self.ids = np.zeros(count, np.int64)
        self.work = np.zeros(count, np.int64)  # that of the sequence's request; 0 in a free slot
        self.heeds_eos = np.zeros(count, np.bool_)
        self.alternatives = np.zeros(count, np.int32)  # for each drawn token's log-probability, or NOT_SCORED
        self.sampling = Draws.greedy(count)

    @property
    def needs_logits(self) -> bool:
        """Whether any sequence reads or changes the logits before the draw."""
        return bool(self.edited or self.scored or self.measured or self.beams)

    def assign(self, sequence: Sequence, computed: int, final: int) -> int:
        slot = self.free.pop()
        self.running[slot] = sequence
        if sequence.compiled_grammar:
            self.constrained.add(slot)
        if sequence.is_beam:
            self.beams[slot] = sequence
        tokens = sequence.window.tokens
        self.tokens[slot, : len(tokens)] = tokens
        self.page_table[slot, : len(sequence.pages)] = sequence.pages
        self.known[slot] = len(tokens)
        self.computed[slot] = computed
        self.final[slot] = final

        request = sequence.request
        self.clients[slot] = sequence.client
        self.ids[slot] = sequence.id
        self.work[slot] = sequence.work
        self.heeds_eos[slot] = not request.params.ignore_eos
        self.alternatives[slot] = NOT_SCORED if request.logprobs is None else request.logprobs
        if request.logprobs is not None:
            self.scored.add(slot)
        if request.measure:
            self.measured[slot] = sequence
        else:
            self._set_sampling(slot, sequence)
        return slot

    def _set_sampling(self, slot: int, sequence: Sequence) -> None:
        params = sequence.request.params
        sampling = self.sampling
        sampling.keys[slot] = sequence.key ^ sequence.dropped  # each window of a long text has noise of its own
        sampling.temperatures[slot] = params.temperature if params.temperature >= LOWEST_TEMPERATURE else 0
        sampling.top_ks[slot] = params.top_k
        sampling.top_ps[slot] = params.top_p
        sampling.min_ps[slot] = params.min_p
        sampling.typical_ps[slot] = params.typical_p

    def release(self, slot: int) -> None:
        """The tokens stay readable until the slot is assigned again."""
        self.known[slot] = self.computed[slot] = self.final[slot] = self.work[slot] = 0
        self.releases[slot] += 1
        del self.running[slot]
        self.scored.discard(slot)
        self.edited.discard(slot)
        self.measured.pop(slot, None)
        self.constrained.discard(slot)
        self.beams.pop(slot, None)
        self.free.append(slot)

    def gaps(self) -> Indices:
        """How many known tokens each slot has yet to compute. The final token never is, since nothing follows it."""
        return np.minimum(self.known, self.final) - self.computed

    def settled_tokens(self, slot: int) -> Ints:
        """The slot's tokens, without one that is still being drawn."""
        tokens = self.tokens[slot, : self.known[slot]]
        return tokens[:-1] if tokens[-1] == LAST_DRAWN else tokens

    def draws(self, slots: Indices, positions: Indices) -> Draws:
        """How to draw the tokens at these positions."""
        sampling = self.sampling
        return Draws(
            keys=sampling.keys[slots] + positions * POSITION_STRIDE,
            temperatures=sampling.temperatures[slots],
            top_ks=sampling.top_ks[slots],
            top_ps=sampling.top_ps[slots],
            min_ps=sampling.min_ps[slots],
            typical_ps=sampling.typical_ps[slots],
        )
