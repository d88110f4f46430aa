"""The operators as `torch.compile` sees them.

Each has a plain function, which is traced, and an operator of `torch.library`, which is not. A collective has an
ordered effect: the compiler must neither move it past another nor drop it for an unused result, since it does not see
the other PEs. An effect rules out writing to an argument, so `out` costs a copy.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse import _core
from symfuse._arrays import refuse_gradient, reject
from symfuse._calls import by_handle, collective
from symfuse._versions import private_names_of

with private_names_of("torch"):
    from torch._library.effects import EffectType

    _register_effect = torch.library.Library._register_effectful_op

NONE = -1
Counts = Sequence[int] | None

_library = torch.library.Library("symfuse", "FRAGMENT")

# A call may wait on the host, for other PEs or for its routing, and a replayed CUDA graph would skip that.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

# By dispatcher, between two steps of `dispatch`.
_arrived: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


def operator(name: str, fake: Callable[..., Any], *, ordered: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op` would add layers of Python to each call, of which a model makes a hundred a token."""

    def register(function: Callable[..., Any]) -> Any:
        _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=_TAGS)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"symfuse::{name}", fake, lib=_library)
        if ordered:
            _register_effect(_library, f"symfuse::{name}", EffectType.ORDERED)
        return getattr(torch.ops.symfuse, name).default

    return register


def check_gradients(**inputs: Tensor | None) -> None:
    for name, tensor in inputs.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            refuse_gradient(name)


def run_collective(name: str, owner: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    return collective(name)(lambda owner: function(owner._native, *arguments))(owner)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result.view(out.shape))


def _result_dtype(out: Tensor | None, dtype_name: str | None, usual: torch.dtype) -> torch.dtype:
    return out.dtype if out is not None else getattr(torch, dtype_name) if dtype_name else usual


def detached(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.detach()


@operator("barrier", lambda team: None)
def barrier(team: int) -> None:
    _core.barrier(by_handle[team]._native)


def _exchanged(
    _team: int, pe: int, pes: int, name: str, x: Tensor, _op: str, root: int, counts: Counts, arriving: Counts
) -> Tensor:
    rows, *rest = x.shape or (1,)
    if name == "all_gather":
        return x.new_empty(rows * pes if counts is None else sum(counts), *rest)
    if name == "reduce_scatter":
        return x.new_empty(rows // pes if counts is None else counts[pe], *rest)
    if name == "all_to_all":
        return x.new_empty(rows if arriving is None else sum(arriving), *rest)
    return x.new_empty(x.shape if name == "all_reduce" or root == pe else 0)


@operator("exchange", _exchanged)
def _exchange(
    team: int, pe: int, pes: int, name: str, x: Tensor, op: str, root: int, counts: Counts, arriving: Counts
) -> Tensor:
    result = run_collective(name, by_handle[team], _core.exchange, name, None, x, op, root, counts, arriving)
    return x.new_empty(0) if result is None else result


def exchange(team: Any, name: str, out: Tensor | None, x: Tensor, op: str, root: int, *counts: Counts) -> Tensor | None:
    check_gradients(x=x, out=out)
    result = _exchange(team._handle, team._pe, team._size, name, x, op, root, *counts)
    return None if name == "reduce" and root != team._pe else _into(out, result)


@operator("broadcast", lambda team, x, root: x.new_empty(x.shape))
def _broadcast(team: int, x: Tensor, root: int) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    run_collective("broadcast", by_handle[team], _core.broadcast, out, root)
    return out


def broadcast(team: int, x: Tensor, root: int) -> None:
    check_gradients(x=x)
    x.copy_(_broadcast(team, x, root))


@operator("moe", lambda layer, x, *_: x.new_empty(x.shape))
def _moe(
    layer: int, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, capacity: int, same_tokens: bool = False
) -> Tensor:
    return run_collective(
        "moe", by_handle[layer], _core.forward, None, x, expert_ids, expert_weights, capacity, same_tokens
    )


def moe(layer: int, out: Tensor | None, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *rest: Any) -> Tensor:
    check_gradients(x=x, expert_weights=expert_weights, out=out)
    return _into(out, _moe(layer, x, expert_ids, expert_weights, *rest))


@operator("dispatch", lambda _dispatcher, x, _ids, _capacity, held: x.new_empty(held + 1, dtype=torch.int64))
def _dispatch(dispatcher: int, x: Tensor, expert_ids: Tensor, capacity: int, held: int) -> Tensor:
    owner = by_handle[dispatcher]
    _arrived[owner], offsets = collective("dispatch")(type(owner)._dispatch)(owner, x, expert_ids, capacity)
    return offsets


@operator("room_for_rows", lambda offsets: offsets.new_empty(torch.library.get_ctx().new_dynamic_size()), ordered=False)
def _room_for_rows(offsets: Tensor) -> Tensor:
    return offsets.new_empty(int(offsets[-1]))


@operator("arrived_rows", lambda _dispatcher, x, room: x.new_empty(room.shape[0], x.shape[-1]))
def _arrived_rows(dispatcher: int, x: Tensor, room: Tensor) -> Tensor:
    return _arrived.pop(by_handle[dispatcher])


def dispatch(dispatcher: int, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """In three steps, because Inductor loses track of a size that an operator with an effect is the first to know."""
    check_gradients(x=x)
    offsets = _dispatch(dispatcher, x, *rest)
    return _arrived_rows(dispatcher, x, _room_for_rows(offsets)), offsets


@operator("combine", lambda _, results, weights: results.new_empty(*weights.shape[:-1], results.shape[-1]))
def _combine(dispatcher: int, results: Tensor, expert_weights: Tensor) -> Tensor:
    return run_collective("combine", by_handle[dispatcher], _core.combine, None, results, expert_weights)


def combine(dispatcher: int, out: Tensor | None, results: Tensor, expert_weights: Tensor) -> Tensor:
    check_gradients(results=results, expert_weights=expert_weights, out=out)
    return _into(out, _combine(dispatcher, results, expert_weights))


def _grouped_product(_grouped: int, rows: Tensor, _offsets: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], outputs), dtype=dtype)


@operator("grouped_matmul", _grouped_product, ordered=False)
def _grouped_matmul(grouped: int, rows: Tensor, expert_offsets: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    out = _grouped_product(grouped, rows, expert_offsets, outputs, dtype)
    return _core.grouped_matmul(by_handle[grouped]._native, out, rows, expert_offsets, None)


def grouped_matmul(
    grouped: Any, out: Tensor | None, rows: Tensor, expert_offsets: Tensor, dtype_name: str | None
) -> Tensor:
    check_gradients(rows=rows, out=out)
    dtype = _result_dtype(out, dtype_name, rows.dtype)
    return _into(out, _grouped_matmul(grouped._handle, rows, expert_offsets, grouped.shape[1], dtype))


def _projections(
    _layers: Sequence[int], x: Tensor, outputs: Sequence[int], dtype: torch.dtype, *_: object
) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], count), dtype=dtype) for count in outputs]


