"""Puts llguidance's errors into plain words. They quote its own names, and a grammar that the user never saw."""

import re

LONGEST_CAUSE = 300
NO_TOKEN = "the model has no token for what has to come next, or no text can fit"
TOO_COMPLEX = "it is too complex, so simplify it or lower its bounds"

_EXCERPT = re.compile(r"\n +\d+ \| .*|<non-verbose/>.*", re.DOTALL)  # all that follows the message itself
_POSITION = re.compile(r"(?:at )?(?P<line>\d+)\(\d+\): ")
_PATTERN_FAULT = re.compile(r".*(?:\nerror: |\(in regex\): )(?P<fault>.*)", re.DOTALL)
_LIMIT = re.compile(r"(lexer|parser) error: (too many|current row has)", re.IGNORECASE)


def cause_of(error: str, in_pattern: bool = False, in_lark: bool = False) -> str:
    """A clause on one line. The options say what the user wrote: only their own Lark has lines that they know."""
    cause = _EXCERPT.sub("", error)
    if cause.startswith("NoExtension"):
        return NO_TOKEN
    if _LIMIT.match(cause):
        return TOO_COMPLEX
    place = ""
    if position := _POSITION.match(cause):
        cause = cause[position.end() :]
        place = f" (line {position['line']})" if in_lark else ""
    if pattern := _PATTERN_FAULT.match(cause):
        cause = pattern["fault"] if in_pattern else f"in one of its patterns, {pattern['fault']}"
    return " ".join(cause.split())[:LONGEST_CAUSE].rstrip(".") + place
