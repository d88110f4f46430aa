"""The collectives of a process group, each with the arguments of its method's long form.

All return the tensors of their result. A list of several tensors stands for several devices of one rank, as with
gloo, except in the coalesced calls, where each tensor is a call of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from symfuse import _core
from symfuse._arrays import integers
from symfuse._errors import bad_argument
from symfuse._team import Team
from symfuse.torch._agreement import agree
from symfuse.torch._reductions import EVERY_RANK, Target, name_of, reduce_into
from symfuse.torch._tensors import check_alike, check_types, flat, flat_output, joined, listed, native, only, store

Tensors = Sequence[Tensor]

DEFAULTS = dist.ReduceOptions()  # It has every field that any collective reads.


class Unwritten(list[Tensor]):
    """A result that this rank has only read, as the root of a broadcast does."""


def barrier(team: Team, opts: Any = DEFAULTS) -> Tensors:
    team.barrier()
    return []


def broadcast(team: Team, tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    root, index = _root(team, opts), opts.rootTensor
    if not 0 <= index < len(listed(tensors)):
        raise bad_argument(f"the root tensor is {index}, and the list has {len(tensors)}")
    source, is_root = tensors[index], root == team.pe
    data = flat(source) if is_root else flat_output(source)
    others = [*tensors[:index], *tensors[index + 1 :]]
    if others:
        check_alike(data, *map(flat_output, others))
    _core.broadcast(team._native, native(data), root)
    for tensor in others if is_root else tensors:
        store(tensor, data)
    return Unwritten(tensors) if is_root and not others else tensors


def allreduce(team: Team, tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    terms = [*map(flat_output, listed(tensors))]
    reduce_into(team, EVERY_RANK, terms[0], terms, name_of(opts.reduceOp))
    for tensor in tensors:
        store(tensor, terms[0])
    return tensors


def allreduce_coalesced(team: Team, tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    for tensor in _series(team, "all_reduce", tensors):
        allreduce(team, [tensor], opts)
    return tensors


def reduce(team: Team, tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    target = Target("reduce", _root(team, opts))
    data = (flat_output if target.includes(team.pe) else flat)(only(tensors))
    reduce_into(team, target, data, [data], name_of(opts.reduceOp))
    if not target.includes(team.pe):
        return Unwritten(tensors)
    store(tensors[0], data)
    return tensors


def reduce_scatter(
    team: Team, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = DEFAULTS
) -> Tensors:
    parts = [flat(part) for part in listed(only(input_tensors), team.size)]
    out = flat_output(only(output_tensors))
    reduce_into(team, Target("reduce_scatter", counts=_counts(parts)), out, [joined(parts)], name_of(opts.reduceOp))
    store(output_tensors[0], out)
    return output_tensors


def reduce_scatter_single(team: Team, outputTensor: Tensor, inputTensor: Tensor, opts: Any = DEFAULTS) -> Tensors:
    out = flat_output(outputTensor)
    reduce_into(team, Target("reduce_scatter"), out, [flat(inputTensor)], name_of(opts.reduceOp))
    store(outputTensor, out)
    return [outputTensor]


def reduce_scatter_single_coalesced(team: Team, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Tensors:
    listed(outputs, len(listed(inputs)))
    for output, tensor in zip(outputs, _series(team, "reduce_scatter", inputs), strict=True):
        reduce_scatter_single(team, output, tensor, opts)
    return outputs


def allgather(team: Team, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    """Each list of outputs gets all inputs of all ranks, rank by rank."""
    each = len(listed(input_tensors))
    lists = [listed(outputs, team.size * each) for outputs in listed(output_tensors, each)]
    mine = joined([flat(tensor) for tensor in input_tensors])
    sizes = [_sizes(outputs, mine) for outputs in lists]
    if odd := [other for other in sizes if other != sizes[0]]:
        raise bad_argument(f"one list of outputs has the sizes {sizes[0]} and another {odd[0]}, expected the same")
    counts = [sum(sizes[0][rank * each : (rank + 1) * each]) for rank in range(team.size)]
    parts = _move(team, "all_gather", sizes[0], mine, counts, None)
    return [tensor for outputs in lists for tensor in _fill(outputs, parts)]


def all_gather_single(team: Team, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Tensors:
    out = flat_output(output)
    _core.exchange(team._native, "all_gather", native(out), native(flat(input)), "sum", 0, None, None)
    store(output, out)
    return [output]


def allgather_coalesced(
    team: Team, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = DEFAULTS
) -> Tensors:
    for of_rank in listed(output_lists, team.size):
        listed(of_rank, len(listed(input_list)))
    for index, tensor in enumerate(_series(team, "all_gather", input_list)):
        allgather(team, [[of_rank[index] for of_rank in output_lists]], [tensor])
    return [tensor for of_rank in output_lists for tensor in of_rank]


def all_gather_single_coalesced(team: Team, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Tensors:
    listed(outputs, len(listed(inputs)))
    for output, tensor in zip(outputs, _series(team, "all_gather", inputs), strict=True):
        all_gather_single(team, output, tensor)
    return outputs


def alltoall(team: Team, output_tensors: Tensors, input_tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    parts = [flat(part) for part in listed(input_tensors, team.size)]
    sizes = _sizes(listed(output_tensors, team.size), parts[0])
    return _fill(output_tensors, _move(team, "all_to_all", sizes, joined(parts), _counts(parts), sizes))


def all_to_all_single(
    team: Team,
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    opts: Any = DEFAULTS,
) -> Tensors:
    out, mine = flat_output(output), flat(input)
    counts = _split(team, "input", input, input_split_sizes), _split(team, "output", output, output_split_sizes)
    _core.exchange(team._native, "all_to_all", native(out), native(mine), "sum", 0, *counts)
    store(output, out)
    return [output]


def gather(team: Team, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = DEFAULTS) -> Tensors:
    root, mine = _root(team, opts), flat(only(input_tensors))
    outputs = listed(only(output_tensors), team.size) if root == team.pe else []
    sizes = _sizes(outputs, mine)
    parts = _move(team, "all_to_all", sizes, mine, _only_at(team, root, len(mine)), sizes or [0] * team.size)
    return _fill(outputs, parts)


def gather_single(team: Team, output: Tensor, input: Tensor, opts: Any = DEFAULTS) -> Tensors:
    if _root(team, opts) != team.pe:
        return gather(team, [], [input], opts)
    out, count = flat_output(output), len(flat(input))
    if len(out) != team.size * count:
        raise bad_argument(f"the output has {len(out)} elements, expected {count} for each of {team.size} ranks")
    gather(team, [out.split([count] * team.size)], [input], opts)
    store(output, out)
    return [output]


def scatter(team: Team, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = DEFAULTS) -> Tensors:
    root, out = _root(team, opts), flat_output(only(output_tensors))
    parts = listed(only(input_tensors), team.size) if root == team.pe else [out[:0]] * team.size
    parts = [flat(part) for part in parts]
    counts = _counts(parts), _only_at(team, root, len(out))
    _core.exchange(team._native, "all_to_all", native(out), native(joined(parts)), "sum", 0, *counts)
    store(output_tensors[0], out)
    return output_tensors


def _root(team: Team, opts: Any) -> int:
    if not 0 <= (root := int(opts.rootRank)) < team.size:
        raise bad_argument(f"the root is rank {root}, which is out of range in a group of {team.size}")
    return root


def _series(team: Team, call: str, tensors: Tensors) -> Tensors:
    """The tensors of a coalesced call, once all ranks are known to have as many."""
    if len(listed(tensors)) > 1:
        agree(team, f"{call} on {len(tensors)} tensors")
    return tensors


def _counts(parts: Tensors) -> list[int]:
    return [part.numel() for part in parts]


def _sizes(outputs: Tensors, like: Tensor) -> list[int]:
    """Checks that `outputs` can take elements of `like`'s type."""
    parts = [flat_output(output) for output in outputs]
    check_types(parts, like.dtype)
    return _counts(parts)


