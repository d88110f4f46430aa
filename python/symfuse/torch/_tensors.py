"""The backend's tensors as the library takes them: flat, since gloo compares no shapes between ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse._arrays import reject
from symfuse._errors import bad_argument

NATIVE_TYPES = frozenset(
    getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64")
)


def listed(tensors: Any, count: int | None = None) -> Sequence[Any]:
    """Refuses a bare tensor, which would pass for a list of its rows."""
    if not isinstance(tensors, (list, tuple)):
        reject("a list of tensors", tensors, "a list")
    if not tensors if count is None else len(tensors) != count:
        raise bad_argument(f"the list has {len(tensors)} entries, expected {'1 or more' if count is None else count}")
    return tensors


def only(tensors: Any) -> Any:
    return listed(tensors, 1)[0]


def flat(tensor: Tensor) -> Tensor:
    """The elements in order: a view if `tensor` is contiguous, and else a copy."""
    tensor = dense(tensor)
    return tensor if tensor.ndim == 1 and tensor.is_contiguous() else tensor.ravel()


def flat_output(tensor: Tensor) -> Tensor:
    """`flat` for a tensor that `store` will write. What could fail there fails here, while the peers still listen."""
    tensor = dense(tensor)
    if not tensor.is_contiguous():
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            if stride == 0 and size > 1:
                raise bad_argument(f"the output is expanded along axis {axis}, so it cannot be written")
        tensor = tensor.contiguous()
    return tensor if tensor.ndim == 1 else tensor.ravel()


def store(tensor: Tensor, values: Tensor) -> None:
    """Gives `tensor` the flat `values`, unless they are a view of it."""
    if values is not tensor and (tensor := dense(tensor)).data_ptr() != values.data_ptr():
        with torch.inference_mode():  # The one mode in which every tensor may be written.
            tensor.data.copy_(values.view(tensor.shape))


def native(tensor: Tensor) -> Tensor:
    """A flat tensor in a type that the library has, with a row for each element."""
    if tensor.dtype in NATIVE_TYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(getattr(torch, f"uint{8 * tensor.itemsize}"))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Flat tensors of one type, end to end."""
    check_types(tensors, tensors[0].dtype)
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def check_types(tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if tensor.dtype is not dtype:
            raise bad_argument(f"one tensor is {dtype} and another is {tensor.dtype}, expected the same type")


def check_alike(first: Tensor, *others: Tensor) -> None:
    check_types(others, first.dtype)
    for other in others:
        if other.numel() != first.numel():
            raise bad_argument(f"one tensor has {first.numel()} elements and another {other.numel()}, expected as many")


def dense(tensor: Tensor) -> Tensor:
    """Without autograd, which communication bypasses."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            reject("a tensor", tensor, "a torch.Tensor")
        if hasattr(tensor, "trigger_wait"):  # The result of a functional collective wraps a plain tensor.
            tensor = tensor.trigger_wait()
    if tensor.layout is not torch.strided or not tensor.is_cpu:
        raise bad_argument(f"the symfuse backend takes dense CPU tensors, not a {tensor.layout} one on {tensor.device}")
    return tensor.detach() if tensor.requires_grad else tensor
