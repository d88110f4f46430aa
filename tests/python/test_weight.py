"""What a `Weight` takes, and how the operators refuse a bad one."""

import dataclasses
import tracemalloc
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import symfuse
from symfuse import InvalidArgumentError, Weight

from .jobs import on_pes
from .schemes import gguf_type, select, share, stack
from .values import assert_near, assert_same, batch, both_kinds, layer_tolerance, moe_reference, normal, plain


def viewed(kind: str, codes: torch.Tensor, dtype: str) -> Any:
    codes = codes.view(torch.uint8)
    return codes.numpy().view(getattr(ml_dtypes, dtype)) if kind == "numpy" else codes.view(getattr(torch, dtype))


def test_a_gguf_file_is_packed_straight_from_its_memory_map(tmp_path: Path) -> None:
    samples = {name: stack(f"gguf_{name}", 0, 2, 512, 1024) for name in ("q4_k", "f16", "bf16")}
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for name, sample in samples.items():
        writer.add_tensor(name, sample.weight.data, raw_dtype=gguf_type(name))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()

    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    assert len(tensors) == 3
    with symfuse.init(pes=1, threads=1, bind=False) as world:
        for tensor in tensors:
            assert not tensor.data.flags.writeable
            weight = Weight(tensor.data, format=tensor.tensor_type.name.lower())
            tracemalloc.start()  # It sees NumPy's allocations, and not the library's.
            grouped = symfuse.GroupedMatmul(world, weight)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak < tensor.data.nbytes / 10
            assert grouped.shape == (2, 512, 1024)
            np.testing.assert_array_equal(weight.dequantize(), samples[tensor.name].values)


