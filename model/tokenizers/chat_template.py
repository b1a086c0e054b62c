"""Turns a conversation into a prompt. A template comes with a checkpoint, from anyone, so it runs in a sandbox."""

from collections.abc import Callable
from typing import Any

from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer


def load_renderer() -> Callable[..., Any]:
    """transformers' own, with its Jinja sandbox. Importing it takes most of a second, and does not import torch."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def render_chat(tokenizer: Tokenizer, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
    """The text holds whatever start tokens the template writes, so none are to be added to it."""
    render = load_renderer()
    try:
        texts, _ = render(
            [messages],
            chat_template=tokenizer.chat_template,
            add_generation_prompt=add_generation_prompt,
            **tokenizer.special_tokens,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"The chat template failed on these `messages`: {str(error)[:200]}") from None
    return str(texts[0])
