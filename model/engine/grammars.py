"""Turns `choice`, `regex`, `json_schema` or `grammar` into a grammar of llguidance's, which says what may come next."""

import json
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from model import limits
from model.engine.grammar_errors import cause_of
from model.errors import ParameterError, UserError
from model.sampling_params import SamplingParams
from model.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:  # it is imported only for a request that needs it
    from llguidance import LLParserLimits, LLTokenizer

CONSTRAINTS = ("choice", "regex", "json_schema", "grammar")
MOST_LEXER_STATES = 50_000  # of about a kilobyte each
_NUMBER_KEYWORDS = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OPEN_KEYWORDS = {"anyOf", "oneOf", "$ref", "minProperties", "patternProperties"}  # these may ask for further keys


def constraint_of(params: SamplingParams) -> str | None:
    """The name of the constraint that is set."""
    names = [name for name in CONSTRAINTS if getattr(params, name) is not None]
    if len(names) > 1:
        raise ParameterError(f"`{names[0]}` and `{names[1]}` cannot be used together.", names[1])
    return names[0] if names else None


def parser_limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(max_lexer_states=MOST_LEXER_STATES, verbose_errors=False)


def grammar_of(params: SamplingParams, name: str) -> str:
    """The checked grammar for the constraint of this name."""
    from llguidance import LLMatcher, grammar_from

    value = getattr(params, name)
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        if len(text) > limits.GRAMMAR_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and the limit is {limits.GRAMMAR_CHARACTERS}")
        if name == "json_schema":
            json.loads(text, object_hook=_refuse_rounded_integers)
            # A small model would fill any free white space for ever.
            text = text if '"allOf"' in text else json.dumps(_without_other_keys(value))
            grammar = LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_flexible": False})
        elif name == "choice":
            grammar = _choice_grammar(value)
        else:
            grammar = grammar_from("regex" if name == "regex" else "grammar", text)
        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=parser_limits())
    except (ValueError, TypeError, RecursionError) as error:
        is_error = True
        messages = [str(error)]
    if is_error:
        is_lark = name == "grammar" and "::=" not in value  # GBNF is turned into Lark, which has other lines
        cause = cause_of(messages[0], in_pattern=name == "regex", in_lark=is_lark)
        raise ParameterError(f"`{name}` is not valid: {cause}.", name)
    return grammar


def _refuse_rounded_integers(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance holds numbers as doubles, and would write the rounded integer in place of the schema's."""
    for keyword in schema.keys() & _NUMBER_KEYWORDS:
        if (keyword, schema[keyword]) != ("maximum", 2**63 - 1):  # an int64's, which it keeps to
            json.loads(json.dumps(schema[keyword]), parse_int=_exact_as_double)
    return schema


def _exact_as_double(digits: str) -> int:
    if float(digits) != int(digits):
        raise ValueError(f"{digits[:40]} is too large to be followed exactly, so write it as a string")
    return int(digits)


def _without_other_keys(schema: Any) -> Any:
    """By default a schema allows keys that it does not list. A small model would invent them for ever."""
    if isinstance(schema, list):
        return list(map(_without_other_keys, schema))
    if not isinstance(schema, dict) or ("properties" in schema and not _OPEN_KEYWORDS.isdisjoint(schema)):
        return schema
    schema = dict(schema)
    for keyword in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        schema[keyword] = _without_other_keys(schema[keyword])
    for keyword in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[keyword], dict):
            schema[keyword] = {name: _without_other_keys(part) for name, part in schema[keyword].items()}
    if "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)
    return schema


def _choice_grammar(choices: list[str]) -> str:
    """One terminal, since a rule can have only so many alternatives."""
    from llguidance import LLMatcher

    alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {alternatives}")


class _Encoder(SimpleNamespace):
    """A vocabulary in the form that llguidance takes."""

    tokenizer: Tokenizer
    tokens: list[bytes]
    special_token_ids: list[int]

    def __call__(self, data: bytes) -> list[int]:
        """llguidance makes the model write a text that is forced in these tokens, so they have to spell it exactly."""
        try:
            ids = self.tokenizer.encode(data.decode())
        except UserError:
            ids = []
        is_exact = b"".join(self.tokens[id] for id in ids) == data and set(ids).isdisjoint(self.special_token_ids)
        return ids if is_exact else self.longest_first(data)

    def longest_first(self, data: bytes) -> list[int]:
        """For where the tokenizer would add a space, change the case, or read a special token."""
        ids = []
        while data:
            size = next((size for size in range(min(len(data), self.longest), 0, -1) if data[:size] in self.ids), 0)
            if not size:
                break
            ids.append(self.ids[data[:size]])
            data = data[size:]
        return ids


def guidance_tokenizer(tokenizer: Tokenizer, end_ids: tuple[int, ...]) -> "LLTokenizer":
    """It has one token more than the model, to stand for the end where the model has no such token."""
    from llguidance import LLTokenizer, TokenizerWrapper

    tokens = [*tokenizer.pieces, b""]
    ends = list(end_ids) or [len(tokens) - 1]
    special = {*tokenizer.special_ids, *ends, *(id for id, piece in enumerate(tokens) if not piece)}
    ids = {piece: id for id, piece in reversed(list(enumerate(tokens))) if id not in special}
    encoder = _Encoder(
        tokenizer=tokenizer,
        tokens=[piece or b"<%d>" % id for id, piece in enumerate(tokens)],
        special_token_ids=sorted(special),
        eos_token_id=ends[0],
        bos_token_id=None,
        ids=ids,
        longest=max(map(len, tokens)),
    )
    return LLTokenizer(TokenizerWrapper(encoder), eos_token=ends)
