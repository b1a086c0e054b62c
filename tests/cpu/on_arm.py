"""What CI checks on aarch64. `.ci/arm` runs it under qemu-user; `make test` leaves it out."""

import os

from model import LLM
from model.backends.cpu.instructions import INSTRUCTIONS
from tests.cpu.fingerprint import fingerprint


def test_arm_computes_the_same_bits_as_the_host():
    assert INSTRUCTIONS.name.startswith("NEON")
    assert fingerprint() == os.environ["GPT2_HOST_FINGERPRINT"].split()[0]


def test_gpt2_counts_on():
    with LLM("gpt2", weights="int8", max_batch=1) as llm:
        assert llm.generate("One, two, three,", max_tokens=3, temperature=0).text == " four, five"
