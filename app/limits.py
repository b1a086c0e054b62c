"""The most that one HTTP request may hold. model/limits.py has the limits of a generation."""

HEAD_BYTES = 2**20  # the request line and headers
HEADERS = 256
PIPELINED = 16  # requests that wait on one connection behind the one being answered
BODY_BYTES = 8 * 2**20
MESSAGES = 4096
