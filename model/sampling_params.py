"""Every option of a generation, once: its name, type, range, default and help.

The library, the HTTP dialects, /docs and the command line all read this class. Importing it does not import torch.
"""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from model import limits
from model.foreign_options import NOT_BUILT, OTHER_NAMES
from model.validation import Count, Fraction, Items, Seed, Text, Validated, expecting, whole_characters

RANDOM_SEED = -1
FIT_THE_CONTEXT = -1  # as `truncate_prompt_tokens`


def _with_integer_keys(biases: Any) -> Any:
    """JSON can only write an id as a string."""
    if not isinstance(biases, dict):
        return biases
    if len(biases) > limits.BIASES:
        raise ValueError(f"it should have at most {limits.BIASES} entries")
    return {int(id) if re.fullmatch(r"-?[0-9]{1,18}", str(id)) else id: bias for id, bias in biases.items()}


def _as_schema(schema: Any) -> Any:
    """A schema may also come as JSON text, or as a Pydantic model."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_json_schema()
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _not_zero(length: int) -> int:
    if length == 0:
        raise ValueError("it cannot be 0")
    return length


def _no_boolean(count: Any) -> Any:
    """False would be read as 0, which turns the scores on."""
    if isinstance(count, bool):
        raise ValueError("it should be an integer, the number of alternatives")
    return count


TruncatedLength = Annotated[int, Field(ge=FIT_THE_CONTEXT, lt=2**63), AfterValidator(_not_zero)]
TruncationSide = Literal["left", "right"]
Penalty = Annotated[float, Field(ge=-2, le=2)]
ChoiceCount = Annotated[int, Field(ge=1, le=limits.CHOICES)]
AlternativeCount = Annotated[int, Field(ge=0, le=limits.ALTERNATIVES), BeforeValidator(_no_boolean)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH), AfterValidator(whole_characters)]
Stops = Annotated[
    Stop | Annotated[Items[Stop], Field(max_length=limits.STOPS)],
    expecting(f"a string of 1 to {limits.STOP_LENGTH} characters, or a list of at most {limits.STOPS} of them"),
]
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_as_schema)]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    BeforeValidator(_with_integer_keys),
    expecting("a map from token ids to numbers between -100 and 100"),
]


class SamplingParams(Validated):
    """How to continue a prompt. `max_new_tokens` is another name for `max_tokens`."""

    aliases: ClassVar = OTHER_NAMES
    unsupported: ClassVar = NOT_BUILT | {"do_sample": True}

    # How much to write.
    max_tokens: Count = Field(
        default=64, description="The most tokens to generate. The context's edge ends the text too."
    )
    min_tokens: Count = Field(default=0, description="Nothing stops the text before it has this many tokens.")
    stop: Stops = Field(default=[], description="The text ends where one of these first appears.")
    stop_token_ids: Items[int] = Field(
        default=[], max_length=limits.STOPS, description="The text ends at one of these ids."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the end-of-text token.")
    sliding_window: bool = Field(default=False, description="Go on past the context, by rereading its newest half.")

    # How to draw a token.
    temperature: float = Field(default=1.0, ge=0, le=100, description="0 always takes the likeliest token.")
    top_k: int = Field(default=0, ge=-1, description="Draw from the k likeliest tokens. 0 and -1 are off.")
    top_p: Fraction = Field(default=1.0, description="Draw from the likeliest tokens that hold this much probability.")
    min_p: Fraction = Field(
        default=0.0, description="Drop tokens with less than this share of the likeliest's probability."
    )
    typical_p: Fraction = Field(
        default=1.0, description="Draw from the most typical tokens that hold this much probability."
    )
    seed: Seed = Field(default=RANDOM_SEED, description="The same seed gives the same text. -1 draws one.")

    # Changes to the logits before the draw.
    logit_bias: Biases = Field(default={}, description="Added to the logits of these token ids.")
    repetition_penalty: float = Field(
        default=1.0, ge=0.01, le=100, description="Above 1, makes any token seen so far less likely."
    )
    presence_penalty: Penalty = Field(default=0.0, description="Taken from the logit of each token already generated.")
    frequency_penalty: Penalty = Field(
        default=0.0, description="Taken from a token's logit each time that it is generated."
    )
    no_repeat_ngram_size: Count = Field(default=0, description="No run of this many tokens comes twice. 0 is off.")
    bad_words: Items[Stop] = Field(
        default=[], max_length=limits.BAD_WORDS, description="Words and phrases that are never generated."
    )

    # What the text has to be. At most one of these can be set.
    allowed_token_ids: Items[int] = Field(default=[], description="Draw only from these token ids.")
    choice: Annotated[Items[Text], Field(min_length=1)] | None = Field(
        default=None, description="The text is one of these."
    )
    regex: Text | None = Field(default=None, description="The text matches this regular expression.")
    json_schema: JsonSchema | None = Field(default=None, description="The text is JSON that fits this JSON Schema.")
    grammar: Text | None = Field(default=None, description="The text follows this grammar, in Lark's syntax or GBNF.")

    # Beam search, which takes the place of drawing.
    num_beams: int = Field(
        default=1, ge=1, le=limits.BEAMS, description="Search for the likeliest text with this many beams. 1 is off."
    )
    length_penalty: float = Field(
        default=1.0, ge=-10, le=10, description="A beam's score is divided by its length to this power."
    )
    early_stopping: Annotated[Literal["never"] | bool, expecting('true, false or "never"')] = Field(
        default=False, description="End the search as soon as num_beams texts are finished."
    )

    # How to read the prompt.
    token_healing: bool = Field(
        default=False, description="Let the model finish the word, or the space, that the prompt ends in."
    )
    truncate_prompt_tokens: TruncatedLength | None = Field(
        default=None, description="Cut the prompt to this many tokens. -1 cuts it until max_tokens fit."
    )
    truncation_side: TruncationSide = Field(default="left", description="The end that truncation cuts off.")
    cache_salt: Text = Field(
        default="", max_length=1024, description="Prefixes are reused only among requests with this salt."
    )

    # What to return.
    n: ChoiceCount = Field(default=1, description="Continuations of each prompt.")
    best_of: ChoiceCount | None = Field(
        default=None, description="Draw this many continuations, and return the n likeliest."
    )
    logprobs: AlternativeCount | None = Field(
        default=None, description="Score each token, with this many alternatives."
    )
    echo: bool = Field(default=False, description="Put the prompt before the text. With logprobs, score it too.")
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string in the text.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")

    @property
    def samples(self) -> int:
        """The continuations to draw for each prompt."""
        return self.best_of or self.n

    @staticmethod
    def unchecked(values: dict[str, Any]) -> "SamplingParams":
        """For values that have been validated before. It is several times quicker than the constructor."""
        return _DEFAULTS.model_copy(update=values)


_DEFAULTS = SamplingParams.model_construct()
