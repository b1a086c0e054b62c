"""The ways in which GPT-2's implementations name and arrange the same weights. Each says how it differs from ours."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from model.checkpoints.contents import Contents
from model.errors import UserError
from model.networks.config import Activation

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into names, at any depth.
# "module._orig_mod.transformer.h.0.ln_1.weight" becomes "h.0.ln_1.weight".
_WRAPPERS = re.compile(
    r"(?<![^./])((_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|transformer[./])"
)
# The causal mask, which some code saves: "h.0.attn.bias", "blocks.0.sa.heads.1.tril", "trf_blocks.0.att.mask".
_MASK = re.compile(r"(.*\.)?(attn?\.(bias|masked_bias)|tril|(causal_)?mask)")
# The prefix of a second copy of the weights, which is not the model: "ema_model.", "opt_state/0/mu/".
_SPARE_COPY = re.compile(r"(?<![a-z])(ema|swa|opt|optim|optimizer|avg|average|averaged)(?![a-z])")
# The other names that the output matrix has had. The first is from the library that became transformers.
_HEAD_NAMES = ("lm_head.decoder", "lm_head", "head", "out_head", "output", "output_layer", "output_projection")

log = logging.getLogger("gpt2")


class Layout:
    """The example in each layout's docstring is its name for our "h.0.mlp.c_fc.weight"."""

    renames: ClassVar[dict[str, str]] = {}  # a pattern in our names: their spelling, applied in order
    qkv: tuple[str, ...] = ("c_attn",)  # the projections that together make our c_attn
    transposed = False  # the blocks' matrices are (in, out)
    tied = True  # the head may be left out of the file
    optional_biases = True
    activation: Activation = "gelu_tanh"
    activation_in_doubt = False  # code with either GELU saves such files
    eps = 1e-5

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        self.tensors = dict(tensors)
        self.settings = dict(settings)
        self._find_head()

    def _find_head(self) -> None:
        """Gives the output matrix this layout's name for it, if it has another."""
        embedding = self.get("wte.weight")
        if embedding is None or self.get("lm_head.weight") is not None:
            return
        for head in _HEAD_NAMES:
            if f"{head}.weight" in self.tensors and self.tensors[f"{head}.weight"].shape == embedding.shape:
                for part in ("weight", "bias"):
                    if f"{head}.{part}" in self.tensors:
                        self.tensors[self.names(f"lm_head.{part}")[0]] = self.tensors.pop(f"{head}.{part}")
                return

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
    """One square table, "token_embedding_table.weight"."""

    renames: ClassVar = {"wte": "token_embedding_table"}

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return list(tensors) == cls.names("wte.weight")


class HuggingFace(Layout):
    """Example: "h.0.mlp.c_fc.weight"."""

    transposed = True
    optional_biases = False

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        fused = [tensor for name, tensor in tensors.items() if name.endswith("c_attn.weight") and tensor.ndim == 2]
        return any(tensor.shape[1] == 3 * tensor.shape[0] for tensor in fused)


class NanoGPT(Layout):
    """Example: "h.0.mlp.c_fc.weight". llm.c's files are read into this layout too."""

    activation: Activation = "gelu_erf"

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        if {"step", "val_loss", "n_embd"} <= settings.keys() and "bias" not in settings:
            self.activation = "gelu_tanh"  # build-nanogpt: the same names, but other things saved beside them
        else:
            self.activation_in_doubt = "bias" not in settings  # which nanoGPT's own files record