@both_kinds
@pytest.mark.parametrize(
    ("scheme", "field", "dtype"),
    [
        ("fp8_blocks", "data", "float8_e4m3fn"),
        ("fp8_ue8m0", "scales", "float8_e8m0fnu"),
        ("mxfp8", "data", "float8_e4m3fn"),
        ("mxfp8", "scales", "float8_e8m0fnu"),
        ("mxfp4", "scales", "float8_e8m0fnu"),
        ("nvfp4", "scales", "float8_e4m3fn"),
    ],
)
def test_small_floats_are_bytes_only_where_the_format_has_their_kind(
    kind: str, scheme: str, field: str, dtype: str
) -> None:
    weight, _ = stack(scheme, 0, 2, 5, 64)
    codes = getattr(weight, field)
    expected = plain(dataclasses.replace(weight, **{field: codes.view(torch.uint8)}).dequantize())
    actual = dataclasses.replace(weight, **{field: viewed(kind, codes, dtype)}).dequantize()
    np.testing.assert_array_equal(plain(actual), expected)
    for other in {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu"} - {dtype}:
        with pytest.raises(InvalidArgumentError, match=f"is {other}, where format '{weight.format}' .* but {dtype}"):
            dataclasses.replace(weight, **{field: viewed(kind, codes, other)}).dequantize()


def test_small_floats_are_no_integers_and_need_a_format() -> None:
    weight, values = stack("mxfp4", 0, 2, 5, 64)
    pairs = dataclasses.replace(weight, data=weight.data.view(torch.float4_e2m1fn_x2))
    np.testing.assert_array_equal(pairs.dequantize(), values)
    codes = weight.data.view(torch.float8_e4m3fn)
    with pytest.raises(InvalidArgumentError, match="weight is float8_e4m3fn, where format 'int8_groups' takes no"):
        Weight(codes, format="int8_groups", scales=torch.ones(2, 5)).dequantize()
    with pytest.raises(InvalidArgumentError, match=r"float8_e4m3fn, which needs a symfuse\.Weight with a format"):
        Weight(codes).dequantize()


def test_a_scale_may_be_a_number_or_have_no_axes() -> None:
    weight, values = stack("gguf_q4_0", 0, 2, 5, 64)
    for scale in (4, 4.0, np.float32(4), np.array(4, np.float16), torch.tensor(4.0), torch.full((5,), 4.0)):
        scaled = dataclasses.replace(select(weight, 1), global_scale=scale)
        np.testing.assert_array_equal(scaled.dequantize(), 4 * values[1])
    np.testing.assert_array_equal(dataclasses.replace(weight, global_scale=4.0).dequantize(), 4 * values)
    ones = torch.ones(2, 3).to(torch.float8_e4m3fn)
    for scale in (np.float32(4), torch.tensor(4.0), torch.tensor([4.0]), torch.tensor(4.0).to(torch.float8_e8m0fnu)):
        assert_same(Weight(ones, format="fp8", scales=scale).dequantize(), torch.full((2, 3), 4.0))


@on_pes(2)
def test_a_bad_matrix_or_option_on_one_pe_is_named_on_both(world: symfuse.Team) -> None:
    samples = stack("gguf_q4_k", 0, 4, 2 * 64, 256), stack("int4_group_index", 1, 4, 256, 64)
    gate_up, down = (share(sample.weight, symfuse.local_experts(world, 4)) for sample in samples)
    good = {"gate_up": gate_up, "down": down, "num_experts": 4, "dtype": "float32"}

    def changed(name: str, **fields: Any) -> dict[str, Weight]:
        return {name: dataclasses.replace(good[name], **fields)}

    for bad, message in [
        (changed("gate_up", data=gate_up.data[..., :-1]), "gate_up.*143.*144"),
        (changed("gate_up", data=gate_up.data[0]), r"the shape of gate_up is \(128, 144\), expected \[experts,"),
        (changed("gate_up", data=gate_up.data.tolist()), "gate_up is a list"),
        (changed("gate_up", format="q4_z"), "gate_up.*q4_z"),
        (changed("gate_up", format=12), r"gate_up\.format is 12"),
        (changed("gate_up", scales=down.scales), "gate_up.*scales"),
        (changed("gate_up", bias=np.zeros((2, 64), np.float32)), r"gate_up\.bias.*128"),
        (changed("down", scales=down.scales[..., :3]), r"down\.scales.*4"),
        (changed("down", scales=None), "down.*scales"),
        (changed("down", scales=down.scales.to(torch.float8_e5m2)), r"down\.scales is float8_e5m2"),
        (changed("down", group_size=16.0), r"down\.group_size is 16\.0, expected an integer"),
        (changed("down", group_index=down.group_index + 1), r"down\.group_index"),
        (changed("down", global_scale="2"), r"down\.global_scale is a str"),
        ({"gate_up": (gate_up,) * 3}, "gate_up is a tuple of 3"),
        ({"gate_up": (gate_up, None)}, "up is None"),
        ({"arithmetic": "wide"}, "arithmetic is 'wide', expected one of 'standard', 'narrow'"),
        ({"dtype": None}, "the weights are q4_k and int4, so dtype must give"),
        ({"quantize": "q4_k"}, "quantize is 'q4_k', expected one of 'int8', 'q8_0', 'q4_0', 'fp8'"),
        ({"quantize_activations": "yes"}, "quantize_activations is 'yes'"),
        ({"activation": "swish"}, "activation is 'swish', expected one of 'silu'"),
        ({"weighting": None}, "weighting is None, expected one of 'output', 'input'"),
        ({"limit": "7"}, "limit is '7', expected a number"),
        ({"alpha": 1.0}, "alpha"),
        ({"group_size": 16}, "TypeError.*group_size"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"MoeLayer: PE 1: .*{message}"):
            symfuse.MoeLayer(world, **good | (bad if world.pe == 1 else {}))
    for option in ({"activation": "gelu"}, {"limit": 3.0}, {"weighting": "input"}, {"quantize_activations": True}):
        with pytest.raises(symfuse.MismatchError, match=next(iter(option))):
            symfuse.MoeLayer(world, **good | (option if world.pe == 1 else {}))

    inputs = batch(world.pe, 5, count=4, hidden=256)
    expected = moe_reference(*(sample.values for sample in samples), *inputs)
    assert_near(symfuse.MoeLayer(world, **good)(*inputs), expected, layer_tolerance("float32", 256))


@on_pes(2)
def test_the_fused_matmuls_take_a_weight_and_add_each_pes_bias(world: symfuse.Team) -> None:
    weight, values = stack("gptq", 0, 2, 21, 141)
    bias, a = normal(1, 2, 21), normal(2, 2, 4, 141)
    mine = select(dataclasses.replace(weight, bias=bias), world.pe)
    packed = symfuse.PackedMatrix(world, mine)
    assert packed.shape == (141, 21)
    total = (a @ values.mT + bias[:, None]).sum(0)
    gathered = a.reshape(8, 141) @ values[world.pe].T + bias[world.pe]
    for call, expected in [
        (symfuse.matmul_all_reduce, total),
        (symfuse.matmul_reduce_scatter, total[symfuse.scattered_rows(world, 4)]),
        (symfuse.all_gather_matmul, gathered),
    ]:
        assert_near(call(world, a[world.pe], packed), expected, layer_tolerance("float32", 141))
    with pytest.raises(InvalidArgumentError, match="PE 1: b is a Weight"):
        symfuse.matmul_all_reduce(world, a[0], mine if world.pe == 1 else packed)

    b = normal(3, 141, 21)
    packed = symfuse.PackedMatrix(world, b, quantize="q4_0")
    assert packed.shape == (141, 21)
    expected = plain(a.sum(0, np.float64) @ Weight(b.T).dequantize("q4_0").T)
    assert_near(symfuse.matmul_all_reduce(world, a[world.pe], packed), expected, layer_tolerance("float32", 141))
