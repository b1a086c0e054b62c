"""The processors that allow only some tokens."""

from model.backends.step import Ints
from model.engine.constraints import Bitmask, Constraint, bitmask_of
from model.engine.logits_processors.base import LogitsProcessor
from model.engine.logits_processors.edits import LogitEdits
from model.engine.model_info import ModelInfo
from model.engine.sequence import Sequence
from model.engine.slots import Indices


class AllowedTokens(LogitsProcessor):
    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.vocab_size = model.vocab_size
        self.masks: dict[int, Bitmask] = {}  # by slot

    def start(self, slot: int, sequence: Sequence) -> bool:
        if allowed := sequence.request.params.allowed_token_ids:
            self.masks[slot] = bitmask_of(allowed, self.vocab_size)
        return bool(allowed)

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        edits.allow_only(rows, [self.masks[slot] for slot in slots.tolist()])


class TokenHealing(LogitsProcessor):
    """Makes the text begin with what was taken off the prompt's end.

    Each draw is either the prompt's own next token, or one that begins with all that is still missing.
    """

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.model = model
        self.missing: dict[int, list[list[int]]] = {}  # by slot: the tokens still missing after each draw so far

    def start(self, slot: int, sequence: Sequence) -> bool:
        self.missing[slot] = [sequence.healed]
        return bool(sequence.healed)

    def append(self, slots: Indices, tokens: Ints) -> None:
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            missing = self.missing[slot][-1]
            self.missing[slot].append(missing[1:] if missing[:1] == [token] else [])

    def retract(self, slots: Indices, tokens: Ints) -> None:
        for slot in slots.tolist():
            self.missing[slot].pop()

    def finished(self, slots: Indices) -> Indices:
        return slots[[not self.missing[slot][-1] for slot in slots.tolist()]]

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        for index, slot in enumerate(slots.tolist()):
            if missing := self.missing[slot][-1]:
                allowed = [missing[0], *self.model.tokens_beginning_with(missing)]
                edits.allow_only(rows[index : index + 1], [bitmask_of(allowed, self.model.vocab_size)])


class Grammar(LogitsProcessor):
    """The state is the sequence's `Constraint`, which stays with it when it is preempted or its window slides."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.real_tokens = bitmask_of(slice(None), model.vocab_size)
        self.end_tokens = bitmask_of(list(model.end_ids), model.vocab_size)
        self.constraints: dict[int, Constraint] = {}  # by slot

    def start(self, slot: int, sequence: Sequence) -> bool:
        self.constraints.pop(slot, None)
        if sequence.compiled_grammar is None or not sequence.remaining:
            return False
        if sequence.constraint is None:
            unwanted = self.end_tokens if sequence.request.params.ignore_eos else None
            sequence.constraint = Constraint(sequence.compiled_grammar, self.real_tokens, unwanted)
        self.constraints[slot] = sequence.constraint
        return True

    def append(self, slots: Indices, tokens: Ints) -> None:
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            self.constraints[slot].append(token)

    def retract(self, slots: Indices, tokens: Ints) -> None:
        for slot in slots.tolist():
            self.constraints[slot].retract()

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        edits.allow_only(rows, [self.constraints[slot].mask for slot in slots.tolist()])
