"""The queue in which sequences wait for a slot."""

from collections import OrderedDict

from model.engine.sequence import Sequence

RequestKey = tuple[int, int]  # its client and its id


class WaitingQueue:
    """Requests take turns in the order they came. Each starts one sequence in its turn, and then goes to the back."""

    def __init__(self) -> None:
        self._requests: OrderedDict[RequestKey, OrderedDict[Sequence, None]] = OrderedDict()
        self._work: dict[RequestKey, int] = {}

    def __len__(self) -> int:
        """In requests."""
        return len(self._requests)

    def add(self, sequence: Sequence, first: bool = False, first_of_request: bool = False) -> None:
        key = (sequence.client, sequence.request.id)
        self._requests.setdefault(key, OrderedDict())[sequence] = None
        self._work[key] = sequence.work
        if first:
            self._requests.move_to_end(key, last=False)
        if first or first_of_request:
            self._requests[key].move_to_end(sequence, last=False)

    def first(self) -> Sequence:
        """The sequence whose turn it is."""
        sequences = next(iter(self._requests.values()))
        return next(iter(sequences))

    def smallest(self) -> Sequence:
        """The next sequence of the request that asks for the least work."""
        key = min(self._work, key=self._work.__getitem__)
        return next(iter(self._requests[key]))

    def remove(self, sequence: Sequence) -> None:
        key = (sequence.client, sequence.request.id)
        del self._requests[key][sequence]
        if self._requests[key]:
            self._requests.move_to_end(key)
        else:
            del self._requests[key]
            del self._work[key]
