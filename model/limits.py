"""The most that one request may ask for. docs/operations.md lists these."""

PROMPTS = 256
CHOICES = 128  # n, or best_of
SEQUENCES = 2048  # prompts x choices
TEXTS = 2048  # to score, embed or classify
STOPS = 64  # strings, and as many ids
STOP_LENGTH = 512
BIASES = 4096
BAD_WORDS = 1024
BEAMS = 64
GRAMMAR_CHARACTERS = 262_144  # of a pattern, a schema, a grammar or all choices
HEALED_TOKENS = 8
ALTERNATIVES = 20
SLIDING_TOKENS = 32_768  # max_tokens, with a sliding window
TOKENS = 262_144  # the prompts, plus max_tokens for every choice
ECHOED_BYTES = 16 * 2**20  # each prompt's text, once for each of its choices
ENTRIES = 1_048_576  # in a reply: scored tokens x (1 + alternatives), or tokens with their offsets