def _only_at(team: Team, root: int, count: int) -> list[int]:
    return [count if rank == root else 0 for rank in range(team.size)]


def _split(team: Team, name: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """The elements for each rank. No `rows` mean equal parts."""
    if not (rows := integers(f"{name}_split_sizes", rows)):
        if (count := tensor.numel()) % team.size:
            raise bad_argument(f"the {name} has {count} elements, which {team.size} ranks cannot share equally")
        return [count // team.size] * team.size
    length, *rest = tensor.shape or [1]
    if len(rows) != team.size or sum(rows) != length or min(rows) < 0:
        raise bad_argument(f"{name}_split_sizes is {rows}, expected {team.size} sizes that add up to {length} rows")
    return [count * math.prod(rest) for count in rows]


def _move(
    team: Team, call: str, sizes: list[int], mine: Tensor, counts: list[int], arriving: list[int] | None
) -> Tensors:
    """An exchange whose result is cut into parts of `sizes`."""
    whole = mine.new_empty(sum(sizes))
    _core.exchange(team._native, call, native(whole), native(mine), "sum", 0, counts, arriving)
    return whole.split(sizes) if sizes else []


def _fill(outputs: Tensors, parts: Tensors) -> Tensors:
    for output, part in zip(outputs, parts, strict=True):
        store(output, part)
    return outputs
