"""PyTorch's reductions, made of the library's sum, product, min and max."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from symfuse import _core
from symfuse._errors import bad_argument
from symfuse._team import Team
from symfuse.torch._agreement import agree
from symfuse.torch._tensors import NATIVE_TYPES, check_alike, check_types, native

_SUBNORMAL = 1e-320
_OPS = dist.ReduceOp.RedOpType
_IN_LIBRARY = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_ON_BOOLEANS = {"SUM": "max", "PRODUCT": "min", "MIN": "min", "MAX": "max"}
_ARITHMETIC = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# Reading a reduction's `op` takes a microsecond longer than hashing it.
_BY_HASH = {hash(dist.ReduceOp(getattr(_OPS, name))): name for name in _IN_LIBRARY}


class Target(NamedTuple):
    """Who gets which part of a reduction."""

    call: str  # "all_reduce", "reduce" or "reduce_scatter"
    root: int = 0
    counts: list[int] | None = None

    def includes(self, rank: int) -> bool:
        return self.call != "reduce" or rank == self.root


EVERY_RANK = Target("all_reduce")


def name_of(op: Any) -> str:
    return _BY_HASH.get(hash(op)) or op.op.name


def reduce_into(team: Team, target: Target, out: Tensor, terms: Sequence[Tensor], op: str) -> None:
    """Collective. Reduces the flat `terms` of all ranks into the flat `out`."""
    x = terms[0]
    if op in _IN_LIBRARY and x.dtype in NATIVE_TYPES and len(terms) == 1:
        return _exchange(team, target, out, x, _IN_LIBRARY[op])
    _check(team, target, out, terms, op)
    place = f" at rank {target.root}" if target.call == "reduce" else f" in {target.counts}" if target.counts else ""
    agree(team, f"{target.call}({op} of {len(terms)} x {x.numel()} {x.dtype}{place})")
    with torch.inference_mode():  # The one mode in which every tensor may be written.
        if op == "AVG":
            _average(team, target, native(out), [native(term) for term in terms])
        elif op in _BITWISE:
            _reduce_bits(team, target, out, terms, op)
        else:
            in_library = (_ON_BOOLEANS if x.dtype is torch.bool else _IN_LIBRARY)[op]
            _exchange(team, target, native(out), native(functools.reduce(_ARITHMETIC[op], terms)), in_library)


def _check(team: Team, target: Target, out: Tensor, terms: Sequence[Tensor], op: str) -> None:
    x = terms[0]
    check_alike(*terms)
    check_types([out], x.dtype)
    if x.is_complex():
        possible = op in ("SUM", "AVG")
    elif x.is_floating_point():
        possible = x.dtype in NATIVE_TYPES and (op in _IN_LIBRARY or op == "AVG")
    else:
        possible = op in _IN_LIBRARY or op in _BITWISE
    if not possible:
        raise bad_argument(f"the symfuse backend has no {op} of {x.dtype}")
    if target.call == "reduce_scatter":
        part = target.counts[team.pe] if target.counts else len(x) / team.size
        if len(out) != part:
            raise bad_argument(f"the output has {len(out)} elements, and this rank's part of the input has {part:.15g}")


def _exchange(team: Team, target: Target, out: Tensor, x: Tensor, op: str) -> None:
    _core.exchange(team._native, target.call, out, x, op, target.root, target.counts, None)


def _average(team: Team, target: Target, out: Tensor, terms: Sequence[Tensor]) -> None:
    """The sum has at least 32 bits. Its terms shrink by a power of two, so that it cannot overflow."""
    wide = torch.promote_types(out.dtype, torch.float32)
    scale = 0.5 ** (team.size * len(terms) - 1).bit_length()
    mine = functools.reduce(torch.add, (term.to(wide) * scale for term in terms))
    total = mine if mine.shape == out.shape else mine.new_empty(out.shape)
    _exchange(team, target, total, mine, "sum")
    if target.includes(team.pe):
        _divide(total, team.size * scale)
        out.copy_(total)


def _divide(x: Tensor, divisor: float) -> None:
    """With the same bits on a rank that flushes subnormals. That is set by thread, and NumPy uses only this one."""
    flushes = _SUBNORMAL * 2 == 0
    torch.set_flush_denormal(False)
    try:
        np.divide(array := x.numpy(), divisor, out=array)
    finally:
        torch.set_flush_denormal(flushes)


def _reduce_bits(team: Team, target: Target, out: Tensor, terms: Sequence[Tensor], op: str) -> None:
    """The library has no bitwise reductions, so each rank folds what all have."""
    mine = functools.reduce(_BITWISE[op], (term.as_strided(term.shape, [1]).view(torch.uint8) for term in terms))
    result = functools.reduce(_BITWISE[op], team.all_gather(mine[None])).view(out.dtype)
    if target.call == "reduce_scatter":
        result = result.split(target.counts or [len(out)] * team.size)[team.pe]
    if target.includes(team.pe):
        out.copy_(result)
