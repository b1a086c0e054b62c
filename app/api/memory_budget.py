"""Bounds the memory that open requests hold in the whole server. A request that would pass the bound gets a 429.

Each request reserves the most that it can come to, before it takes it. The workers share the total through `Stats`.
"""

from app.api.metrics import RESERVED_BYTES
from model.engine.prepare import RequestSize
from model.engine.stats import Stats
from model.errors import UserError

# Upper estimates in bytes, for the worker and the engine together.
PER_REQUEST = 32_000
PER_BODY_BYTE = 48  # while it is parsed and tokenized: one unbroken word takes the most
PER_ARRIVING_BYTE = 3
PER_KEPT_BYTE = 10  # of the body, for options that are kept, such as biases and stops
PER_ECHOED_BYTE = 20  # as JSON, which may take six bytes for one, in several copies
PER_SEQUENCE = 3_000
PER_GRAMMAR = 1_000_000  # for each of a request's sequences that can run at once
PER_PROMPT_TOKEN = 50
PER_NEW_TOKEN = 300  # with its event, should the client be slow to read
PER_LOGPROB = 300

SMALL_BYTES = 1_000_000
LARGE_SHARE = 0.9  # of the budget: larger reservations leave the rest to small ones
LARGEST_SHARE = 0.8  # no request reserves more, so that any legal one fits if little else is open


class OutOfBudgetError(UserError):
    def __init__(self) -> None:
        super().__init__("The open requests hold all the memory that the server allows them. Try again shortly.")


def bytes_to_generate(size: RequestSize) -> int:
    tokens = size.read * PER_PROMPT_TOKEN + size.written * PER_NEW_TOKEN
    return size.sequences * PER_SEQUENCE + tokens + size.entries * PER_LOGPROB + size.echoed * PER_ECHOED_BYTE


class MemoryBudget:
    def __init__(self, limit: int, own: Stats, all_workers: list[Stats]) -> None:
        self.limit = limit
        self.own = own
        self.all_workers = all_workers

    def reserved(self) -> float:
        return sum(worker.value(RESERVED_BYTES) for worker in self.all_workers)


class MemoryReservation:
    """One request's share of the budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.size = 0

    def resize(self, size: int) -> None:
        budget = self.budget
        limit = budget.limit if size < SMALL_BYTES else int(LARGE_SHARE * budget.limit)
        size = min(size, int(LARGEST_SHARE * budget.limit))
        growth = size - self.size
        budget.own.add(RESERVED_BYTES, growth)  # before looking, so that two workers cannot both take the last of it
        if growth > 0 and budget.reserved() > limit:
            budget.own.add(RESERVED_BYTES, -growth)
            raise OutOfBudgetError
        self.size = size

    def release(self) -> None:
        self.resize(0)
