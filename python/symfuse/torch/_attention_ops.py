"""Attention and its cache as `torch.compile` sees them. The operators' order also keeps the cache's calls in order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse import _core
from symfuse._attention import Variants
from symfuse._calls import by_handle
from symfuse.torch._ops import check_gradients, detached, operator, run_collective


def _prepared(variants: tuple[Any, ...]) -> tuple[Any, ...]:
    *numbers, slopes, sinks, mask = variants
    check_gradients(mask=mask)
    return *numbers, detached(slopes), detached(sinks), mask


def _listed(indices: Any) -> Tensor:
    if isinstance(indices, range):
        return torch.arange(indices.start, indices.stop, indices.step)
    return indices if isinstance(indices, Tensor) else torch.tensor(indices)


@operator("attention", lambda _team, q, _k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]))
def _attention(
    team: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    variants = Variants(causal, window, scale, soft_cap, slopes, sinks, mask).narrowed()
    return run_collective("attention", by_handle[team], _core.attention, None, q, k, v, variants)


def attention(team: int, q: Tensor, k: Tensor, v: Tensor, variants: tuple[Any, ...]) -> Tensor:
    check_gradients(q=q, k=k, v=v)
    return _attention(team, q, k, v, *_prepared(variants))


@operator("write_rows", lambda *_: None)
def _write_rows(cache: int, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor | None) -> None:
    by_handle[cache].write(rows, k, v, positions=positions)


def write_rows(cache: int, rows: Any, positions: Any, k: Tensor, v: Tensor | None) -> None:
    check_gradients(k=k, v=v)
    _write_rows(cache, _listed(rows), _listed(positions), k, v)


@operator("attend_cache", lambda _cache, value_size, q, *_: q.new_empty(*q.shape[:-1], value_size))
def _attend_cache(
    cache: int,
    value_size: int,
    q: Tensor,
    queries: Sequence[int],
    rows: Sequence[Tensor],
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    sequences = list(zip(queries, rows, strict=True))
    return by_handle[cache].attend(
        q,
        sequences,
        causal=causal,
        window=window,
        scale=scale,
        soft_cap=soft_cap,
        slopes=slopes,
        sinks=sinks,
        mask=mask,
    )


def attend_cache(
    cache: int, value_size: int, q: Tensor, queries: Sequence[int], rows: Sequence[Any], variants: tuple[Any, ...]
) -> Tensor:
    check_gradients(q=q)
    return _attend_cache(cache, value_size, q, queries, [_listed(each) for each in rows], *_prepared(variants))
