"""The overloads of `ProcessGroup` that take a bare tensor, a root, a reduction or a timeout in place of options.

Each has the parameters of PyTorch's, and returns the arguments of the long form.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from symfuse._arrays import integer, reject

Arguments = tuple[Any, ...]
Tensors = Sequence[Tensor]
Timeout = timedelta | None

_SUM = dist.ReduceOp.SUM


def barrier(timeout: Timeout = None) -> Arguments:
    return (_options(timeout),)


def broadcast(tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [tensor], _options(timeout, root)


def allreduce(tensors: Any = None, op: Any = _SUM, timeout: Timeout = None, *, tensor: Any = None) -> Arguments:
    given = tensors if tensor is None else tensor
    return [given] if isinstance(given, Tensor) else given, _options(timeout, op=op)


def reduce(tensor: Tensor, root: int, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [tensor], _options(timeout, root, op)


def reduce_scatter(output: Tensor, input: Tensors, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [output], [input], _options(timeout, op=op)


def allgather(output_tensors: Tensors, input_tensor: Tensor, timeout: Timeout = None) -> Arguments:
    return [output_tensors], [input_tensor], _options(timeout)


def alltoall(output_tensors: Tensors, input_tensors: Tensors, timeout: Timeout = None) -> Arguments:
    return output_tensors, input_tensors, _options(timeout)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    timeout: Timeout = None,
) -> Arguments:
    return output, input, output_split_sizes, input_split_sizes, _options(timeout)


def gather(output_tensors: Tensors, input_tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [output_tensors], [input_tensor], _options(timeout, root)


def scatter(output_tensor: Tensor, input_tensors: Tensors, root: int, timeout: Timeout = None) -> Arguments:
    return [output_tensor], [input_tensors], _options(timeout, root)


def _options(timeout: Timeout, root: int = 0, op: Any = _SUM) -> Any:
    if not isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        reject("op", op, "a ReduceOp")
    options = dist.ReduceOptions()
    options.rootRank, options.reduceOp = integer("root", root), op
    if timeout is not None:
        try:
            options.timeout = timeout
        except TypeError:
            reject("timeout", timeout, "a timedelta")
    return options