@operator("linear", _projections)
def _linear(
    layers: Sequence[int], x: Tensor, outputs: Sequence[int], dtype: torch.dtype, same_tokens: bool
) -> list[Tensor]:
    owners = [by_handle[layer] for layer in layers]
    outs = _projections(layers, x, outputs, dtype)
    return list(type(owners[0]).forward_together(owners, x, same_tokens=same_tokens, out=outs))


def linear(
    layers: Sequence[Any], outs: Sequence[Tensor | None], x: Tensor, dtype_name: str | None, same_tokens: bool
) -> tuple[Tensor, ...]:
    check_gradients(x=x)
    dtype = _result_dtype(outs[0], dtype_name, x.dtype)
    for out in outs:
        check_gradients(out=out)
        if (other := _result_dtype(out, dtype_name, x.dtype)) != dtype:
            reject("the type of out", other, f"{dtype} for every layer")
    results = _linear([layer._handle for layer in layers], x, [layer.shape[0] for layer in layers], dtype, same_tokens)
    return tuple(_into(out, result) for out, result in zip(outs, results, strict=True))


def _products(
    _team: int, a: Tensor, shape: Sequence[int], dtype: torch.dtype, gather: bool, *_: object
) -> tuple[Tensor, Tensor]:
    return a.new_empty(shape, dtype=dtype), a.new_empty((*shape[:-1], a.shape[-1]) if gather else (0,))


@operator("matmul", _products)
def _matmul(
    team: int,
    a: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    gather: bool,
    name: str,
    b: Tensor | None,
    packed: int,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, gathered = _products(team, a, shape, dtype, gather)
    operands = (a, by_handle[packed]._native if b is None else b, None, None, a_scales, b_scales)
    run_collective(name, by_handle[team], _core.matmul, name, out, *operands, gathered if gather else None)
    return out, gathered


def _product_batch(team: Any, name: str, batch: Sequence[int], counts: Counts) -> Sequence[int]:
    if name == "all_gather_matmul":
        rows, *rest = batch or (1,)
        return (rows * team._size if counts is None else sum(counts), *rest)
    if name == "matmul_reduce_scatter":
        rows = math.prod(batch)
        each = (rows + team._size - 1) // team._size
        return (min(rows, (team._pe + 1) * each) - min(rows, team._pe * each),)
    return batch


def matmul(
    team: Any,
    name: str,
    out: Tensor | None,
    a: Tensor,
    b: Any,
    counts: Counts,
    dtype_name: str | None,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    gathered: Tensor | None,
) -> Tensor:
    check_gradients(a=a, a_scales=a_scales, out=out, gathered=gathered)
    dtype = _result_dtype(out, dtype_name, torch.float32 if a.dtype == torch.int8 else a.dtype)
    shape = (*_product_batch(team, name, a.shape[:-1], counts), b.shape[1])
    right = (b.detach(), NONE) if isinstance(b, Tensor) else (None, b._handle)
    gather = gathered is not None
    product, rows = _matmul(team._handle, a, shape, dtype, gather, name, *right, a_scales, detached(b_scales))
    _into(gathered, rows)
    return _into(out, product)


def _lender(team: int) -> _core.Team | None:
    return None if team == NONE else by_handle[team]._native


def _best(_team: int, x: Tensor, k: int, _largest: bool, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64 if labels is None else labels.dtype)


@operator("topk", _best, ordered=False)
def _topk(team: int, x: Tensor, k: int, largest: bool, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    return _core.topk(_lender(team), x, k, largest, labels)


def topk(team: Any, x: Tensor, *rest: Any) -> Any:
    check_gradients(x=x)
    return _topk(NONE if team is None else team._handle, x, *rest)


def _routes(_team: int, logits: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)


@operator("route", _routes, ordered=False)
def _route(
    team: int,
    logits: Tensor,
    k: int,
    scoring: str,
    bias: Tensor | None,
    groups: int,
    keep_groups: int,
    group_score: str,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return _core.route(_lender(team), logits, k, scoring, bias, groups, keep_groups, group_score, renormalize, scale)


def route(team: Any, logits: Tensor, k: int, scoring: str, bias: Tensor | None, *rest: Any) -> Any:
    check_gradients(logits=logits)
    return _route(NONE if team is None else team._handle, logits, k, scoring, detached(bias), *rest)
