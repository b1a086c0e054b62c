"""Writes any checkpoint that can be served as a Hugging Face folder."""

from app.settings import ExportSettings
from model.checkpoints import open_checkpoint, save_folder
from model.errors import UserError


def export(settings: ExportSettings) -> None:
    out = settings.out
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} is already there, and nothing is overwritten: choose a new --out.")
    checkpoint = open_checkpoint(
        settings.model, settings.heads, settings.tokenizer, settings.revision, keep_classifier=False
    )
    save_folder(checkpoint.network, checkpoint.vocabulary, out, checkpoint.generation_config)
    print(f"Wrote {out}")
