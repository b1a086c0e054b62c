"""Makes sense of the arguments that `LLM` is called with."""

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from model.errors import ParameterError, UserError, naming_item
from model.sampling_params import SamplingParams

Made = TypeVar("Made")


class GivenPrompts(NamedTuple):
    prompts: Sequence[Any]
    params: Sequence[SamplingParams]  # one for each prompt
    is_list: bool  # as opposed to one prompt


class GivenTexts(NamedTuple):
    items: Sequence[Any]
    is_list: bool  # as opposed to one text


def _items_of(value: Any, field: str = "prompt", expected: str = "text or a list of token ids") -> list[Any]:
    """The items of a list, a tuple, an iterator, an array or a tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, Mapping | Set | bytes | bytearray):
        raise ParameterError(f"`{field}` should be {expected}, not {type(value).__name__}.", field)
    return list(value)


def read_prompt(prompt: Any, field: str = "prompt") -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    items = _items_of(prompt, field)
    try:
        return list(map(operator.index, items))
    except TypeError:
        raise ParameterError(f"`{field}` should be text, or a flat list of integers.", field) from None


def read_ids(ids: Any, field: str) -> NDArray[np.integer]:
    """An array of integers is taken as it is, since it may be a whole corpus."""
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu":
        return ids
    return np.array(read_prompt(ids, field))


def check_text(text: Any, field: str) -> str:
    if not isinstance(text, str):
        raise ParameterError(f"`{field}` should be text, not {type(text).__name__}.", field)
    return text


def read_texts(texts: Any, field: str = "text") -> GivenTexts:
    if isinstance(texts, str):
        return GivenTexts([texts], False)
    items = _items_of(texts, field, "text or a list of texts")
    for index, item in enumerate(items):
        if not isinstance(item, str):
            with naming_item(index, [field]):
                check_text(item, field)
    return GivenTexts(items, True)


def read_contexts(contexts: Any, count: int) -> GivenTexts:
    """One for each of `count` texts."""
    items, is_list = read_texts("" if contexts is None else contexts, "context")
    if is_list and len(items) != count:
        raise ParameterError(f"`context` has {len(items)} entries for {count} texts.", "context")
    return GivenTexts(items if is_list else [items[0]] * count, is_list)


def _read_one_or_more(prompts: Any, field: str) -> GivenTexts:
    """A list of integers is one prompt. An empty list is no prompts."""
    if isinstance(prompts, str):
        return GivenTexts([prompts], False)
    items = _items_of(prompts, field)
    if items and isinstance(items[0], numbers.Integral):
        return GivenTexts([items], False)
    return GivenTexts(items, True)


def read_texts_or_ids(texts: Any) -> GivenTexts:
    items, is_list = _read_one_or_more(texts, "text")
    checked = []
    for index, item in enumerate(items):
        with naming_item(index, ["text"] * is_list):
            checked.append(read_prompt(item, "text"))
    return GivenTexts(checked, is_list)


def map_pairs(make: Callable[[Any, Any], Made], items: Iterable[Any]) -> Iterator[Made | UserError]:
    """`make` of each pair. An error takes the place of what would have been made, and so does an item that is one."""
    for item in items:
        if isinstance(item, UserError):
            yield item
            continue
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise ParameterError(f"`items` should hold pairs, not a {type(item).__name__}.", "items")
        try:
            yield make(*item)
        except UserError as error:
            yield error.with_traceback(None)


def read_prompts(prompts: Any, params: Any, options: dict[str, Any]) -> GivenPrompts:
    items, is_list = _read_one_or_more(prompts, "prompt")
    overrides = SamplingParams(**options)
    if params is None:
        return GivenPrompts(items, [overrides] * len(items), is_list)
    if isinstance(params, SamplingParams):
        return GivenPrompts(items, [params.model_copy(update=overrides.given())] * len(items), is_list)
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        message = "`params` should be a SamplingParams or a list of them. Give other options by name: `max_tokens=3`."
        raise ParameterError(message, "params")
    if len(params) != len(items):
        raise ParameterError(f"`params` has {len(params)} entries for {len(items)} prompts.", "params")
    if options:
        params = [each.model_copy(update=overrides.given()) for each in params]
    return GivenPrompts(items, params, is_list)
