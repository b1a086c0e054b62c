"""Compares the back end that `serve` would use on this machine with transformers in fp32."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

from app.settings import ModelSettings
from model import hub
from model.backends.plain import PlainBackend
from model.backends.probe import logits_in_pieces, mean_kl
from model.checkpoints import Checkpoint, open_checkpoint, save_folder
from model.engine.config import EngineConfig
from model.engine.loader import open_engine
from model.errors import UserError
from model.networks.gpt2 import GPT
from model.tokenizers.tokenizer import Tokenizer

TOKENS = 256
KL_LIMIT = 5e-5
INT8_KL_LIMIT = 2e-3


def sample_tokens(checkpoint: Checkpoint) -> list[int]:
    """English from Python's own manual, or random ids for a vocabulary that cannot spell it."""
    count = min(TOKENS, checkpoint.network.config.context)
    if checkpoint.vocabulary and checkpoint.vocabulary.kind == "bpe":
        return Tokenizer(checkpoint.vocabulary).encode(" ".join(topics["objects"].split()))[:count]
    return torch.randint(checkpoint.vocab_size, (count,), generator=torch.Generator().manual_seed(0)).tolist()


def reference_logits(settings: ModelSettings, checkpoint: Checkpoint, tokens: list[int]) -> Tensor:
    """transformers reads the published sizes for itself. Anything else is exported for it first."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as folder:
        source = hub.locate(settings.model)
        if source not in hub.REPOSITORIES.values() or settings.revision:
            save_folder(checkpoint.network, None, source := Path(folder))
        reference = transformers.GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32, local_files_only=True)
        logits: Tensor = reference(torch.tensor([tokens])).logits[0, :, : checkpoint.vocab_size]
        return logits


@torch.no_grad()
def check(settings: ModelSettings, config: EngineConfig) -> None:
    checkpoint = open_checkpoint(settings.model, config.heads, settings.tokenizer, settings.revision)
    if not isinstance(checkpoint.network, GPT):
        raise UserError(f"{checkpoint.name} is a bigram: it uses no kernels, so there is nothing to check.")
    tokens = sample_tokens(checkpoint)
    exact = reference_logits(settings, checkpoint, tokens)
    engine = open_engine(checkpoint, config.model_copy(update={"max_batch": 1, "step_tokens": TOKENS}))
    info = engine.model
    whole = logits_in_pieces(engine.backend, tokens, TOKENS, info.context)
    pieces = logits_in_pieces(engine.backend, tokens, 7, info.context)

    limit = INT8_KL_LIMIT if config.weights == "int8" and info.device == "cpu" else KL_LIMIT
    divergence = mean_kl(exact, whole)
    invariant = torch.equal(whole, pieces)
    agreement = (whole.argmax(1) == exact.argmax(1)).float().mean()
    print(f"{info.name} on {info.device} ({info.backend}) against transformers {transformers.__version__} in fp32")
    print(f"  mean KL over {len(tokens)} tokens: {divergence:.1e} (limit {limit:.0e})")
    print(f"  same likeliest token: {agreement:.1%}")
    print(f"  same bits whole and in pieces: {'yes' if invariant else 'no'}")
    if isinstance(engine.backend, PlainBackend) and not config.plain and info.device != "mps":
        raise UserError("The fast kernels could not be used: the warning above says why.")
    if not (divergence < limit and invariant):
        raise UserError("The check failed: serve with --weights int16 or --plain, and please report this output.")
    print("OK")
