"""How messages travel between the engine and an HTTP worker: each is its length, then MessagePack."""

from collections.abc import Iterator
from typing import Any

import msgspec

from model.sampling_params import SamplingParams

LENGTH_BYTES = 4
_ENCODER = msgspec.msgpack.Encoder(enc_hook=SamplingParams.given)


def frame(message: msgspec.Struct) -> bytes:
    payload = _ENCODER.encode(message)
    return len(payload).to_bytes(LENGTH_BYTES, "little") + payload


class FrameReader:
    """Puts the bytes from a socket back together into messages."""

    def __init__(self, kind: Any) -> None:
        self.decoder = msgspec.msgpack.Decoder(kind, dec_hook=lambda _, values: SamplingParams.unchecked(values))
        self.buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self.buffer += data
        while len(self.buffer) >= (end := LENGTH_BYTES + int.from_bytes(self.buffer[:LENGTH_BYTES], "little")):
            payload = self.buffer[LENGTH_BYTES:end]
            del self.buffer[:end]
            yield self.decoder.decode(payload)
