"""Random matrices as checkpoints hold them, with the values that each format's own package reads from them.

A maker takes a generator, the shape, and `edit`, which may change the stored scales [outputs, groups] in place before
anything reads them. Codes are random bits, and unedited scales put the largest code at no more than `PEAK`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np
import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from symfuse import Weight

PEAK = 0.25
Generator = np.random.Generator
Edit = Callable[[np.ndarray], None]


class Sample(NamedTuple):
    weight: Weight
    values: np.ndarray
    """float64."""


def unedited(_scales: np.ndarray) -> None:
    pass


def parts(size: int, each: int) -> int:
    return -(-size // each)


def random_bytes(rng: Generator, *shape: int) -> np.ndarray:
    return rng.integers(0, 256, shape, np.uint8)


def random_scales(rng: Generator, kind: str, largest_code: float, edit: Edit, *shape: int) -> np.ndarray:
    """Floats, or for the 8-bit kinds their bytes."""
    values = rng.uniform(0.25, 1, shape) * PEAK / largest_code
    if kind == "e8m0":
        scales = (127 + np.floor(np.log2(values))).astype(np.uint8)
    elif kind == "e4m3":
        scales = values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    else:
        scales = values.astype(ml_dtypes.bfloat16 if kind == "bfloat16" else kind)
    edit(scales)
    return scales


def tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def random_e4m3(rng: Generator, *shape: int) -> torch.Tensor:
    codes = random_bytes(rng, *shape)
    codes[codes & 0x7F == 0x7F] -= 1  # Those two are NaN.
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)


# By GGUF type: the kind of its scales, and for each scale of a block its offset and the most that it multiplies.
GGUF_SCALES: dict[str, tuple[str, dict[int, int]]] = {
    "q8_0": ("float16", {0: 128}),
    "q4_0": ("float16", {0: 8}),
    "q4_1": ("float16", {0: 15, 2: 1}),
    "q5_0": ("float16", {0: 16}),
    "q5_1": ("float16", {0: 31, 2: 1}),
    "q2_k": ("float16", {80: 15 * 3, 82: 15}),
    "q3_k": ("float16", {108: 32 * 4}),
    "q4_k": ("float16", {0: 63 * 15, 2: 63}),
    "q5_k": ("float16", {0: 63 * 31, 2: 63}),
    "q6_k": ("float16", {208: 128 * 32}),
    "iq4_nl": ("float16", {0: 127}),
    "iq4_xs": ("float16", {0: 32 * 127}),
    "iq1_s": ("float16", {0: 15 * 2}),
    "iq1_m": ("float16", {48: 15 * 2}),
    "iq2_xxs": ("float16", {0: 31 * 6}),
    "iq2_xs": ("float16", {0: 31 * 6}),
    "iq2_s": ("float16", {0: 31 * 6}),
    "iq3_xxs": ("float16", {0: 31 * 16}),
    "iq3_s": ("float16", {0: 31 * 15}),
    "q1_0": ("float16", {0: 1}),
    "q2_0": ("float16", {0: 2}),
    "tq1_0": ("float16", {52: 1}),
    "tq2_0": ("float16", {64: 2}),
    "mxfp4": ("e8m0", {0: 6}),
    "nvfp4": ("e4m3", dict.fromkeys(range(4), 6)),
}


def gguf_type(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[name.upper()]


# The `gguf` package cannot read these. The tests of the back end for llama.cpp compare them with ggml itself.
NEWER_SIZES = {"q1_0": (128, 18), "q2_0": (64, 18), "f8_e4m3": (1, 1)}


def gguf_sizes(name: str) -> tuple[int, int]:
    return NEWER_SIZES.get(name) or gguf.GGML_QUANT_SIZES[gguf_type(name)]


def gguf_values(name: str, blocks: np.ndarray) -> np.ndarray:
    if name not in NEWER_SIZES:
        return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf_type(name)).astype(np.float64)
    bits = np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little").astype(np.float64)
    levels = 2 * bits - 1 if name == "q1_0" else bits[..., ::2] + 2 * bits[..., 1::2] - 1
    return (levels * blocks[..., :2].view(np.float16)).reshape(len(blocks), -1)


def gguf_e4m3(rng: Generator, outputs: int, inputs: int) -> Sample:
    """It has no scales, so the codes themselves are small."""
    codes = random_bytes(rng, outputs, inputs) & 0x9F
    return Sample(Weight(codes, format="f8_e4m3"), codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64))


def gguf_blocks(name: str, rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    block_inputs, block_bytes = gguf_sizes(name)
    blocks = random_bytes(rng, outputs, inputs // block_inputs, block_bytes)
    kind, fields = GGUF_SCALES[name]
    for offset, largest_code in fields.items():
        scales = random_scales(rng, kind, largest_code, edit, *blocks.shape[:2])
        if kind == "float16":
            np.negative(scales, out=scales, where=rng.random(scales.shape) < 0.5)
        if name == "iq1_m":  # Its scale lies in the highest nibbles of four words.
            words = blocks[..., offset:].view(np.uint16)
            words[:] = words & 0xFFF | scales[..., None].view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
        else:
            blocks[..., offset : offset + scales.itemsize] = scales[..., None].view(np.uint8)
    return Sample(Weight(blocks.reshape(outputs, -1), format=name), gguf_values(name, blocks))


def gguf_floats(name: str, rng: Generator, outputs: int, inputs: int) -> Sample:
    """bf16 comes as bytes, and the others in their own type."""
    rows = gguf.quantize(rng.uniform(-PEAK, PEAK, (outputs, inputs)).astype(np.float32), gguf_type(name))
    return Sample(Weight(rows, format=name), gguf.dequantize(rows, gguf_type(name)).astype(np.float64))


def grouped_values(codes: torch.Tensor, scales: torch.Tensor, args: dict[str, Any], **others: Any) -> np.ndarray:
    """By compressed-tensors, which takes only whole groups."""
    size = args["group_size"]
    padded = torch.nn.functional.pad(codes.double(), (0, -codes.shape[1] % size))
    values = dequantize(padded, scales.double(), args=QuantizationArgs(strategy="group", **args), **others)
    return values[:, : codes.shape[1]].numpy()


def integers(
    rng: Generator,
    outputs: int,
    inputs: int,
    edit: Edit = unedited,
    *,
    bits: int,
    group_size: int,
    kind: str = "float16",
    symmetric: bool = True,
    shuffled: bool = False,
    packed: bool = True,
) -> Sample:
    """compressed-tensors' "pack-quantized", or unless `packed` its "int-quantized"."""
    middle = 1 << bits - 1
    size = group_size or inputs
    codes = torch.from_numpy(rng.integers(-middle, middle, (outputs, inputs), np.int8))
    scales = tensor(random_scales(rng, kind, 2 * middle, edit, outputs, parts(inputs, size)))
    zeros = None if symmetric else torch.from_numpy(rng.integers(-middle, middle, tuple(scales.shape), np.int8))
    values = grouped_values(codes, scales, {"num_bits": bits, "group_size": size}, zero_point=zeros)
    group_index = None
    if shuffled:
        order = rng.permutation(inputs)
        codes, values, group_index = codes[:, order], values[:, order], torch.from_numpy(order // size).int()
    weight = Weight(
        pack_to_int32(codes, bits) if packed else codes,
        format="int4" if bits == 4 else "int8_groups",
        scales=scales,
        group_size=group_size,
        zero_points=(zeros.int() + middle).to(torch.uint8) if packed and zeros is not None else zeros,
        group_index=group_index,
        inputs=inputs,
    )
    return Sample(weight, values)


def gptq(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    """Its tensors are the transposes of compressed-tensors', and are passed as `qweight.T`."""
    weight, values = integers(rng, outputs, inputs, edit, bits=4, group_size=128, symmetric=False, shuffled=True)
    stored = {"data": weight.data.T, "scales": weight.scales.T, "zero_points": weight.zero_points.int().T}
    return Sample(dataclasses.replace(weight, **{name: part.contiguous().T for name, part in stored.items()}), values)


def fp8(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited, *, strategy: str) -> Sample:
    codes = random_e4m3(rng, outputs, inputs)
    shape = {"tensor": (), "channel": (outputs, 1), "block": (parts(outputs, 128), parts(inputs, 128))}[strategy]
    scales = tensor(random_scales(rng, "float32", 448, edit, *shape or (1,))).view(shape)
    block = 128 if strategy == "block" else 0
    args = QuantizationArgs(type="float", strategy=strategy, block_structure=[block, block] if block else None)
    values = dequantize(codes.double(), scales.double(), args=args).numpy()
    return Sample(Weight(codes, format="fp8", scales=scales, group_size=block, group_outputs=block), values)


def transformers_values(codes: torch.Tensor, scales: torch.Tensor) -> np.ndarray:
    values = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return (values[0] if isinstance(values, list) else values).double().numpy()  # Older releases give a list.


def fp8_blocks(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited, *, kind: str) -> Sample:
    """By Transformers, which takes only whole blocks."""
    scales = tensor(random_scales(rng, kind, 448, edit, parts(outputs, 128), parts(inputs, 128)))
    scales = scales.view(torch.float8_e8m0fnu) if kind == "e8m0" else scales
    codes = random_e4m3(rng, *(128 * size for size in scales.shape))
    weight = Weight(codes[:outputs, :inputs], format="fp8", scales=scales, group_size=128, group_outputs=128)
    return Sample(weight, transformers_values(codes, scales)[:outputs, :inputs])


def mxfp8(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    codes = random_e4m3(rng, outputs, inputs)
    scales = tensor(random_scales(rng, "e8m0", 448, edit, outputs, parts(inputs, 32)))
    values = grouped_values(codes, decompress_mx_scale(scales), {"type": "float", "group_size": 32})
    return Sample(Weight(codes, format="mxfp8", scales=scales), values)


def fp4_values(codes: torch.Tensor, scales: torch.Tensor, inputs: int, group_size: int, **others: Any) -> np.ndarray:
    unpacked = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1])[:, :inputs]
    return grouped_values(unpacked, scales, {"type": "float", "num_bits": 4, "group_size": group_size}, **others)


def mxfp4(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    codes = tensor(random_bytes(rng, outputs, parts(inputs, 2)))
    scales = tensor(random_scales(rng, "e8m0", 6, edit, outputs, parts(inputs, 32)))
    values = fp4_values(codes, decompress_mx_scale(scales), inputs, 32)
    return Sample(Weight(codes, format="mxfp4", scales=scales, inputs=inputs), values)


def nvfp4(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    codes = tensor(random_bytes(rng, outputs, parts(inputs, 2)))
    factor = torch.tensor(rng.uniform(0.5, 1) / 1024, dtype=torch.float32)
    scales = tensor(random_scales(rng, "e4m3", 6 / 1024, edit, outputs, parts(inputs, 16))).view(torch.float8_e4m3fn)
    values = fp4_values(codes, scales, inputs, 16, global_scale=1 / factor.double())
    return Sample(Weight(codes, format="nvfp4", scales=scales, global_scale=factor, inputs=inputs), values)


def deepseek_v4(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    codes = tensor(random_bytes(rng, outputs, inputs // 2)).view(torch.int8)
    scales = tensor(random_scales(rng, "e8m0", 6, edit, outputs, inputs // 32)).view(torch.float8_e8m0fnu)
    return Sample(Weight(codes, format="mxfp4", scales=scales), transformers_values(codes, scales))


def gpt_oss(rng: Generator, outputs: int, inputs: int, edit: Edit = unedited) -> Sample:
    blocks = tensor(random_bytes(rng, outputs, inputs // 32, 16))
    scales = tensor(random_scales(rng, "e8m0", 6, edit, outputs, inputs // 32))
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float64)[0].T.numpy()
    return Sample(Weight(blocks, format="mxfp4", scales=scales), values)


class Scheme(NamedTuple):
    make: Callable[..., Sample]
    block: int = 1
    """The inputs are a multiple of this."""
    has_integer_codes: bool = True


def _integers(**options: Any) -> Scheme:
    return Scheme(functools.partial(integers, **options))


def _floats(make: Callable[..., Sample], *arguments: Any, **options: Any) -> Scheme:
    return Scheme(functools.partial(make, *arguments, **options), has_integer_codes=False)


SCHEMES = {
    **{f"gguf_{name}": Scheme(functools.partial(gguf_blocks, name), gguf_sizes(name)[0]) for name in GGUF_SCALES},
    **{f"gguf_{name}": _floats(gguf_floats, name) for name in ("f32", "f16", "bf16")},
    "gguf_f8_e4m3": _floats(gguf_e4m3),
    "int4": _integers(bits=4, group_size=32, kind="bfloat16"),
    "int4_channels": _integers(bits=4, group_size=0, kind="float32"),
    "int4_zero_points": _integers(bits=4, group_size=32, symmetric=False),
    "int4_groups_of_48": _integers(bits=4, group_size=48, symmetric=False),
    "int4_group_index": _integers(bits=4, group_size=16, shuffled=True),
    "gptq": Scheme(gptq),
    "int8": _integers(bits=8, group_size=128),
    "int8_zero_points": _integers(bits=8, group_size=16, kind="float32", symmetric=False),
    "int8_group_index": _integers(bits=8, group_size=64, symmetric=False, shuffled=True),
    "int8_signed": _integers(bits=8, group_size=0, kind="bfloat16", packed=False),
    "int8_signed_zero_points": _integers(bits=8, group_size=32, symmetric=False, packed=False),
    "fp8_tensor": _floats(fp8, strategy="tensor"),
    "fp8_channels": _floats(fp8, strategy="channel"),
    "fp8_blocks": _floats(fp8, strategy="block"),
    "fp8_transformers": _floats(fp8_blocks, kind="float32"),
    "fp8_ue8m0": _floats(fp8_blocks, kind="e8m0"),
    "mxfp8": _floats(mxfp8),
    "mxfp4": Scheme(mxfp4),
    "mxfp4_deepseek_v4": Scheme(deepseek_v4, 32),
    "mxfp4_gpt_oss": Scheme(gpt_oss, 32),
    "nvfp4": Scheme(nvfp4),
}


def arrays_of(weight: Weight) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if hasattr(value, "dtype")}


def _stacked(arrays: list[Any]) -> Any:
    if isinstance(arrays[0], np.ndarray):
        return np.stack(arrays)
    if arrays[0].ndim == 2 and arrays[0].stride(1) != 1:
        return torch.stack([array.T for array in arrays]).mT
    return torch.stack(arrays)


def stack(scheme: str, seed: int, experts: int, outputs: int, inputs: int, *edit: Edit) -> Sample:
    """Every matrix has its own codes, scales and order of inputs."""
    rng = np.random.default_rng(seed)
    weights, values = zip(*(SCHEMES[scheme].make(rng, outputs, inputs, *edit) for _ in range(experts)), strict=True)
    arrays = {name: _stacked([getattr(weight, name) for weight in weights]) for name in arrays_of(weights[0])}
    return Sample(dataclasses.replace(weights[0], **arrays), np.stack(values))


def select(weight: Weight, experts: int | slice) -> Weight:
    """One matrix of a stack, or a run of them."""
    return dataclasses.replace(weight, **{name: array[experts] for name, array in arrays_of(weight).items()})


def share(weight: Weight, mine: list[int]) -> Weight:
    return select(weight, slice(mine[0], mine[-1] + 1) if mine else slice(0))
