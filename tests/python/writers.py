"""Quantizes a saved model as each scheme's writer does.

A writer takes a matrix's name and values. It returns the tensors that stand for it in a checkpoint, and the values that
those mean. compressed-tensors and Transformers do the work where they can. GPTQ, AWQ and ModelOpt follow their
documented layouts, which test_writers.py compares with their packages'.
"""

import functools
import json
import re
import shutil
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .schemes import fp4_values, transformers_values

LINEAR = re.compile(r"(_proj|\.w[123]|\.wq_[ab]|\.wkv|\.wo_[ab])\.weight$")


class Scheme(NamedTuple):
    settings: dict
    write: Callable
    chooses: Callable = LINEAR.search
    file: str = "config.json"


def by_blocks(values, outputs, inputs):
    """[blocks of outputs, blocks of inputs, values of a block], padded with zeros."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % inputs, 0, -len(values) % outputs))
    return padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, outputs)).transpose(1, 2).flatten(2)


def compress(format, args, values):
    """compressed-tensors' tensors for one matrix, by their own names."""
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    rows, columns = values.shape
    block = {"tensor": values.shape, "channel": (1, columns), "block": args.block_structure}.get(args.strategy)
    least, most = by_blocks(values, *block or (1, args.group_size)).aminmax(dim=-1)
    state = {"weight": values}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*values.aminmax())
    scale, zero = calculate_qparams(least, most, args, global_scale=state.get("weight_global_scale"))
    shape = (1,) if args.strategy == "tensor" else scale.shape
    state |= {"weight_scale": scale.view(shape), "weight_zero_point": zero.view(shape)}
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    if args.type == "float" and args.num_bits == 4:  # Its own reader rounds these to bf16.
        scales = tensors["weight_scale"]
        scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
        whole = {"global_scale": state["weight_global_scale"].double()} if "weight_global_scale" in state else {}
        return tensors, torch.from_numpy(
            fp4_values(tensors["weight_packed"], scales, columns, args.group_size, **whole)
        )
    return tensors, compressor.decompress(tensors, scheme)["weight"][:rows]


def prefixed(name, tensors):
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


def compressed(format, status="compressed", **weights):
    args = QuantizationArgs(**weights)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=args)}
    config = QuantizationConfig(config_groups=groups, format=format, quantization_status=status)

    def write(name, values):
        tensors, values = compress(format, args, values)
        return prefixed(name, tensors | {"input_scale": torch.ones(1)}), values

    return Scheme(config.model_dump(mode="json"), write)


