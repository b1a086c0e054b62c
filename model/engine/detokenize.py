"""Bytes to text, a token at a time, with stop strings. The pieces always join up to the same whole."""

import codecs
from bisect import bisect_left


class Detokenizer:
    """Holds back bytes until their character is whole, and text for as long as it may be the start of a stop."""

    def __init__(self, stops: list[str], keep_stop: bool) -> None:
        """`stops` is sorted."""
        self.stops = stops
        self.keep_stop = keep_stop
        self.partial = b""  # the start of a character
        self.held = ""  # the end of the text that a stop begins with; already sent only if stops are kept
        self.stopped = False

    def feed(self, piece: bytes, last: bool = False, may_stop: bool = True) -> str:
        """The text that can be sent now. After the last piece nothing stays behind."""
        data = self.partial + piece
        text, used = codecs.utf_8_decode(data, "replace", last)
        self.partial = data[used:]
        if not self.stops:
            return text
        window = self.held + text
        sent = len(self.held) if self.keep_stop else 0
        found = [(start, stop) for stop in self.stops if (start := window.find(stop)) >= 0] if may_stop else None
        if found:
            start, stop = min(found)
            self.stopped = True
            return window[sent : start + len(stop)] if self.keep_stop else window[:start]
        safe = len(window) if last else self._first_possible_stop(window)
        self.held = window[safe:]
        return text if self.keep_stop else window[:safe]

    def _first_possible_stop(self, window: str) -> int:
        for start in range(len(window)):
            rest = window[start:]
            following = bisect_left(self.stops, rest + "\0")  # the first stop that could be longer than the rest
            if following < len(self.stops) and self.stops[following].startswith(rest):
                return start
        return len(window)
