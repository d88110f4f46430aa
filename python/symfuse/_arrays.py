"""What NumPy arrays and PyTorch tensors do differently. The extension module calls some of this on its slow paths."""

import operator
import reprlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from symfuse._errors import bad_argument


class Array(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)


def reject(name: str, value: object, expected: str) -> NoReturn:
    raise bad_argument(f"{name} is {reprlib.repr(value)}, expected {expected}")


def integer(name: str, value: Any) -> int:
    try:
        return value if isinstance(value, int) else operator.index(value)
    except TypeError:
        reject(name, value, "an integer")


def integers(name: str, values: Any) -> list[int]:
    try:
        return [value if isinstance(value, int) else operator.index(value) for value in values]
    except TypeError:
        reject(name, values, "a sequence of integers")


def is_torch_dtype(dtype: object) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def dtype_name(dtype: Any) -> str:
    """The name that both libraries give a type, which may come from either or be that name."""
    if is_torch_dtype(dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        reject("dtype", dtype, "an element type of NumPy or PyTorch")


def numpy_dtype(dtype: Any) -> Any:
    if (name := dtype_name(dtype)) != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise bad_argument("NumPy has no bfloat16 of its own: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def has_dtype(array: Any, name: str) -> bool:
    """False for anything that is no array. NumPy takes microseconds to spell a type, so this compares them."""
    if isinstance(array, np.ndarray):
        return array.dtype.type is getattr(np, name)
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor) and array.dtype == getattr(torch, name)


def converted(array: Any, name: str, *, same_bits: bool = False) -> Any:
    if isinstance(array, np.ndarray):
        return array.view(name) if same_bits else array.astype(name, copy=False)
    dtype = getattr(sys.modules["torch"], name)
    return array.view(dtype) if same_bits else array.to(dtype)


def empty(shape: Sequence[int], dtype: Any) -> Any:
    """A tensor if `dtype` is PyTorch's, else a NumPy array."""
    if is_torch_dtype(dtype):
        return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    return np.empty(shape, numpy_dtype(dtype))


def from_bytes(memory: Any, dtype: Any, shape: Sequence[int]) -> Any:
    """A view of the extension module's bytes: a tensor if `dtype` is PyTorch's, else a NumPy array."""
    if not is_torch_dtype(dtype):
        return memory.view(dtype).reshape(shape)
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(memory) if isinstance(memory, np.ndarray) else memory
    return tensor.view(dtype).view(shape) if len(tensor) else tensor.new_empty(shape, dtype=dtype)


def gpu_index(device: Any, dtype: Any) -> int | None:
    if device is None or str(device) == "cpu":
        return None
    if not is_torch_dtype(dtype):
        reject("dtype", dtype, f"one of PyTorch's for an array on {device}")
    torch = sys.modules["torch"]
    if (device := torch.device(device)).type != "cuda":
        reject("device", str(device), "'cpu' or a CUDA device")
    if not torch.cuda.is_available():
        raise bad_argument(f"device is '{device}', and PyTorch finds no GPU")
    return int(torch.cuda.current_device() if device.index is None else device.index)


def check_plain(name: str, array: Any) -> None:
    """Refuses all but a tensor that has its values in its own memory."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        _reject_kind(name, array)
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise bad_argument(f"{name} is a {type(array).__name__}, expected a plain tensor")


def refuse_gradient(name: str) -> NoReturn:
    raise bad_argument(
        f"{name} requires a gradient, which symfuse does not compute; use torch.no_grad() or {name}.detach()"
    )


def contiguous_copy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.array(array, array.dtype.newbyteorder("="), order="C")
    return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def assign(array: Any, values: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = values
        return
    with sys.modules["torch"].inference_mode():  # The one mode in which every tensor may be written.
        array.copy_(values)


def _reject_kind(name: str, array: object) -> NoReturn:
    kind = "None" if array is None else f"a {type(array).__name__}"
    raise bad_argument(f"{name} is {kind}, expected a NumPy array or a PyTorch tensor")