def with_act_order(scheme):
    """compressed-tensors has stopped writing this: the inputs of a group are scattered, and keep their places."""

    def write(name, values):
        order = torch.randperm(values.shape[1])
        tensors, sorted_values = scheme.write(name, values[:, order])
        back, key = order.argsort(), f"{name}_packed"
        tensors[key] = packed(unpacked(tensors[key], 4)[:, back], 4)
        return tensors | {f"{name}_g_idx": (back // 32).int()}, sorted_values[:, back]

    scheme.settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return scheme._replace(write=write)


def fp8_blocks(block, scale_fmt="float", scales="weight_scale_inv", **others):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantize = Fp8Quantize(types.SimpleNamespace(quantization_config=config))

    def write(name, values):
        *_, rows, columns = values.shape
        whole_blocks = torch.nn.functional.pad(values, (0, -columns % block[1], 0, -rows % block[0]))
        codes, grid = quantize.convert({"a.weight": whole_blocks}).values()
        values = torch.from_numpy(transformers_values(codes, grid))[..., :rows, :columns]
        scales_name = name.removesuffix("weight") + scales if name.endswith("weight") else f"{name}_scale_inv"
        return {name: codes[..., :rows, :columns], scales_name: grid}, values

    return Scheme({"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt, **others}, write)


MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
MXFP4 = QuantizationArgs(num_bits=4, **MX)
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}


def mxfp8_as_minimax(name, values):
    tensors, values = compress("mxfp8-quantized", QuantizationArgs(num_bits=8, **MX), values)
    return {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale"]}, values


def deepseek_v4():
    dense = fp8_blocks([128, 128], "ue8m0", "scale", expert_dtype="fp4")

    def write(name, values):
        if ".experts." not in name:
            return dense.write(name, values)
        tensors, _ = compress("mxfp4-pack-quantized", MXFP4, values)
        codes, scales = tensors["weight_packed"].view(torch.int8), tensors["weight_scale"].view(torch.float8_e8m0fnu)
        return prefixed(name, {"weight": codes, "scale": scales}), torch.from_numpy(transformers_values(codes, scales))

    return dense._replace(write=write)


def gpt_oss(name, stack):
    each = [compress("mxfp4-pack-quantized", MXFP4, matrix.T)[0] for matrix in stack]
    blocks = torch.stack([tensors["weight_packed"].unflatten(1, (-1, 16)) for tensors in each])
    scales = torch.stack([tensors["weight_scale"] for tensors in each])
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def modelopt(name, values):
    """NVFP4, and FP8 with one scale for the attention, as its mixed precision has."""
    if "self_attn" in name:
        tensors, values = compress("float-quantized", QuantizationArgs(type="float", strategy="tensor"), values)
        return prefixed(name, tensors | {"weight_scale": tensors["weight_scale"].view(())}), values
    tensors, values = compress("nvfp4-pack-quantized", QuantizationArgs(**NVFP4), values)
    whole = 1 / tensors["weight_global_scale"].view(())
    renamed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"], "weight_scale_2": whole}
    return prefixed(name, renamed | {"input_scale": torch.tensor(0.1)}), values


def modelopt_stacks(transposed):
    """Llama 4's are transposed, with one global scale. The others have one for each expert's gate, up and down."""

    def write(name, stack):
        parts = 1 if transposed else len(stack) * (2 if "gate_up" in name else 1)
        by_output = stack.mT if transposed else stack
        written, values = zip(*(modelopt("weight", part) for part in by_output.flatten(0, 1).chunk(parts)), strict=True)

        def stacked(matrices):
            joined = torch.cat(list(matrices)).unflatten(0, (len(stack), -1))
            return joined.mT if transposed else joined

        whole = torch.stack([each["weight_scale_2"] for each in written])
        return {
            name: stacked(each["weight"] for each in written),
            f"{name}_weight_scale": stacked(each["weight_scale"] for each in written),
            f"{name}_weight_scale_2": whole.view(() if transposed else (len(stack), -1)),
        }, stacked(values)

    return Scheme({"quant_method": "modelopt", "quant_algo": "NVFP4"}, write, is_stack)


def modelopt_blocks(name, values):
    """FP8 in blocks of 32 x 32, whose scales keep the axes of a block."""
    tensors, values = fp8_blocks([32, 32], scales="weight_scale").write(name, values)
    return tensors | {f"{name}_scale": tensors[f"{name}_scale"][:, None, :, None]}, values


def gptqmodel_fp8(method, block=None):
    """Its `weight_scale_inv` is what the weights were multiplied by."""
    settings = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "pack_dtype": "int32"}
    settings |= dict.fromkeys(("format", "checkpoint_format"), "float8_e4m3fn")
    settings |= {"weight_scale_method": method, "weight_block_size": block, "weight_scale_semantics": "inverse"}

    def write(name, values):
        outputs, inputs = block or (1 if method == "row" else len(values), values.shape[1])
        scales = 448 / by_blocks(values, outputs, inputs).abs().amax(-1)
        each = scales.repeat_interleave(outputs, 0).repeat_interleave(inputs, 1)
        codes = (values * each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales.squeeze()}, codes.float() / each

    return Scheme(settings, write)


def by_module(pattern, named, others):
    """Two schemes of compressed-tensors in one checkpoint."""
    group = named.settings["config_groups"]["group_0"] | {"targets": [f"re:{pattern}"]}
    settings = others.settings | {"config_groups": others.settings["config_groups"] | {"group_1": group}}
    return Scheme(settings, lambda name, values: (named if re.match(pattern, name) else others).write(name, values))


def packed(fields, bits, order=slice(None)):
    """Each row's fields in int32 words, the first in the lowest bits."""
    fields = fields.long().unflatten(1, (-1, 32 // bits))[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def unpacked(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).flatten(1)


def rounded(values, bits, groups, symmetric):
    """Unsigned codes, fp16 scales, zero points, and the values. The first output's zero points are 0 if they may be."""
    largest = (1 << bits) - 1
    grouped = values[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    scales = (2 * grouped.abs().amax(-1) / largest).half()
    zeros = torch.full(scales.shape, 1 << bits - 1) + (0 if symmetric else torch.randint(-2, 3, scales.shape))
    zeros[0] *= symmetric
    codes = ((values / scales[:, groups]).round() + zeros[:, groups]).clamp(0, largest)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq_tensors(codes, scales, zeros, groups, bits, version):
    one_less = packed(torch.ones_like(zeros.T), bits) if version == "gptq" else 0
    qzeros = packed(zeros.T, bits) - one_less
    return {"qweight": packed(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def awq_tensors(codes, scales, zeros):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros.T, 4, order), "scales": scales.T}


def gptq(bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    settings = {"quant_method": "gptq", **locals()}

    def write(name, values):
        inputs = values.shape[1]
        groups = (torch.randperm if desc_act else torch.arange)(inputs) // (inputs if group_size < 0 else group_size)
        *parts, values = rounded(values, bits, groups, sym)
        return prefixed(name, gptq_tensors(*parts, groups, bits, checkpoint_format)), values

    return Scheme(settings, write)


def awq(name, values):
    *parts, values = rounded(values, 4, torch.arange(values.shape[1]) // 32, symmetric=False)
    return prefixed(name, awq_tensors(*parts)), values


integers = functools.partial(compressed, "pack-quantized", strategy="group", group_size=32)
floats = functools.partial(compressed, "float-quantized", type="float")
is_stack = re.compile(r"experts\.(gate_up|down)_proj$").search
MIXED = {"attention": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4", "group_size": 16}}
SCHEMES = {
    "fp8_blocks": fp8_blocks([128, 128]),
    "fp8_ue8m0": fp8_blocks([32, 64], "ue8m0"),
    "fp8_compressed_blocks": floats(strategy="block", block_structure=[48, 32]),
    "fp8_channels": floats(strategy="channel"),
    "fp8_tensor": floats(strategy="tensor", status="frozen"),
    "fp8_stacks": fp8_blocks([32, 32])._replace(chooses=is_stack),
    "fp8_gptqmodel": gptqmodel_fp8("row"),
    "fp8_modelopt_blocks": Scheme({"quant_algo": "FP8_PB_WO", "group_size": 32}, modelopt_blocks),
    "mxfp8": Scheme({"quant_method": "mxfp8"}, mxfp8_as_minimax),
    "mxfp8_compressed": compressed("mxfp8-quantized", num_bits=8, **MX),
    "mxfp4_compressed": compressed("mxfp4-pack-quantized", num_bits=4, **MX),
    "mxfp4_deepseek_v4": deepseek_v4(),
    "mxfp4_gpt_oss": Scheme({"quant_method": "mxfp4"}, gpt_oss, is_stack),
    "nvfp4_compressed": compressed("nvfp4-pack-quantized", **NVFP4),
    "nvfp4_modelopt": Scheme(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt, re.compile(r"experts.\d").search
    ),
    "nvfp4_stacks": modelopt_stacks(transposed=False),
    "nvfp4_llama4": modelopt_stacks(transposed=True),
    "mixed_modelopt": Scheme(
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, modelopt, file="hf_quant_config.json"
    ),
    "int4": integers(num_bits=4),
    "int4_zero_points": integers(num_bits=4, symmetric=False),
    "int4_act_order": with_act_order(integers(num_bits=4, symmetric=False)),
    "int4_by_module": by_module(".*self_attn", integers(num_bits=4), with_act_order(integers(num_bits=4))),
    "int8_packed": compressed("pack-quantized", strategy="channel", symmetric=False),
    "int8": compressed("int-quantized", strategy="channel"),
    "gptq": gptq(),
    "gptq_symmetric": gptq(sym=True, group_size=-1),
    "gptq_v2_act_order": gptq(desc_act=True, checkpoint_format="gptq_v2"),
    "gptq_8_bits": gptq(bits=8, desc_act=True),
    "awq": Scheme({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}, awq),
}


def change_tensors(folder, change):
    """`change` takes the tensors, and returns those to add or replace. None removes one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {name: tensor for name, tensor in (tensors | change(tensors)).items() if tensor is not None}
    (folder / "model.safetensors").unlink()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def save_quantized(model, scheme, folder, edit=lambda tensors: tensors, **options):
    """Writes `folder`/quantized and `folder`/dequantized, and returns both. `edit` renames tensors for the first."""
    scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    quantized, dequantized = folder / "quantized", folder / "dequantized"
    model.save_pretrained(dequantized, **options)
    shutil.copytree(dequantized, quantized)
    torch.manual_seed(0)
    plain = {name: tensor.clone() for name, tensor in load_file(dequantized / "model.safetensors").items()}
    tensors, views = {}, edit(plain)
    for name, values in views.items():
        written, meant = scheme.write(name, values.contiguous()) if scheme.chooses(name) else ({name: values}, values)
        tensors |= {key: tensor.contiguous().clone() for key, tensor in written.items()}
        values.copy_(meant)
    assert len(tensors) > len(views), "nothing was quantized"
    save_file(tensors, quantized / "model.safetensors", {"format": "pt"})
    save_file(plain, dequantized / "model.safetensors", {"format": "pt"})
    path = quantized / scheme.file
    key, others = ("quantization_config", json.loads(path.read_text())) if path.exists() else ("quantization", {})
    path.write_text(json.dumps(others | {key: scheme.settings}))
    return quantized, dequantized
