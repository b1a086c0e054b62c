"""Formats that hold a GPT-2 and are not read here. Each is named, with a way to convert it."""

import re
from typing import NamedTuple

from model.errors import UserError


class OtherFormat(NamedTuple):
    name: str
    file_name: str  # a pattern
    magic: bytes | None  # how such a file begins
    advice: str


# transformers 5 reads no TensorFlow weights, and its last 4.x releases fail to save what they read from them.
_FORMATS = (
    OtherFormat(
        "a TensorFlow checkpoint",
        r".*\.(index|meta|data-\d+-of-\d+)",
        None,
        "install tensorflow, and in its folder run "
        'python -c "import numpy, tensorflow as tf; '
        "r = tf.train.load_checkpoint('.'); "
        "numpy.savez('model.npz', **{n: r.get_tensor(n) for n in r.get_variable_to_shape_map()})\"",
    ),
    OtherFormat(
        "a TensorFlow (Keras) file",
        r".*\.h5",
        b"\x89HDF",
        'in another environment install "transformers<4.49" torch tensorflow tf-keras, and in its folder run '
        'python -c "import transformers; '
        "transformers.GPT2LMHeadModel.from_pretrained('.', from_tf=True).save_pretrained('.')\"",
    ),
    OtherFormat(
        "a GGUF file",
        r".*\.gguf",
        b"GGUF",
        "install gguf and accelerate, and in its folder run "
        'python -c "import glob, torch, transformers; '
        "m = transformers.GPT2LMHeadModel.from_pretrained('.', gguf_file=glob.glob('*.gguf')[0]); "
        "torch.save({'model': m.state_dict(), 'n_head': m.config.n_head}, 'model.pt')\"",
    ),
    OtherFormat(
        "a compiled graph (ONNX, TensorFlow Lite, SavedModel or Core ML)",
        r".*\.(onnx|tflite|mlmodel|mlpackage)|onnx|saved_model\.pb",
        None,
        "give the checkpoint that it was exported from",
    ),
)


def refuse_by_name(file_name: str, origin: str) -> None:
    for each in _FORMATS:
        if re.fullmatch(each.file_name, file_name):
            raise _refusal(each, origin)


def refuse_by_contents(head: bytes, origin: str) -> None:
    for each in _FORMATS:
        if each.magic and head.startswith(each.magic):
            raise _refusal(each, origin)


def _refusal(found: OtherFormat, origin: str) -> UserError:
    return UserError(f"{origin} holds {found.name}, which cannot be read as it is: {found.advice}")
