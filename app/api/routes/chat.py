"""OpenAI's POST /v1/chat/completions, for checkpoints that have a chat template."""

from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import Field

from app import limits
from app.api.body import Body, read_body
from app.api.context import context_of, in_thread_if_large
from app.api.routes.openai import Few, OpenAIBody, OpenAIFormatter
from app.api.routes.openai_replies import ChatAlternative, ChatLogprobs, ChatToken
from app.api.streaming import GenerationResponse, prepare_request
from model.engine.completion import Completion
from model.engine.model_info import ModelInfo
from model.engine.prepare import TOO_LONG_ADVICE
from model.errors import ContextLengthError, ParameterError, UserError
from model.limits import PROMPTS
from model.sampling_params import AlternativeCount
from model.tokenizers.chat_template import Messages, drop_oldest_turns, render_chat
from model.validation import Count, Items, Text, expecting

REPLY_SHARE = 0.25  # of the context, which dropping turns leaves for a reply of no stated length


class TextPart(Body):
    type: Literal["text"]
    text: Text


class Message(Body):
    role: Text
    content: Annotated[Text | Annotated[Items[TextPart], Few], expecting(f"text, or up to {PROMPTS} text parts")] = ""
    name: Text | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    def for_template(self) -> dict[str, str]:
        return {"role": self.role, "content": self.text} | ({} if self.name is None else {"name": self.name})


class ChatBody(OpenAIBody):
    """`max_completion_tokens` is another name for `max_tokens`."""

    aliases: ClassVar = OpenAIBody.aliases | {"max_completion_tokens": "max_tokens"}
    unsupported: ClassVar = {
        **OpenAIBody.unsupported,
        **dict.fromkeys(["audio", "prediction", "web_search_options", "echo"]),
        **dict.fromkeys(["chat_template", "chat_template_kwargs", "continue_final_message", "documents"]),
        "modalities": ["text"],
        "best_of": 1,
    }

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    add_generation_prompt: bool = Field(
        default=True, description="End the prompt with the start of the assistant's turn."
    )
    max_tokens: Count | None = Field(default=None, description="By default, up to the context's edge.")  # type: ignore[assignment]
    truncation: Literal["auto", "disabled"] | None = Field(
        default=None,
        description="auto drops the oldest turns until the reply has room. By default, as the server says.",
    )
    logprobs: bool = Field(default=False, description="Score each token.")
    top_logprobs: AlternativeCount = Field(default=0, description="With this many alternatives.")


def render(body: ChatBody, model: ModelInfo, prompt_limit: int | None) -> tuple[str, int]:
    """The prompt, and how many messages were dropped to keep it within `prompt_limit` tokens."""
    tokenizer = model.tokenizer
    if not (tokenizer and tokenizer.chat_template):
        advice = "use /v1/completions, or start the server with --chat-template"
        raise ParameterError(f"This model has no chat template, so it takes no `messages`: {advice}.", "messages")

    def text_of(messages: Messages) -> str:
        return render_chat(tokenizer.vocabulary, messages, body.add_generation_prompt)

    def fits(messages: Messages) -> bool:
        """A text that is far too long is not tokenized to its end."""
        assert prompt_limit is not None
        counts = accumulate(map(len, tokenizer.encode_stream([text_of(messages)])))
        return all(count <= prompt_limit for count in counts)

    messages = [message.for_template() for message in body.messages]
    try:
        kept = messages if prompt_limit is None else drop_oldest_turns(messages, fits)
        return text_of(kept), len(messages) - len(kept)
    except UserError as error:
        raise ParameterError(str(error), "messages") from None


class ChatFormatter(OpenAIFormatter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, completion: Completion, positions: range, streamed: bool) -> dict[str, Any]:
        message = {"role": "assistant"} if positions.start == 0 else {}
        message["content"] = "".join(completion.texts[positions.start : positions.stop])
        return {
            "index": completion.index,
            "delta" if streamed else "message": message,
            "logprobs": None if completion.params.logprobs is None else self._logprobs(completion, positions),
            "finish_reason": None,
        }

    def _logprobs(self, completion: Completion, positions: range) -> ChatLogprobs:
        def describe(token: int, logprob: float) -> ChatAlternative:
            return {"token": self.model.texts[token], "logprob": logprob, "bytes": self.model.piece_values[token]}

        content: list[ChatToken] = []
        for position in positions:
            entry = completion.logprobs[position]
            top = list(map(describe, entry.top_ids, entry.top_logprobs))
            content.append({**describe(completion.tokens[position], entry.logprob), "top_logprobs": top})
        return {"content": content}


async def chat_completions(request: Request) -> Response:
    """Answers a conversation, if the checkpoint has a chat template."""
    context = context_of(request)
    context.field_names = {"prompt": "messages"}
    body = await read_body(request, ChatBody)
    model = context.model
    if body.top_logprobs and not body.logprobs:
        raise ParameterError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    max_tokens = model.open_ended_length if body.max_tokens is None else body.max_tokens
    size = 16 * len(body.messages)  # a message takes about as long to render as this many characters to tokenize
    prompt_limit = None
    if (body.truncation or context.worker.settings.chat_truncation) == "auto":
        reply_room = max_tokens if max_tokens < model.context else int(REPLY_SHARE * model.context)
        prompt_limit = model.context - reply_room
        size = (size + context.body_bytes) * len(body.messages).bit_length()  # for each try of a binary search
    prompt, dropped = await in_thread_if_large(request, size, lambda: render(body, model, prompt_limit))
    params = body.sampling_params(
        max_tokens=max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    context.field_names |= body.constraint_fields()
    try:
        prepared = await prepare_request(request, [prompt], params, body.stream, start_tokens=False)
    except ContextLengthError as error:
        advice = 'set `truncation` to "auto" to drop the oldest turns, or ' if prompt_limit is None else ""
        raise ContextLengthError(str(error).replace(TOO_LONG_ADVICE, advice + TOO_LONG_ADVICE), error.param) from None
    formatter = ChatFormatter(context, body.stream_options)
    if dropped:
        formatter.envelope["dropped_messages"] = dropped
    return GenerationResponse(request, prepared, formatter, body.stream)
