"""The options of scores and embeddings, once, for the library, HTTP and the command line. It imports no torch."""

from typing import Literal

from pydantic import Field

from model.sampling_params import TruncatedLength, TruncationSide
from model.validation import Text, Validated

Detail = Literal["text", "words", "tokens"]


class ScoreParams(Validated):
    detail: Detail = Field(
        default="text", description="Score each word or each token too. Tokens also get an entropy and a rank."
    )
    start_token: bool = Field(default=True, description="Put a start token first, so that every token is scored.")
    word_boundary: bool = Field(
        default=True, description="A word's score counts the boundary after it, and not the one before."
    )
    separator: Text = Field(default="", max_length=1024, description="Goes between a context and its text.")


class ClassifyParams(Validated):
    truncate_prompt_tokens: TruncatedLength | None = Field(
        default=None, description="Cut a text to this many tokens. -1 cuts it to the context."
    )
    truncation_side: TruncationSide = Field(default="right", description="The end that truncation cuts off.")


class EmbedParams(ClassifyParams):
    pooling: Literal["mean", "last"] = Field(
        default="mean", description="The mean of the tokens' vectors, or the last token's."
    )