class VideoLecture(Layout):
    """The gpt.py of Andrej Karpathy's video lecture, with a module a head. Example: "blocks.0.ffwd.net.0.weight"."""

    renames: ClassVar = {
        "wte": "token_embedding_table",
        "wpe": "position_embedding_table",
        r"^h\.": "blocks.",
        r"ln_(\d)": r"ln\1",  # ln_1 -> ln1
        r"attn\.c_proj": "sa.proj",
        r"attn\.c_attn": "sa.c_attn",
        r"mlp\.c_fc": "ffwd.net.0",
        r"mlp\.c_proj": "ffwd.net.2",
    }
    qkv = ("query", "key", "value")
    tied = False
    activation: Activation = "relu"
    # "blocks.0.sa.heads.3.key.weight" is head 3's part of "blocks.0.sa.key.weight".
    _PART = re.compile(r"(?P<attention>.*\.sa)\.heads\.(?P<head>\d+)\.(?P<rest>(query|key|value)\.(weight|bias))")

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        parts: dict[str, list[Tensor]] = {}
        for match in sorted(filter(None, map(self._PART.fullmatch, tensors)), key=lambda match: int(match["head"])):
            parts.setdefault(f"{match['attention']}.{match['rest']}", []).append(self.tensors.pop(match[0]))
        for name, heads in parts.items():
            self.settings["n_head"] = len(heads)
            self.tensors[name] = torch.cat(heads)
            if ".query." in name and settings.get("scale_attn_by_model_width"):
                self.tensors[name] = self.tensors[name].float() / math.sqrt(len(heads))
        if "scale_attn_by_model_width" not in settings:
            log.warning(
                "This file does not record how attention is scaled, so it gets gpt.py's k.shape[-1]**-0.5. If your "
                'code has the video\'s C**-0.5, put {"scale_attn_by_model_width": true} in a config.json beside it.'
            )

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return any(map(cls._PART.fullmatch, tensors))


class FirstMinGPT(Layout):
    """minGPT before it took transformers' names. Example: "blocks.0.mlp.0.weight"."""

    renames: ClassVar = {
        "wte": "tok_emb",
        r"wpe\.weight": "pos_emb",
        "lm_head": "head",
        r"^h\.": "blocks.",
        r"ln_(\d)": r"ln\1",  # ln_1 -> ln1
        r"attn\.c_proj": "attn.proj",
        r"mlp\.c_fc": "mlp.0",
        r"mlp\.c_proj": "mlp.2",
    }
    qkv = ("query", "key", "value")
    tied = False
    activation: Activation = "gelu_erf"

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        self.tensors["pos_emb"] = tensors["pos_emb"][0]  # [1, context, width]

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return "pos_emb" in tensors and tensors["pos_emb"].shape[:-2] == (1,)


class FusedQKV(Layout):
    """Example: "h.0.mlp.c_fc.weight", beside "token_embedding_table.weight"."""

    renames: ClassVar = {"wte": "token_embedding_table", "wpe": "pos_embedding_table"}
    tied = False
    activation: Activation = "gelu_erf"


class SplitQKV(Layout):
    """The style of Sebastian Raschka's LLMs-from-scratch. Example: "trf_blocks.0.ff.layers.0.weight"."""

    renames: ClassVar = {
        "wte": "tok_emb",
        "wpe": "pos_emb",
        "lm_head": "out_head",
        r"^h\.": "trf_blocks.",
        r"(ln_.)\.weight": r"\1.scale",  # ln_1.weight -> ln_1.scale
        r"(ln_.)\.bias": r"\1.shift",
        "ln_f": "final_norm",
        "ln_": "norm",  # ln_1.scale -> norm1.scale
        r"attn\.c_proj": "att.out_proj",
        r"attn\.c_attn": "att.c_attn",
        r"mlp\.c_fc": "ff.layers.0",
        r"mlp\.c_proj": "ff.layers.2",
    }
    qkv = ("W_query", "W_key", "W_value")
    tied = False


class HuggingFaceFlax(Layout):
    """transformers' flax_model.msgpack. Example: "h.0.mlp.c_fc.kernel"."""

    renames: ClassVar = {
        r"(w.e)\.weight": r"\1.embedding",  # wte.weight -> wte.embedding
        r"(ln_.)\.weight": r"\1.scale",  # ln_1.weight -> ln_1.scale
        r"(c_\w+)\.weight": r"\1.kernel",  # c_fc.weight -> c_fc.kernel
    }

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        if "lm_head.kernel" in tensors:  # [width, vocabulary]
            self.tensors["lm_head.weight"] = self.tensors.pop("lm_head.kernel").T

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return "h.0.ln_1.scale" in tensors


