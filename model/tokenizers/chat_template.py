"""Turns a conversation into a prompt. A template comes with a checkpoint, from anyone, so it runs in a sandbox."""

from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from model.errors import UserError
from model.files import read_json, read_text
from model.tokenizers.vocabulary import Vocabulary

Messages = list[dict[str, str]]  # each has a "role" and its "content"

SYSTEM_ROLES = ("system", "developer")  # the second is OpenAI's newer name for the first


def load_renderer() -> Callable[..., Any]:
    """transformers' own, with its Jinja sandbox. Importing it takes most of a second, and does not import torch."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def render_chat(vocabulary: Vocabulary, messages: Messages, add_generation_prompt: bool) -> str:
    """The text holds whatever start tokens the template writes, so none are to be added to it."""
    render = load_renderer()
    try:
        texts, _ = render(
            [messages],
            chat_template=vocabulary.chat_template,
            add_generation_prompt=add_generation_prompt,
            **vocabulary.special_tokens,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"The chat template failed on these `messages`: {str(error)[:200]}") from None
    return str(texts[0])


def with_template(vocabulary: Vocabulary, template: str) -> Vocabulary:
    return msgspec.structs.replace(vocabulary, chat_template=template)


def read_template(path: Path) -> str:
    """From a Jinja file, or from a JSON file such as tokenizer_config.json. It is tried on one message."""
    from jinja2 import TemplateSyntaxError

    template = read_json(path).get("chat_template") if path.suffix.lower() == ".json" else read_text(path)
    if not isinstance(template, str):
        raise UserError(f"{path} has no chat_template that is text: give a Jinja file.")
    content = "271828"  # which no change of case or escaping alters
    render = load_renderer()
    try:
        [text], _ = render([[{"role": "user", "content": content}]], chat_template=template, add_generation_prompt=True)
    except TemplateSyntaxError as error:
        raise UserError(f"Line {error.lineno} of {path} is not valid Jinja ({error.message}): repair it.") from None
    except Exception:  # it may need a system message, or a model's special tokens
        return template
    if content not in text:
        raise UserError(f"{path} is not a chat template: it has to write out the content of `messages`.")
    return template


def drop_oldest_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Drops as few turns as it takes. System messages and the newest turn stay, even if they do not fit.

    A turn is what the user says and the replies to it.
    """
    turn_starts = [0]
    previous_role = "user"
    for index, message in enumerate(messages):
        if message["role"] == "user" and previous_role != "user":
            turn_starts.append(index)
        if message["role"] not in SYSTEM_ROLES:
            previous_role = message["role"]
    if len(turn_starts) == 1 or fits(messages):
        return messages

    def kept_from(start: int) -> Messages:
        return [message for message in messages[:start] if message["role"] in SYSTEM_ROLES] + messages[start:]

    first = bisect_left(turn_starts, True, lo=1, hi=len(turn_starts) - 1, key=lambda start: fits(kept_from(start)))
    return kept_from(turn_starts[first])
