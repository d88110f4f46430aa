"""writers.py's layouts against the packages that write them. Those are installed beside the oldest PyTorch alone."""

import importlib.util
import types

import pytest
import torch

from .jobs import forked
from .writers import awq_tensors, gptq_tensors, gptqmodel_fp8, modelopt, rounded

pytestmark = pytest.mark.full
VALUES = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def packed_by(kind, bits, groups):
    *parts, values = rounded(VALUES, bits, groups, symmetric=False)
    linear = torch.nn.Linear(128, 64, bias=False)
    linear.weight.data = values
    layer = kind(bits=bits, group_size=32, sym=False, desc_act=True, in_features=128, out_features=64)
    layer.pack(linear, parts[1].float(), parts[2].float(), groups.int())
    return layer, parts


def assert_same_tensors(layer, ours):
    for name, tensor in ours.items():
        torch.testing.assert_close(getattr(layer, name), tensor, rtol=0, atol=0)


@needs("gptqmodel")
def test_gptq_and_awq_are_gptqmodels():
    def compare(_):  # In a process of its own, since importing it starts threads.
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        for bits in (4, 8):
            layer, parts = packed_by(TorchLinear, bits, groups := torch.randperm(128) // 32)
            assert_same_tensors(layer, gptq_tensors(*parts, groups, bits, "gptq_v2"))
            convert_gptq_v2_to_v1_format_module(layer, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
            assert_same_tensors(layer, gptq_tensors(*parts, groups, bits, "gptq"))
        layer, parts = packed_by(AwqTorchLinear, 4, torch.arange(128) // 32)
        assert_same_tensors(layer, awq_tensors(*parts))
        return True

    assert forked(1, compare) == [True]


@needs("gptqmodel")
def test_fp8_with_scales_that_divide_is_gptqmodels():
    def compare(_):
        from gptqmodel.nn_modules.qlinear.fp8 import quantize_fp8_weight

        for method, block in [("tensor", None), ("row", None), ("block", (32, 32))]:
            ours, _ = gptqmodel_fp8(method, block).write("weight", VALUES)
            codes, scales = quantize_fp8_weight(VALUES, weight_scale_method=method, weight_block_size=block)
            torch.testing.assert_close(ours["weight_scale_inv"], scales)
            torch.testing.assert_close(ours["weight"].float(), codes.float(), rtol=0, atol=0)
        return True

    assert forked(1, compare) == [True]


@needs("modelopt")
def test_nvfp4_is_modelopts():
    def compare(_):
        from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

        tensors, values = modelopt("weight", VALUES)
        scales = {"scale": tensors["weight_scale"], "double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        theirs = NVFP4QTensor(VALUES.shape, torch.float32, tensors["weight"]).dequantize(**scales)
        torch.testing.assert_close(theirs, values.float())
        return True

    assert forked(1, compare) == [True]
