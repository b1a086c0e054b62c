"""Models that need no network: the real weights if they are cached, and otherwise random ones in their shape."""

import itertools
import json
import string
from pathlib import Path

import torch
from filelock import FileLock
from tokenizers import ByteLevelBPETokenizer

from benchmarks.common import TEXT
from model.checkpoints import open_checkpoint
from model.checkpoints.assemble import skeleton
from model.errors import UserError
from model.files import write_json
from model.networks.config import Config
from model.networks.gpt2 import GPT

LEARNED_TOKENS = 3200  # with these, the workloads' prompts are about as many tokens as with GPT-2's own
TINY = Config(vocab_size=4096, width=32, layers=1, heads=2)


def find_model(size: str, folder: Path, tiny: bool) -> str:
    """A name or path to give to `gpt2-server`. Random weights do the same work as real ones."""
    if not tiny:
        try:
            open_checkpoint(size)
        except UserError:
            pass
        else:
            return size
    path = folder / ("random-tiny" if tiny else f"random-{size}")
    with FileLock(folder / "lock"):  # several parts may ask at once
        if not path.exists():
            config = TINY if tiny else Config.of_size(size)
            unfinished = path.with_suffix(".unfinished")
            write_random_weights(unfinished, config)
            write_tokenizer(unfinished, config.vocab_size)
            unfinished.rename(path)
    return str(path)


def write_random_weights(folder: Path, config: Config) -> None:
    """Every matrix is a view of one pool of random numbers, so even the largest model takes a second to write."""
    shapes = {name: parameter.shape for name, parameter in skeleton(GPT, config).named_parameters()}
    largest = max(shape.numel() for shape in shapes.values())
    pool = 0.02 * torch.randn(largest + 64 * len(shapes), generator=torch.Generator().manual_seed(0))
    tensors = {}
    for number, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 1:
            tensors[name] = torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        else:  # transformers stores the blocks' matrices as [inputs, outputs]
            tensors[name] = pool[64 * number :][: shape.numel()].view(shape[::-1] if name.startswith("h.") else shape)
    if config.layers <= 12:  # `check` exports this model, and safetensors takes no tensors that overlap
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    sizes = {"vocab_size": config.vocab_size, "n_embd": config.width, "n_layer": config.layers, "n_head": config.heads}
    end_ids = dict.fromkeys(("bos_token_id", "eos_token_id"), config.vocab_size - 1)
    write_json(folder / "config.json", {"model_type": "gpt2", "n_positions": config.context, **sizes, **end_ids})
    torch.save(tensors, folder / "pytorch_model.bin")


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level BPE learned from the prompts' text, and filled up with made-up words."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], LEARNED_TOKENS, show_progress=False)
    tokenizer.save_model(str(folder))
    ids = tokenizer.get_vocab()
    merges = []
    words = ("".join(letters) for size in (2, 3, 4) for letters in itertools.product(string.ascii_letters, repeat=size))
    for word in words:
        if word not in ids:
            ids[word] = len(ids)
            merges.append(f"{word[:-1]} {word[-1]}\n")
        if len(ids) == vocab_size - 1:
            break
    (folder / "vocab.json").write_text(json.dumps(ids | {"<|endoftext|>": vocab_size - 1}))
    with (folder / "merges.txt").open("a", encoding="utf-8") as file:
        file.writelines(merges)
