"""The `torch.distributed` backend.

Each process group is a job of its own, since PyTorch tells only a subgroup's members of it. A call is complete when it
returns, so the work that an asynchronous one hands back has already been done.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse import _core
from symfuse._calls import collective
from symfuse._errors import ClosedError, bad_argument
from symfuse._init import join_through
from symfuse._team import Team
from symfuse._versions import private_names_of

with private_names_of("torch"):
    from torch._C._distributed_c10d import _create_work_from_future

NAME = "symfuse"
_OPS = dist.ReduceOp.RedOpType
_REDUCTIONS = {int(_OPS.SUM): "sum", int(_OPS.PRODUCT): "product", int(_OPS.MIN): "min", int(_OPS.MAX): "max"}
# Reading a reduction's `op` takes a microsecond longer than hashing it.
_BY_HASH = {hash(dist.ReduceOp(_OPS(code))): op for code, op in _REDUCTIONS.items()}
_ON_BOOLEANS = {"sum": "max", "product": "min", "min": "min", "max": "max"}
_BITWISE = {int(_OPS.BAND): torch.bitwise_and, int(_OPS.BOR): torch.bitwise_or, int(_OPS.BXOR): torch.bitwise_xor}
_AVERAGE = int(_OPS.AVG)
_NATIVE_TYPES = frozenset(
    getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64")
)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: object) -> "ProcessGroupSymfuse":
    # As with gloo, the threads and their cores stay PyTorch's.
    settings = {"threads": 1, "bind": False, "timeout": options.timeout}
    if options.global_ranks_in_group:
        settings["trace"] = ""  # The file is the default group's.
    return ProcessGroupSymfuse(join_through(options.store, options.group_rank, options.group_size, settings))


def _done(tensors: Sequence[Tensor], options: Any) -> Any:
    if not getattr(options, "asyncOp", True):
        return None
    future = torch.futures.Future()
    future.set_result(list(tensors))
    return _create_work_from_future(future)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise bad_argument(f"the {NAME} backend takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _plain(tensor: Tensor) -> Tensor:
    """Without autograd, which collectives bypass, and in a type that the library has."""
    if tensor.layout is not torch.strided or not tensor.is_cpu:
        raise bad_argument(f"the {NAME} backend takes dense CPU tensors, not a {tensor.layout} one on {tensor.device}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _NATIVE_TYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(getattr(torch, f"uint{8 * tensor.itemsize}"))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_plain(tensor).reshape(-1) for tensor in tensors])


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [_plain(tensor).numel() for tensor in tensors]


def _lacks(what: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"the {NAME} backend has no {what}; use new_group(backend='gloo') for that")

    return method


class ProcessGroupSymfuse(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, team: Team) -> None:
        super().__init__(team.pe, team.size)
        self._team: Team | None = team
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self._live().timeout = timeout

    def shutdown(self) -> None:
        self._team = None  # Leaves without waiting for the others, as gloo does.

    def abort(self) -> None:
        self._live().abort("its process group was aborted")

    def barrier(self, opts: Any = None) -> Any:
        team = self._live()
        usual, limit = team.timeout, getattr(opts, "timeout", timedelta())
        team.timeout = limit if limit > timedelta() else usual
        try:
            team.barrier()
        finally:
            team.timeout = usual
        return _done([], opts)

    @collective("broadcast")
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:
        for tensor in tensors:
            _core.broadcast(self._live()._native, _plain(tensor), getattr(opts, "rootRank", 0))
        return _done(tensors, opts)

    @collective("all_reduce")
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        op = "sum" if opts is None else _BY_HASH.get(hash(opts.reduceOp))
        for tensor in tensors:
            if op and tensor.dtype in _NATIVE_TYPES:  # The call whose latency counts most takes the shortest way.
                data = _plain(tensor)
                _core.exchange(self._live()._native, "all_reduce", data, data, op, 0, None, None)
            else:
                self._reduce("all_reduce", tensor, tensor, opts)
        return _done(tensors, opts)

    @collective("reduce")
    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        for tensor in tensors:
            self._reduce("reduce", tensor, tensor, opts, root=opts.rootRank)
        return _done(tensors, opts)

    @collective("reduce_scatter")
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:
        parts = self._one_each(_only(inputs))
        whole = torch.cat([part.detach().reshape(-1) for part in parts])
        self._reduce("reduce_scatter", _only(outputs), whole, opts, counts=[part.numel() for part in parts])
        return _done(outputs, opts)

    @collective("reduce_scatter")
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._reduce("reduce_scatter", output, tensor, opts)
        return _done(outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @collective("all_gather")
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        parts = self._one_each(_only(outputs))
        self._move("all_gather", parts, _joined([_only(inputs)]), _counts(parts), None)
        return _done(parts, opts)

    @collective("all_gather")
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        for index, tensor in enumerate(inputs):
            self.allgather([[of_rank[index] for of_rank in outputs]], [tensor], opts)
        return _done([tensor for of_rank in outputs for tensor in of_rank], opts)

    @collective("all_gather")
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            _core.exchange(self._live()._native, "all_gather", _plain(output), _plain(tensor), "sum", 0, None, None)
        return _done(outputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @collective("all_to_all")
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        sent = self._one_each(inputs)
        self._move("all_to_all", self._one_each(outputs), _joined(sent), _counts(sent), _counts(outputs))
        return _done(outputs, opts)

    @collective("all_to_all")
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Any:
        counts = (input_rows or None, output_rows or None)
        _core.exchange(self._live()._native, "all_to_all", _plain(output), _plain(tensor), "sum", 0, *counts)
        return _done([output], opts)

    @collective("gather")
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        is_root = opts.rootRank == self._live().pe
        parts = self._one_each(_only(outputs)) if is_root else []
        mine = _joined([_only(inputs)])
        arriving = _counts(parts) if is_root else [0] * self._live().size
        self._move("all_to_all", parts, mine, self._at_root(len(mine), opts), arriving)
        return _done(parts, opts)

    @collective("gather")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        team = self._live()
        parts = list(output.view(team.size, tensor.numel())) if opts.rootRank == team.pe else []
        return self.gather([parts], [tensor], opts)

    @collective("scatter")
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
        mine = _plain(_only(outputs))
        if opts.rootRank == self._live().pe:
            parts = self._one_each(_only(inputs))
            whole, leaving = _joined(parts), _counts(parts)
        else:
            whole, leaving = mine.new_empty(0), [0] * self._live().size
        self._move("all_to_all", outputs, whole, leaving, self._at_root(mine.numel(), opts))
        return _done(outputs, opts)

    # Other names under which PyTorch's releases call the same.
    allreduce_coalesced = allreduce
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    send = recv = recv_anysource = recvAnysource = _lacks("send or recv")
    _get_backend = get_backend = _lacks("batched send and recv, nor other features of native backends")

    def _live(self) -> Team:
        if self._team is None:
            raise ClosedError("the process group has been destroyed")
        return self._team

    def _one_each(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) != (ranks := self._live().size):
            raise bad_argument(f"the list has {len(tensors)} tensors, expected one for each of {ranks} ranks")
        return tensors

    def _at_root(self, count: int, opts: Any) -> list[int]:
        return [count if rank == opts.rootRank else 0 for rank in range(self._live().size)]

    def _move(
        self, name: str, parts: list[Tensor], flat: Tensor, counts: list[int], arriving: list[int] | None
    ) -> None:
        """An exchange whose result belongs in several tensors."""
        targets = [_plain(part) for part in parts]
        if odd := {target.dtype for target in targets} - {flat.dtype}:
            raise bad_argument(f"an output is {odd.pop()}, and the input is {flat.dtype}")
        sizes = [target.numel() for target in targets]
        whole = flat.new_empty(sum(sizes))
        _core.exchange(self._live()._native, name, whole, flat, "sum", 0, counts, arriving)
        with torch.inference_mode():
            for target, values in zip(targets, whole.split(sizes), strict=True):
                target.copy_(values.view(target.shape))

    def _reduce(
        self, name: str, output: Tensor, tensor: Tensor, opts: Any, root: int = 0, counts: list[int] | None = None
    ) -> None:
        code = int(_OPS.SUM if opts is None else opts.reduceOp.op)
        op = (
            "sum" if code == _AVERAGE and (tensor.is_floating_point() or tensor.is_complex()) else _REDUCTIONS.get(code)
        )
        if op is None:
            return self._reduce_bits(name, output, tensor, code, root, counts)
        if tensor.dtype not in _NATIVE_TYPES:
            op = _reduction_in_other_type(tensor.dtype, op)
        team = self._live()
        source = _plain(tensor)
        result = source if output is tensor else _plain(output)
        _core.exchange(team._native, name, result, source, op, root, counts, None)
        if code == _AVERAGE and (name != "reduce" or root == team.pe):
            with torch.inference_mode():
                result.div_(team.size)

    def _reduce_bits(
        self, name: str, output: Tensor, tensor: Tensor, code: int, root: int, counts: list[int] | None
    ) -> None:
        """The library has no bitwise reductions, so each rank folds what all have."""
        if code not in _BITWISE or tensor.is_floating_point() or tensor.is_complex():
            raise bad_argument(f"the {NAME} backend has no {_OPS(code).name} of {tensor.dtype}")
        team = self._live()
        result = functools.reduce(_BITWISE[code], team.all_gather(_plain(tensor).reshape(1, -1)))
        if name == "reduce_scatter":
            result = result.split(counts or [output.numel()] * team.size)[team.pe]
        if name != "reduce" or root == team.pe:
            with torch.inference_mode():
                _plain(output).copy_(result.view(output.shape))


def _reduction_in_other_type(dtype: torch.dtype, op: str) -> str:
    """The reduction to apply to the view that `_plain` makes."""
    if dtype is torch.bool:
        return _ON_BOOLEANS[op]
    if (dtype.is_complex and op != "sum") or dtype.is_floating_point:
        raise bad_argument(f"the {NAME} backend has no {op} of {dtype}")
    return op
