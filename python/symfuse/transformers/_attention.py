"""`attn_implementation="symfuse"`. The keys and values stay in Transformers' own cache."""

import functools
import os
import sys
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from symfuse import _core
from symfuse._attention import Variants, narrowed
from symfuse._calls import by_handle, collective, compiling
from symfuse._errors import bad_argument
from symfuse._init import init
from symfuse._team import Team
from symfuse.torch._ops import NONE, check_gradients, operator
from symfuse.transformers import _attention_masks
from symfuse.transformers._private import uses_attention_interface

NAME = "symfuse"


def is_faster(model: Any, team: Team) -> bool:
    """Whether to replace the attention that Transformers chose for `model`. Any other stays."""
    return (
        team.isa.startswith("avx")
        and (model._supports_attention_backend or model._supports_sdpa)
        and uses_attention_interface(type(model))
        and model.config._attn_implementation == _default_of(model)
        and all(weight.is_cpu for weight in model.parameters())
        # Some of these hand their selection over in a form that only their own kernels read.
        and not any(hasattr(module, "indexer") for module in model.modules())
    )


def give_way_to_continuous_batching(model: Any) -> None:
    """That has a paged cache, which only Transformers' own attention reads, and it refuses any other."""
    start = model.init_continuous_batching

    @functools.wraps(start)
    def init_continuous_batching(*args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation == NAME:
            model.set_attn_implementation(_default_of(model))
        return start(*args, **kwargs)

    model.init_continuous_batching = init_continuous_batching


def _default_of(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


@collective("attention")
def _attend_on(team: Team, q: Tensor, k: Tensor, v: Tensor, variants: tuple[Any, ...]) -> Tensor:
    """[batch, queries, heads, value size], as the models want it."""
    result: Tensor = _core.attention(team._native, None, q, k, v, variants)
    return result.transpose(1, 2).contiguous()


@functools.cache
def _team_of_process(_pid: int) -> tuple[Team, threading.Lock]:
    """A forked child cannot use its parent's."""
    return init(pe=0, pes=1, bind=False), threading.Lock()


def _result(_model: int, q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def _attend(
    model: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """A model that has not been parallelized has no handle, and runs on this process's threads."""
    variants = Variants(causal, None, scale, soft_cap, None, narrowed(sinks), narrowed(mask))
    if model != NONE:
        return by_handle[model].attend(lambda team: _attend_on(team, q, k, v, variants), q, k, v)
    team, lock = _team_of_process(os.getpid())
    with lock:
        return _attend_on(team, q, k, v, variants)


_attend_in_a_graph = operator("model_attention", _result)(_attend)


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if options.get("dropout"):
        raise bad_argument(f"the attention's dropout is {options['dropout']}, and symfuse has none: call model.eval()")
    if options.get("block_indices") is not None:
        raise bad_argument(f"{type(module).__name__} selects blocks of positions: use attn_implementation='sdpa'")
    config, sinks = getattr(module, "config", None), options.get("s_aux", options.get("sinks"))
    causal = attention_mask is None and _attention_masks.is_causal_without_one(module, options.get("is_causal"))
    wants_weights = options.get("output_attentions", getattr(config, "output_attentions", False))
    if wants_weights or (sinks is not None and sinks.ndim > 1):
        return _eagerly(module, query, key, value, attention_mask, causal, options)

    if query.dtype == torch.float64:
        return _forward(module, query.float(), key.float(), value.float(), attention_mask, **options)[0].double(), None

    mask = _attention_masks.joined(attention_mask, options.get("indices"), options.get("position_bias"), key.shape[2])
    check_gradients(query=query, key=key, value=value)
    result = (_attend_in_a_graph if compiling() else _attend)(
        getattr(module, "_symfuse_handle", NONE),
        query,
        key,
        value,
        causal,
        options.get("scaling"),
        options.get("softcap"),
        None if sinks is None else sinks.detach(),
        mask,
    )
    return result, None


def _eagerly(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Only the model's own code keeps the weights that `output_attentions` asks for, or has a sink for each query."""
    if causal:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    output, weights = eager(module, query, key, value, mask, **options)
    return output, weights


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, _attention_masks.make)
