"""The dense layer, against torch.nn.Linear in float64 and against itself on one PE."""

import dataclasses
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from symfuse import InvalidArgumentError, Linear, MismatchError, Placement, Team, Weight, local_rows

from .guarded import guarded
from .jobs import on_pes, run
from .schemes import select, stack
from .values import ROUNDOFF, assert_near, assert_same, both_kinds, make, normal, plain

# On three PEs, one slice is whole, one is partial and one is empty.
OUTPUTS, INPUTS = 100, 96
WEIGHT, BIAS = normal(0, OUTPUTS, INPUTS), normal(1, OUTPUTS)


def reference(x: Any, weight: Any, bias: Any) -> np.ndarray:
    return torch.nn.functional.linear(*(torch.from_numpy(plain(array)) for array in (x, weight, bias))).numpy()


def tolerance(dtype: str) -> float:
    """One sum in fp32, and one rounding to the result's type."""
    return ROUNDOFF[dtype] + INPUTS**0.5 * ROUNDOFF["float32"]


@both_kinds
@on_pes(3)
def test_the_layer_matches_torch_in_each_type_with_any_batch_axes(world: Team, kind: str) -> None:
    for dtype in ROUNDOFF:
        weight, bias = make(kind, WEIGHT, dtype), make(kind, BIAS, dtype)
        layer = Linear(world, weight, bias=bias)
        assert layer.shape == (OUTPUTS, INPUTS)
        for batch in ((), (world.pe,), (2, 3 + world.pe)):
            x = make(kind, normal(world.pe, *batch, INPUTS), dtype)
            y = layer(x)
            assert (type(y), y.dtype) == (type(x), x.dtype)
            assert_near(y, reference(x, weight, bias), tolerance(dtype))
            assert_near(layer(x, dtype="float32"), reference(x, weight, bias), tolerance("float32"))


@on_pes(2)
def test_the_layer_takes_the_parameters_of_a_module(world: Team) -> None:
    torch.manual_seed(0)
    module = torch.nn.Linear(INPUTS, OUTPUTS)
    layer = Linear(world, module.weight, bias=module.bias)
    x = torch.from_numpy(normal(world.pe, 5, INPUTS)).requires_grad_()
    with pytest.raises(InvalidArgumentError, match="x requires a gradient"):
        layer(x)
    with torch.no_grad():
        assert_near(layer(x), module.double()(x.double()).numpy(), tolerance("float32"))


@pytest.mark.parametrize("scheme", ["gguf_q4_k", "gptq", "fp8_blocks", "nvfp4"])
@on_pes(3)
def test_a_weight_in_a_format_matches_its_values(world: Team, scheme: str) -> None:
    weights, (values,) = stack(scheme, 0, 1, 200, 256)
    weight, bias, x = select(weights, 0), normal(1, 200), normal(world.pe, 4, 256)
    y = Linear(world, weight, bias=bias)(x)
    assert_near(y, reference(x, values, bias), 1e-5)
    assert_same(Linear(world, dataclasses.replace(weight, bias=bias))(x), y)


def test_the_bits_depend_on_neither_pes_nor_batch_nor_who_cuts_the_rows() -> None:
    x = normal(2, 9, INPUTS)
    cases = [{}, {"quantize": "int8"}, {"quantize": "q4_0"}, {"quantize": "q4_0", "quantize_activations": True}]
    (expected,) = run(1, lambda world: [Linear(world, WEIGHT, bias=BIAS, **options)(x) for options in cases])
    assert len({y.tobytes() for y in expected}) == len(cases)

    def body(world: Team) -> int:
        mine = list(local_rows(world, OUTPUTS, Placement.sliced()))
        tokens = [slice(0, 8), slice(0), slice(8, 9)][world.pe]
        for options, y in zip(cases, expected, strict=True):
            whole = Linear(world, WEIGHT, bias=BIAS, **options)
            local = Linear(world, WEIGHT[mine], bias=BIAS[mine], outputs=OUTPUTS, **options)
            assert (local.shape, local.weight_bytes) == (whole.shape, whole.weight_bytes)
            for layer in (whole, local):
                assert_same(layer(x[tokens]), y[tokens])
                assert_same(layer(x, same_tokens=True), y)
        return len(mine)

    assert sorted(run(3, body)) == [0, 36, 64]


