"""The masks that Transformers makes for symfuse's attention.

A model's code also handles its masks, so it gets a kind that it is written for. All know eager attention's floats.
Those that support SDPA also know booleans, and do without a plain causal mask, which grows with the square of a prompt.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, PreTrainedModel

from symfuse.transformers._private import uses_attention_interface

_eager_mask, _sdpa_mask = AttentionMaskInterface()["eager"], AttentionMaskInterface()["sdpa"]


def make(*, q_length: int, kv_length: int, allow_is_causal_skip: bool = True, **options: Any) -> Tensor | None:
    if not _takes_sdpa_masks(type(options.get("config"))):
        return _eager_mask(q_length=q_length, kv_length=kv_length, **options)
    # SDPA also does without one for a prompt in a static cache, though unused rows follow it there.
    may_skip = allow_is_causal_skip and (q_length == 1 or q_length == kv_length)
    return _sdpa_mask(q_length=q_length, kv_length=kv_length, allow_is_causal_skip=may_skip, **options)


def is_causal_without_one(module: Any, is_causal: bool | None) -> bool:
    """If so, the queries are the last of the positions."""
    if _is_only_eager(type(getattr(module, "config", None))):
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def joined(mask: Tensor | None, indices: Tensor | None, bias: Tensor | None, positions: int) -> Tensor | None:
    """One mask that also has an indexer's selection and a position bias."""
    mask = _both(_both(mask, None if indices is None else _selection(indices, positions)), bias)
    return None if mask is None else mask[..., :positions]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(config: type) -> bool:
    models = _models_of(config)
    return bool(models) and all(model._supports_sdpa and uses_attention_interface(model) for model in models)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_only_eager(config: type) -> bool:
    models = _models_of(config)
    return bool(models) and not any(model._supports_sdpa for model in models)


@functools.cache
def _models_of(config: type) -> list[Any]:
    def family(model: Any) -> Iterator[Any]:
        for child in model.__subclasses__():
            yield child
            yield from family(child)

    return [model for model in family(PreTrainedModel) if model.config_class is config]


def _selection(indices: Tensor, positions: int) -> Tensor:
    """The mask that keeps each query's `indices`. Those out of range fill unused places."""
    places = torch.where((indices >= 0) & (indices < positions), indices, positions).long()
    mask = indices.new_zeros(*indices.shape[:-1], positions + 1, dtype=torch.bool).scatter_(-1, places, True)[..., :-1]
    return mask if mask.ndim == 4 else mask.unsqueeze(1)


def _both(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    if mask is None or other is None:
        return other if mask is None else mask
    if mask.dtype == torch.bool:
        return mask & other if other.dtype == torch.bool else torch.where(mask, other, -torch.inf)
    return _both(other, mask) if other.dtype == torch.bool else mask + other
