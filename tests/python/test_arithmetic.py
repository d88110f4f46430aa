"""Nothing is rounded unasked, and no weight that is not finite is packed."""

import numpy as np
import pytest

import symfuse
from symfuse import InvalidArgumentError, Weight

from .jobs import on_pes, run
from .values import moe_reference, normal

ONE_EXPERT = np.zeros((1, 1), np.int64), np.ones((1, 1), np.float32)


def error_of(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def per_channel(floats):
    """int8 codes and scales by their definition, and the values that those stand for."""
    scales = np.abs(floats).max(-1) / np.float32(127)
    codes = np.rint(floats / scales[..., None]).astype(np.int8)
    return Weight(codes, scales=scales), codes * np.float64(scales[..., None])


def with_an_ignored_outlier(*shape):
    """Weights, and tokens of which one input is 300, where the weights are 0."""
    floats, x = normal(1, *shape), normal(2, 7, shape[-1])
    floats[..., 5], x[:, 5] = 0, 300
    return floats, x


def in_blocks_of_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(blocks / scales) * np.float64(scales)).reshape(x.shape)


@pytest.mark.parametrize("isa", symfuse.machine_info().isas)
def test_int8_weights_follow_quantize_activations(isa):
    floats, x = with_an_ignored_outlier(70, 608)
    weight, values = per_channel(floats)

    def body(world):
        for quantized, seen in ((False, x), (True, in_blocks_of_int8(x))):
            for source, quantize in ((weight, None), (floats, "int8")):
                layer = symfuse.Linear(world, source, quantize=quantize, quantize_activations=quantized)
                assert error_of(layer(x), seen @ values.T) < 4e-7
            grouped = symfuse.GroupedMatmul(world, floats[None], quantize="int8", quantize_activations=quantized)
            assert error_of(grouped(x, np.array([0, 7])), seen @ values.T) < 4e-7

    run(2, body, isa=isa)


@on_pes(2)
def test_int8_experts_keep_their_activations_unless_the_arithmetic_is_narrow(world):
    gate_up, x = with_an_ignored_outlier(2, 2 * 48, 256)
    down = normal(3, 2, 256, 48)
    ids, weights = np.tile([1, 0], (7, 1)), np.ones((7, 2), np.float32)
    expected = moe_reference(per_channel(gate_up)[1], per_channel(down)[1], x, ids, weights)
    mine = gate_up[world.pe, None], down[world.pe, None]

    def error(*matrices, **options):
        layer = symfuse.MoeLayer(world, *matrices, num_experts=2, dtype="float32", **options)
        return error_of(layer(x, ids, weights), expected)

    assert error(*mine, quantize="int8") < 1e-6
    assert error(*(per_channel(matrix)[0] for matrix in mine)) < 1e-6
    assert error(*mine, quantize="int8", arithmetic="narrow") > 0.3


@pytest.mark.parametrize("placement", [symfuse.Placement(), symfuse.Placement.sliced()], ids=["whole", "sliced"])
@pytest.mark.parametrize("transport", ["shm", "delayed"])
@pytest.mark.parametrize(
    ("x", "down", "weight", "expected"),
    [
        pytest.param(4, 2**-14, 1, 256, id="the intermediate is 65536"),
        pytest.param(0.5, 2, 0.01, 1311, id="the result is 131072"),
        pytest.param(2**-20, 2**15, 1, 2**-8, id="the intermediate is 2^-29"),
    ],
)
def test_only_the_final_result_is_rounded_to_fp16(placement, transport, x, down, weight, expected):
    def body(world):
        held = len(symfuse.local_experts(world, 1, placement=placement))
        matrices = np.ones((held, 128, 64), np.float16), np.full((held, 64, 64), down, np.float16)
        inputs = np.full((1, 64), x, np.float16), ONE_EXPERT[0], ONE_EXPERT[1] * np.float32(weight)
        for quantize in (None, "fp8"):
            y = symfuse.MoeLayer(world, *matrices, num_experts=1, placement=placement, quantize=quantize)(*inputs)
            assert (y.dtype, y.tolist()) == (np.float16, [[expected] * 64])

    run(2, body, transport=transport)


@on_pes(2)
def test_a_value_that_is_not_finite_is_named_on_every_pe(world):
    def spoiled(array, place, value):
        array = array.copy()
        array[place] = value if world.pe == 1 else array[place]
        return array

    def refused(message, down, **options):
        with pytest.raises(InvalidArgumentError, match=f"PE 1: {message}"):
            symfuse.MoeLayer(world, gate_up, down, num_experts=6, **options)

    gate_up, down = normal(4, 3, 2 * 300, 70), normal(5, 3, 70, 300)
    codes, scales = np.ones(down.shape, np.int8), np.ones((3, 70), np.float32)
    for value in (np.nan, np.inf, -np.inf):
        floats = spoiled(down, (2, 65, 290), value)
        refused(rf"down\[2\] is {value} at \[65, 290\]: weights and their scales must be finite", floats)
        refused(r"down\[2\] is -?(nan|inf) at \[65, 290\]", Weight(floats.astype(np.float16), format="f16"))
        factors = spoiled(scales, (1, 9), value)
        refused(rf"down\[1\] is -?{abs(value)} at \[9, 0\]", Weight(down, format="f32", global_scale=factors))
        for arithmetic in ("standard", "narrow"):
            refused(r"down\[1\] is -?(nan|inf) at \[9, 0\]", Weight(codes, scales=factors), arithmetic=arithmetic)
            for quantize in ("int8", "q8_0", "q4_0", "fp8"):
                refused(r"down\[2\] is -?(nan|inf) at \[65, ", floats, quantize=quantize, arithmetic=arithmetic)
    refused(r"the bias of down\[1\] is nan at \[9\]", Weight(down, bias=spoiled(scales, (1, 9), np.nan)))


@on_pes(1)
def test_an_infinite_bias_masks_an_output_and_a_plain_operand_may_be_anything(world):
    ones = np.ones((2, 2), np.float32)
    assert symfuse.Linear(world, ones, bias=np.float32([-np.inf, 1]))(ones[0]).tolist() == [-np.inf, 3]
    b = np.float32([[np.inf, 1], [1, 1]])
    assert symfuse.matmul_all_reduce(world, ones[:1], b).tolist() == [[np.inf, 2]]
