"""Matrices as checkpoints hold them."""

import sys
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from symfuse import _core
from symfuse._arrays import Array, check_plain, dtype_name, reject
from symfuse._errors import bad_argument

Quantization = Literal["int8", "q8_0", "q4_0", "fp8"]
Arithmetic = Literal["standard", "narrow"]

# The library sees floats of 8 bits or fewer as bytes, and cannot tell them apart. These are the ones it takes them for.
_SMALL_FLOATS = {
    ("fp8", "data"): "float8_e4m3fn",
    ("fp8", "scales"): "float8_e8m0fnu",
    ("f8_e4m3", "data"): "float8_e4m3fn",
    ("mxfp8", "data"): "float8_e4m3fn",
    ("mxfp8", "scales"): "float8_e8m0fnu",
    ("mxfp4", "data"): "float4_e2m1fn_x2",
    ("mxfp4", "scales"): "float8_e8m0fnu",
    ("nvfp4", "data"): "float4_e2m1fn_x2",
    ("nvfp4", "scales"): "float8_e4m3fn",
}


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [outputs, inputs] as a checkpoint holds it, or a stack: then every array has the experts' axis in front.

    The arrays are not copied, and may have any strides, except that the bytes of a GGUF row are contiguous. The call
    that takes a `Weight` checks it, so that a bad one is an error on every PE. docs/formats.md says what each format
    takes; a field that it has no use for is an error.
    """

    data: Array
    """Without a format: floats, or int8 with a scale for each output. With one: the codes, packed along the inputs."""
    _: KW_ONLY
    format: str | None = None
    """One of `weight_formats()`, such as "q4_k", "int4" or "fp8"."""
    scales: Array | None = None
    """[groups of outputs, groups of inputs], where trailing axes of length 1 may be left out."""
    group_size: int = 0
    """The inputs that share a scale: a multiple of 16, or 0 for all. The last group may be shorter."""
    group_outputs: int = 0
    """The outputs that share a scale. It may be 0 if each has its own, or all have one."""
    zero_points: Array | None = None
    """Integers in the shape of `scales`: the code that stands for zero. By default the middle one."""
    group_index: Array | None = None
    """GPTQ's `g_idx`, integers [inputs]: the group of each input, if groups are not runs."""
    global_scale: Array | float | None = None
    """A further factor, [] or [outputs], as NVFP4 has one. A number stands for every matrix of a stack."""
    bias: Array | None = None
    """[outputs], added to the product."""
    inputs: int = 0
    """Needed only if a row of `data` ends in unused codes, and nothing else gives the number of inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values: [outputs, inputs] or [experts, outputs, inputs]."""
        return _core.weight_shape(as_weight("weight", self))

    def dequantize(self, quantize: Quantization | None = None) -> Any:
        """The values in float32, after `quantize` and without the bias, in an array of the same kind as `data`.

        It is for checking results: operators do not need it.
        """
        return _core.dequantize(as_weight("weight", self), quantize)


@dataclass(frozen=True, kw_only=True)
class FormatInfo:
    """GGUF holds `block_inputs` inputs in `block_bytes` bytes. Both are 0 if GGUF has no such type."""

    name: str
    block_inputs: int
    block_bytes: int


def weight_formats() -> dict[str, FormatInfo]:
    """Every value of `Weight.format`. Later releases may add more."""
    return {
        name: FormatInfo(name=name, block_inputs=inputs, block_bytes=size)
        for name, inputs, size in _core.weight_formats()
    }


def with_bias(matrix: Array | Weight, bias: Array | None) -> Array | Weight:
    """`matrix`, together with the argument `bias` if there is one."""
    if bias is None:
        return matrix
    if not isinstance(matrix, Weight):
        return Weight(matrix, bias=bias)
    if matrix.bias is not None:
        raise bad_argument("bias is given twice: as an argument, and in the symfuse.Weight")
    return replace(matrix, bias=bias)


def as_weight(name: str, matrix: Array | Weight) -> Weight:
    """The argument `name` as the extension module takes it: with only such arrays as C++ has views for."""
    weight = matrix if isinstance(matrix, Weight) else Weight(matrix)
    if not isinstance(weight.format, str | None):
        reject(f"{name}.format", weight.format, "one of symfuse.weight_formats()")
    data = _viewable(name, weight, "data")
    arrays = {
        field: _viewable(name, weight, field)
        for field in ("scales", "zero_points", "group_index", "bias")
        if getattr(weight, field) is not None
    }
    if weight.format == "mxfp4" and "scales" in arrays:
        data = _join_blocks(data, arrays["scales"])
    if isinstance(weight.global_scale, int | float):
        arrays["global_scale"] = np.full(data.shape[:-2], weight.global_scale, np.float32)
    elif weight.global_scale is not None:
        arrays["global_scale"] = _viewable(name, weight, "global_scale")
    return replace(weight, data=data, **arrays)


def _viewable(name: str, weight: Weight, field: str) -> Any:
    """One of the weight's arrays, or its bytes if it has small floats."""
    name = name if field == "data" else f"{name}.{field}"
    array = getattr(weight, field)
    if isinstance(array, np.generic):  # Indexing gives one where PyTorch gives a tensor without axes.
        array = np.asarray(array)
    if not isinstance(array, np.ndarray):
        check_plain(name, array)
    if not (kind := dtype_name(array.dtype)).startswith(("float4_", "float6_", "float8_")):
        return array
    if weight.format is None:
        raise bad_argument(f"{name} is {kind}, which needs a symfuse.Weight with a format")
    if kind != (expected := _SMALL_FLOATS.get((weight.format, field))):
        takes = f"no float of 8 bits or fewer{f' but {expected}' if expected else ''}"
        raise bad_argument(f"{name} is {kind}, where format {weight.format!r} takes {takes}")
    return array.view(np.uint8) if isinstance(array, np.ndarray) else array.detach().view(sys.modules["torch"].uint8)


def _join_blocks(data: Any, scales: Array) -> Any:
    """gpt-oss gives the 16 bytes of each scale an axis of their own."""
    if len(scales.shape) < 2 or data.ndim != len(scales.shape) + 1 or data.shape[-1] != 16:
        return data
    return data.reshape(*data.shape[:-2], 16 * data.shape[-2])
