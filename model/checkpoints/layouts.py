"""The ways in which GPT-2's implementations name and arrange the same weights. Each says how it differs from ours."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from model.checkpoints.contents import Contents
from model.errors import UserError
from model.networks.config import Activation

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^./])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|transformer)\.")
_MASK = re.compile(r"(.*\.)?(attn?\.(bias|masked_bias|tril)|(causal_)?mask)")
_SPARE_COPY = re.compile(r"(?<![a-z])(ema|swa|opt|optim|optimizer|avg|average|averaged)(?![a-z])")


class Layout:
    renames: ClassVar[dict[str, str]] = {}  # a pattern in our names: their spelling, applied in order
    qkv: tuple[str, ...] = ("c_attn",)  # the projections that together make our c_attn
    transposed = False  # the blocks' matrices are (in, out)
    tied = True  # the head may be left out of the file
    optional_biases = True
    activation: Activation = "gelu_tanh"
    activation_in_doubt = False  # code with either GELU saves such files
    eps = 1e-5

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        self.tensors, self.settings = tensors, dict(settings)

    @classmethod
    def names(cls, ours: str) -> list[str]:
        """The names of the tensors that, end to end, make the one that we call `ours`."""
        for pattern, theirs in cls.renames.items():
            ours = re.sub(pattern, theirs, ours)
        return [ours.replace("c_attn", part) for part in cls.qkv] if "c_attn" in ours else [ours]

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        """Asked once one of its embeddings has been found, to tell apart layouts that name them alike."""
        return True

    def get(self, ours: str) -> Tensor | None:
        return self.tensors.get(self.names(ours)[0])


class BigramTable(Layout):
    renames: ClassVar = {"wte": "token_embedding_table"}

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return list(tensors) == cls.names("wte.weight")


class HuggingFace(Layout):
    transposed = True
    optional_biases = False

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        fused = [tensor for name, tensor in tensors.items() if name.endswith("c_attn.weight") and tensor.ndim == 2]
        return any(tensor.shape[1] == 3 * tensor.shape[0] for tensor in fused)


class NanoGPT(Layout):
    """llm.c's files are read into this layout too."""

    activation: Activation = "gelu_erf"

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        if {"step", "val_loss", "n_embd"} <= settings.keys() and "bias" not in settings:
            self.activation = "gelu_tanh"  # build-nanogpt: the same names, but other things saved beside them
        else:
            self.activation_in_doubt = "bias" not in settings  # which nanoGPT's own files record


class FusedQKV(Layout):
    renames: ClassVar = {"wte": "token_embedding_table", "wpe": "pos_embedding_table"}
    tied = False
    activation: Activation = "gelu_erf"


class SplitQKV(Layout):
    """The style of Sebastian Raschka's LLMs-from-scratch."""

    renames: ClassVar = {
        "wte": "tok_emb",
        "wpe": "pos_emb",
        "lm_head": "out_head",
        r"^h\.": "trf_blocks.",
        r"(ln_.)\.weight": r"\1.scale",
        r"(ln_.)\.bias": r"\1.shift",
        "ln_f": "final_norm",
        "ln_": "norm",
        r"attn\.c_proj": "att.out_proj",
        r"attn\.c_attn": "att.c_attn",
        r"mlp\.c_fc": "ff.layers.0",
        r"mlp\.c_proj": "ff.layers.2",
    }
    qkv = ("W_query", "W_key", "W_value")
    tied = False


class Flax(Layout):
    renames: ClassVar = {
        r"^h\.": "",
        r"(w.e)\.weight": r"\1.embedding",
        r"(ln_.)\.weight": r"\1.scale",
        r"(c_\w+)\.weight": r"\1.kernel",
    }
    transposed = True
    eps = 1e-6

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(dict(tensors), settings)
        for name, tensor in tensors.items():
            if name.endswith("attn.c_proj.kernel") and tensor.ndim == 3:  # [heads, head width, width]
                self.settings["n_head"] = len(tensor)
                self.tensors[name] = tensor.flatten(0, 1)


_LAYOUTS = (BigramTable, HuggingFace, NanoGPT, FusedQKV, SplitQKV, Flax)


def recognise(contents: Contents) -> Layout:
    """Finds the model by its embeddings, however deep it lies and whatever has been put before its names."""
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in contents.tensors.items()}
    for layout in _LAYOUTS:
        embeddings = "|".join(layout.names(f"{table}.weight")[0].replace(".", "[./]") for table in ("wte", "wpe"))
        pattern = re.compile(rf"(|.*[./])(?:{embeddings})")
        prefixes = {match[1] for name in tensors if (match := pattern.fullmatch(name))}
        if prefixes and layout.recognises(found := _model_among(tensors, prefixes, contents.origin)):
            return layout(found, contents.settings)
    seen = f"tensors such as {next(iter(contents.tensors))!r}" if tensors else "no tensors"
    raise UserError(f"{contents.origin} holds {seen}, not a GPT-2 in a known layout: see docs/checkpoints.md.")


def _model_among(tensors: dict[str, Tensor], prefixes: set[str], origin: str) -> dict[str, Tensor]:
    """The model's tensors under their bare names, with any strangers in the same dict, which must not go unseen."""
    chosen, *rivals = sorted([prefix for prefix in prefixes if not _SPARE_COPY.search(prefix)] or prefixes)
    if rivals:
        raise UserError(f"{origin} holds several models ({chosen!r} and {rivals[0]!r}): save the one you want alone.")
    holder = chosen[: chosen.rfind("/") + 1]
    spares = tuple(prefix for prefix in prefixes if not chosen.startswith(prefix))
    found = {
        name.removeprefix(chosen if name.startswith(chosen) else holder).replace("/", "."): tensor
        for name, tensor in tensors.items()
        if name.startswith(holder) and not name.startswith(spares)
    }
    return {name: tensor for name, tensor in found.items() if not _MASK.fullmatch(name)}