class Flax(Layout):
    """Example: "0.mlp.c_fc.kernel"."""

    renames: ClassVar = {r"^h\.": "", **HuggingFaceFlax.renames}
    transposed = True
    eps = 1e-6

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        for name, tensor in tensors.items():
            if name.endswith("attn.c_proj.kernel") and tensor.ndim == 3:  # [heads, head width, width]
                self.settings["n_head"] = len(tensor)
                self.tensors[name] = tensor.flatten(0, 1)


class OpenAI(Layout):
    """The variables of OpenAI's TensorFlow code, and so of gpt-2-simple. Example: "h0.mlp.c_fc.w"."""

    renames: ClassVar = {
        r"(w.e)\.weight": r"\1",  # wte.weight -> wte
        r"^h\.": "h",
        r"(ln_.)\.weight": r"\1.g",  # ln_1.weight -> ln_1.g
        r"\.weight": ".w",
        r"\.bias": ".b",
    }
    transposed = True
    optional_biases = False

    def __init__(self, tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        """Its matrices are [1, in, out], and the optimizer's moments may lie among them."""
        weights = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.Adam(_1)?$", name)}
        super().__init__({name: tensor.squeeze(0) for name, tensor in weights.items()}, settings)

    @classmethod
    def recognises(cls, tensors: dict[str, Tensor]) -> bool:
        return "h0.ln_1.g" in tensors


_LAYOUTS = (
    BigramTable,
    HuggingFace,
    NanoGPT,
    VideoLecture,
    FirstMinGPT,
    FusedQKV,
    SplitQKV,
    HuggingFaceFlax,
    Flax,
    OpenAI,
)


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def recognise(contents: Contents) -> Layout:
    """Finds the model by its embeddings, however deep it lies and whatever has been put before its names."""
    tensors = {without_wrappers(name): tensor for name, tensor in contents.tensors.items()}
    for layout in _LAYOUTS:
        embeddings = "|".join(layout.names(f"{table}.weight")[0].replace(".", "[./]") for table in ("wte", "wpe"))
        pattern = re.compile(rf"(|.*[./])(?:{embeddings})")  # in "state_dict/gpt.wte.weight", "state_dict/gpt."
        prefixes = {match[1] for name in tensors if (match := pattern.fullmatch(name))}
        if prefixes and layout.recognises(found := _model_among(tensors, prefixes, contents.origin)):
            try:
                return layout(found, contents.settings)
            except RuntimeError as error:  # parts that cannot be joined
                raise UserError(f"{contents.origin} has tensors whose shapes do not match: save it again.") from error
    seen = f"tensors such as {next(iter(contents.tensors))!r}" if tensors else "no tensors"
    raise UserError(f"{contents.origin} holds {seen}, not a GPT-2 in a known layout: see docs/checkpoints.md.")


def _model_among(tensors: dict[str, Tensor], prefixes: set[str], origin: str) -> dict[str, Tensor]:
    """The model's tensors under their bare names, with any strangers in the same dict, which must not go unseen."""
    chosen, *rivals = sorted([prefix for prefix in prefixes if not _SPARE_COPY.search(prefix)] or prefixes)
    if rivals:
        raise UserError(f"{origin} holds several models ({chosen!r} and {rivals[0]!r}): save the one you want alone.")
    holder = chosen[: chosen.rfind("/") + 1]  # the dict that it is in
    spares = tuple(prefix for prefix in prefixes if not chosen.startswith(prefix))
    found = {
        name.removeprefix(chosen if name.startswith(chosen) else holder).replace("/", "."): tensor
        for name, tensor in tensors.items()
        if name.startswith(holder) and not name.startswith(spares)
    }
    return {name: tensor for name, tensor in found.items() if not _MASK.fullmatch(name)}
