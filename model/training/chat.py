"""Turns examples into tokens, through the chat template that the server will use."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from model.data.examples import Example
from model.tokenizers.byte_level import END_OF_TEXT
from model.tokenizers.chat_template import Messages, drop_oldest_turns, render_chat, with_template
from model.tokenizers.tokenizer import Tokenizer
from model.tokenizers.vocabulary import Vocabulary

# A response starts on a new line, so that it needs no space before it and shares no token with the prompt.
DEFAULT_TEMPLATE = r"""
{%- for message in messages %}
    {%- if message.role == "assistant" %}
        {{- "Assistant:\n" + message.content + eos_token }}
    {%- elif message.role == "user" %}
        {{- "User:\n" + message.content + "\n" }}
    {%- elif message.role in ["system", "developer"] %}
        {{- "System:\n" + message.content + "\n" }}
    {%- else %}
        {{- raise_exception("a role has to be system, user or assistant") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "Assistant:\n" }}
{%- endif %}
""".lstrip()

log = logging.getLogger("gpt2")


def for_chat(vocabulary: Vocabulary, end_ids: Sequence[int]) -> Vocabulary:
    """The vocabulary with an end token and a template: its own, where it has them. `end_ids` are the model's.

    If it has no end token, it grows by one.
    """
    names = {token.id: token.content for token in vocabulary.added}
    if vocabulary.id_of("eos_token") is None:
        end = next((index for index in (*end_ids, vocabulary.id_of("sep_token")) if index in names), None)
        if end is None:
            log.info("The tokenizer has no end token, so %s is added to end each response.", END_OF_TEXT)
            vocabulary = vocabulary.with_end_token(END_OF_TEXT)
        else:
            special_tokens = vocabulary.special_tokens | {"eos_token": names[end]}
            vocabulary = msgspec.structs.replace(vocabulary, eos_id=end, special_tokens=special_tokens)
    if vocabulary.chat_template:
        return vocabulary
    start = "".join(names.get(index, "") for index in vocabulary.start_ids)
    opening = "{{- " + json.dumps(start, ensure_ascii=False) + " }}\n" if start else ""
    return with_template(vocabulary, opening + DEFAULT_TEMPLATE)


class ChatTokens(NamedTuple):
    ids: list[int]
    learned: list[bool]  # for each id, whether it is part of a response


class ChatEncoder:
    """Each response follows exactly the ids that the server makes of the messages before it."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int], context: int) -> None:
        assert tokenizer.eos_id is not None
        self._tokenizer = tokenizer
        self._eos_id = tokenizer.eos_id
        self._end_tokens = {token.id: token.content for token in tokenizer.vocabulary.added if token.id in end_ids}
        self._context = context
        self.shortened = 0  # responses that lost some of the turns before them
        self.too_long = 0  # responses that were left out
        self.longest = 0  # tokens, of any response with the turns that were kept

    def encode(self, example: Example) -> Iterator[ChatTokens]:
        """One sequence, unless turns are dropped or the template writes a past response in another way."""
        sequence = ChatTokens([], [])
        history: Messages = []  # less the turns that were dropped, which would not fit with a later response either
        read = 0
        for index in example.responses:
            history, prompt, response = self._fitted(history + example.messages[read:index], example.messages[index])
            read = index
            self.longest = max(self.longest, len(prompt) + len(response))
            if len(prompt) + len(response) > self._context:
                self.too_long += 1
                continue
            self.shortened += len(history) < index
            if prompt[: len(sequence.ids)] != sequence.ids:
                yield sequence
                sequence = ChatTokens([], [])
            unlearned = [False] * (len(prompt) - len(sequence.ids))
            sequence = ChatTokens(prompt + response, sequence.learned + unlearned + [True] * len(response))
        if sequence.ids:
            yield sequence

    def _fitted(self, history: Messages, reply: dict[str, str]) -> tuple[Messages, list[int], list[int]]:
        """The messages that are kept, their ids, and those of the response."""

        def fits(messages: Messages) -> bool:
            return sum(map(len, self._exchange(messages, reply))) <= self._context

        prompt, response = self._exchange(history, reply)
        if len(prompt) + len(response) > self._context:
            history = drop_oldest_turns(history, fits)
            prompt, response = self._exchange(history, reply)
        return history, prompt, response

    def _exchange(self, history: Messages, reply: dict[str, str]) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the response with its end token."""
        encode = self._tokenizer.encode
        prompt = render_chat(self._tokenizer.vocabulary, history, add_generation_prompt=True)
        whole = render_chat(self._tokenizer.vocabulary, [*history, reply], add_generation_prompt=False)
        text, end_id = self._response(whole[len(prompt) :] if whole.startswith(prompt) else "", reply["content"])
        prompt_ids = encode(prompt) or [self._eos_id]  # as the engine starts an empty prompt
        joined = encode(prompt + text)
        # A token may reach across the prompt's end, but a model that is served can only go on from the prompt's own.
        ids = joined[len(prompt_ids) :] if joined[: len(prompt_ids)] == prompt_ids else encode(text)
        return prompt_ids, ids if ids and ids[-1] in self._end_tokens else [*ids, end_id]

    def _response(self, written: str, content: str) -> tuple[str, int]:
        """A response as the template has `written` it, and the token that ends it: the template's, if it has one."""
        before, found, after = written.partition(content.strip())
        for index, token in self._end_tokens.items():
            space, has_token, _ = after.partition(token)
            if has_token and not space.strip():
                return before + found + space, index
        return before + found or content, self._eos_id