@on_pes(2)
def test_local_rows_may_begin_inside_a_block_whose_scales_are_repeated(world: Team) -> None:
    weight, x = select(stack("fp8_blocks", 0, 1, 384, INPUTS).weight, 0), normal(world.pe, 2, INPUTS)
    mine = local_rows(world, 384, Placement.sliced())
    assert mine.start == 192 * world.pe
    scales = weight.scales.repeat_interleave(2, 0)[mine.start // 64 : mine.stop // 64]
    local = dataclasses.replace(weight, data=weight.data[mine.start : mine.stop], scales=scales, group_outputs=64)
    assert_same(Linear(world, local, outputs=384)(x), Linear(world, weight)(x))


@on_pes(2)
def test_a_pe_touches_and_holds_only_its_own_rows(world: Team, tmp_path: Path) -> None:
    weight, x = normal(0, 256, 256), normal(world.pe, 3, 256)
    layer = Linear(world, guarded(tmp_path / str(world.pe), weight, local_rows(world, 256, Placement.sliced())))
    assert 0.5 <= layer.weight_bytes / weight.nbytes < 0.51
    assert_near(layer(x), plain(x) @ plain(weight).T, tolerance("float32"))


@both_kinds
@on_pes(2)
def test_out_and_inputs_may_have_any_strides(world: Team, kind: str) -> None:
    x = normal(world.pe, 3, INPUTS)
    expected = Linear(world, WEIGHT)(make(kind, x), dtype="float16")
    layer = Linear(world, make(kind, WEIGHT.T.copy()).T)
    for out in (make(kind, np.zeros((3, 2 * OUTPUTS)), "float16")[:, part] for part in (np.s_[::2], np.s_[OUTPUTS:])):
        assert layer(make(kind, x.T.copy()).T, out=out) is out
        assert_same(out, expected)


@both_kinds
@on_pes(3)
def test_layers_together_give_what_each_gives_alone(world: Team, kind: str) -> None:
    layers = [
        Linear(world, normal(0, 200, INPUTS), quantize="q8_0"),
        Linear(world, WEIGHT, bias=BIAS),
        Linear(world, WEIGHT[:7], quantize="int8"),
    ]
    for x, options in (
        (normal(world.pe, world.pe, 2, INPUTS), {"dtype": "bfloat16"}),
        (normal(5, INPUTS), {"same_tokens": True}),
    ):
        x = make(kind, x)
        results = Linear.forward_together(layers, x, **options)
        assert isinstance(results, tuple)
        for result, layer in zip(results, layers, strict=True):
            assert_same(result, layer(x, **options))

    joined = make(kind, np.zeros(307, np.float32))
    outs = joined[:200], joined[200:300], joined[300:]
    assert list(map(id, Linear.forward_together(tuple(layers), x, out=outs))) == list(map(id, outs))
    np.testing.assert_array_equal(plain(joined), np.concatenate([plain(result) for result in results]))


@on_pes(2)
def test_a_bad_argument_on_one_pe_is_an_error_on_both(world: Team) -> None:
    def assert_refused(name: str, call: Any, good: dict[str, Any], cases: list[tuple[dict[str, Any], str]]) -> None:
        for bad, message in cases:
            with pytest.raises(InvalidArgumentError, match=f"{name}: PE 1: {message}"):
                call(**good | (bad if world.pe == 1 else {}))

    layer, x = Linear(world, WEIGHT), normal(0, 2, 3, INPUTS)
    before = layer(x)
    cases = [
        ({"weight": [[1.0]]}, "weight is a list"),
        ({"weight": WEIGHT[None]}, "weight has"),
        ({"bias": BIAS[:5]}, r"weight\.bias has shape \[5\], expected \[100\]"),
        ({"weight": Weight(WEIGHT, bias=BIAS), "bias": BIAS}, "bias is given twice"),
        ({"quantize": "q3"}, "quantize is 'q3'"),
        ({"outputs": 0.5}, r"outputs is 0\.5"),
        ({"outputs": OUTPUTS}, "weight has 100 rows, and this PE holds 36 of 100"),
        ({"name": None}, "name is None"),
    ]
    assert_refused("Linear", Linear, {"team": world, "weight": WEIGHT}, cases)
    cases = [
        ({"x": None}, "x is None"),
        ({"x": np.array(1, np.float32)}, "x has no axes"),
        ({"x": x[..., :5]}, r"x has shape \[6, 5\], expected \[6, 96\]"),
        ({"dtype": "real"}, "dtype is 'real'"),
        ({"same_tokens": "yes"}, "same_tokens is 'yes'"),
        ({"out": np.empty((3, 2, OUTPUTS), np.float32)}, ".*expected the same batch axes"),
    ]
    assert_refused("linear", layer, {"x": x}, cases)
    cases = [
        ({"layers": layer}, "layers is <symfuse"),
        ({"layers": [WEIGHT, layer]}, "one of the layers is array"),
        ({"layers": [layer] * 65}, ".*65"),
        ({"out": [before]}, "out is .*, expected a list or tuple of 2 arrays"),
        ({"out": [before.copy(), before.astype(np.float16)]}, ".*fp16"),
    ]
    assert_refused("linear", Linear.forward_together, {"layers": [layer, layer], "x": x}, cases)
    with pytest.raises(InvalidArgumentError, match=r"layers is \[\]"):
        Linear.forward_together([], x)
    for call in (
        lambda: Linear(world, WEIGHT[world.pe :]),
        lambda: layer(x + world.pe, same_tokens=True),
        lambda: Linear.forward_together([layer], x + world.pe, same_tokens=True),
    ):
        with pytest.raises(MismatchError):
            call()
    assert_same(layer(x), before)


@on_pes(2, timeout=10)
def test_other_threads_run_while_a_call_waits(world: Team, tmp_path: Path) -> None:
    layer, x = Linear(world, WEIGHT), normal(0, INPUTS)
    for index, call in enumerate([lambda: layer(x), lambda: Linear.forward_together([layer], x)]):
        flag = tmp_path / str(index)
        if world.pe == 0:
            threading.Timer(0.05, flag.touch).start()  # PE 1 comes only after this thread has had the GIL.
        while world.pe == 1 and not flag.exists():
            time.sleep(0.01)
        call()
