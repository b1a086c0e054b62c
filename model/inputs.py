"""Makes sense of the arguments that `LLM` is called with."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from model.errors import ParameterError
from model.sampling_params import SamplingParams


class Batch(NamedTuple):
    prompts: Sequence[Any]
    params: Sequence[SamplingParams]  # one for each prompt
    is_list: bool  # as opposed to one prompt


def _items_of(value: Any) -> list[Any]:
    """The items of a list, a tuple, an iterator, an array or a tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, Mapping | Set | bytes | bytearray):
        raise ParameterError(f"`prompt` should be text or a list of token ids, not {type(value).__name__}.", "prompt")
    return list(value)


def read_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    items = _items_of(prompt)
    try:
        return list(map(operator.index, items))
    except TypeError:
        raise ParameterError("`prompt` should be text, or a flat list of integers.", "prompt") from None


def read_batch(prompts: Any, params: Any, options: dict[str, Any]) -> Batch:
    """A list of integers is one prompt. An empty list is no prompts."""
    items = [prompts] if isinstance(prompts, str) else _items_of(prompts)
    is_list = not isinstance(prompts, str)
    if items and all(isinstance(item, numbers.Integral) for item in items):
        items = [items]
        is_list = False

    overrides = SamplingParams(**options)
    if params is None:
        return Batch(items, [overrides] * len(items), is_list)
    if isinstance(params, SamplingParams):
        return Batch(items, [params.model_copy(update=overrides.given())] * len(items), is_list)
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        message = "`params` should be a SamplingParams or a list of them. Give other options by name: `max_tokens=3`."
        raise ParameterError(message, "params")
    if len(params) != len(items):
        raise ParameterError(f"`params` has {len(params)} entries for {len(items)} prompts.", "params")
    if options:
        params = [each.model_copy(update=overrides.given()) for each in params]
    return Batch(items, params, is_list)
