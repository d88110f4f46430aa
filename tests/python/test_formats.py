"""Every format, on every instruction set, against float64 on the values that its own package reads."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
import torch

import symfuse

from .schemes import GGUF_SCALES, SCHEMES, Sample, arrays_of, gguf_sizes, gguf_type, select, stack
from .values import ROUNDOFF, assert_near, assert_same, batch, layer_tolerance, make, moe_reference, normal, plain

Teams = list[symfuse.Team]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)

# One row, none, and more than a kernel takes at once.
OFFSETS = np.array([0, 1, 1, 38])
EXPERT_OF_ROW = np.repeat(np.arange(3), np.diff(OFFSETS))
ROWS = OFFSETS[-1]


@pytest.fixture(scope="module")
def teams() -> Iterator[Teams]:
    """A job of one PE for each instruction set."""
    isas = symfuse.machine_info().isas
    jobs = [symfuse.init(pes=1, isa=isa, threads=1, bind=False) for isa in isas]
    assert [job.isa for job in jobs] == isas
    yield jobs
    for job in jobs:
        job.close()


def fitted(scheme: str, size: int) -> int:
    """The most inputs up to `size` that the scheme can hold. Odd sizes leave groups, blocks and words partial."""
    return size - size % SCHEMES[scheme].block


def products(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.concatenate([rows[OFFSETS[i] : OFFSETS[i + 1]] @ matrix.T for i, matrix in enumerate(values)])


def both_products(team: symfuse.Team, weight: symfuse.Weight, rows: Any, **options: Any) -> dict[str, np.ndarray]:
    """Of `rows` with a stack of three, in float32: grouped, and with each matrix packed on its own."""
    matrices = [symfuse.PackedMatrix(team, select(weight, expert), **options) for expert in range(3)]
    pairs = zip(np.split(rows, OFFSETS[1:-1]), matrices, strict=True)
    return {
        "grouped": symfuse.GroupedMatmul(team, weight, **options)(rows, OFFSETS, dtype="float32"),
        "packed": np.concatenate([symfuse.matmul_all_reduce(team, *pair, dtype="float32") for pair in pairs]),
    }


def assert_products(teams: Teams, sample: Sample, rows: Any, *, seen: Any = None, **options: Any) -> None:
    """Element by element. The reference multiplies `seen`, or else `rows`.

    No partial sum exceeds the sum of the terms' magnitudes. Against that, the independent roundings of an fp32 sum
    come to sqrt(depth) of one, and decoding, scaling and the bias add fewer than 8. A kernel may also round the weights
    to the type of the rows.
    """
    weight, values = sample
    seen = plain(rows if seen is None else seen)
    bias = 0 if weight.bias is None else weight.bias[EXPERT_OF_ROW]
    expected = products(seen, values) + bias
    roundoff = (values.shape[-1] ** 0.5 + 8) * ROUNDOFF["float32"] + ROUNDOFF[rows.dtype.name]
    bound = roundoff * (products(np.abs(seen), np.abs(values)) + np.abs(bias))
    for team in teams:
        for way, actual in both_products(team, weight, rows, **options).items():
            wrong = ~(np.abs(actual - expected) <= bound)
            assert not wrong.any(), f"{way}, {team.isa}, {rows.dtype}, {options}: first at {np.argwhere(wrong)[0]}"


def block_quantized(rows: np.ndarray, weight: symfuse.Weight) -> np.ndarray:
    """What docs/formats.md says that `quantize_activations` makes of float32 rows."""
    depth = rows.shape[1]
    order = np.broadcast_to(np.arange(depth), rows.shape)
    if weight.group_index is not None:
        order = np.argsort(weight.group_index.numpy(), kind="stable")[EXPERT_OF_ROW]
    blocks = np.pad(np.take_along_axis(rows, order, 1), ((0, 0), (0, -depth % 32))).reshape(len(rows), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    codes = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0))
    result = np.empty(rows.shape)
    np.put_along_axis(result, order, (plain(codes) * scales).reshape(len(rows), -1)[:, :depth], 1)
    return result


def assert_both_encodings(teams: Teams, scheme: str, sample: Sample, rows: np.ndarray) -> None:
    assert_products(teams, sample, rows)
    seen = block_quantized(rows, sample.weight) if SCHEMES[scheme].has_integer_codes else rows
    assert_products(teams, sample, rows, seen=seen, quantize_activations=True)


def test_every_format_has_a_scheme_and_the_blocks_of_gguf() -> None:
    formats = symfuse.weight_formats()
    assert {stack(scheme, 0, 1, 1, 256).weight.format for scheme in SCHEMES} == set(formats)
    for name, info in formats.items():
        sizes = gguf_sizes(name) if f"gguf_{name}" in SCHEMES else (0, 0)
        assert (info.name, info.block_inputs, info.block_bytes) == (name, *sizes)


@every_scheme
def test_the_values_are_those_that_its_package_reads(scheme: str) -> None:
    weight, values = stack(scheme, 0, 2, 150, fitted(scheme, 557))
    for ours, theirs in [(weight, values), (select(weight, 1), values[1])]:
        assert ours.shape == theirs.shape
        actual = ours.dequantize()
        assert type(actual) is type(ours.data)
        # GGUF's own values are float32. The others are rounded once for each of their two scales.
        roundings = 0 if scheme.startswith("gguf") else 2
        np.testing.assert_allclose(plain(actual), theirs, rtol=roundings * ROUNDOFF["float32"], atol=0)


@every_scheme
def test_products_with_float_activations(teams: Teams, scheme: str) -> None:
    weight, values = stack(scheme, 1, 3, 150, fitted(scheme, 2349))
    sample = Sample(dataclasses.replace(weight, bias=normal(2, 3, 150)), values)
    for dtype in ROUNDOFF:
        assert_products(teams, sample, make("numpy", normal(3, ROWS, values.shape[-1]), dtype))


@every_scheme
def test_products_with_activations_in_blocks_of_int8(teams: Teams, scheme: str) -> None:
    sample = stack(scheme, 4, 3, 37, fitted(scheme, 2349))
    rows = normal(5, ROWS, sample.values.shape[-1])
    rows[1] = 0
    rows[2, 32:96] = 0
    rows[3] = np.where(rows[3] > 0, 127, np.floor(20 * rows[3]) + 0.5)  # With a scale of 1, these are ties.
    assert_both_encodings(teams, scheme, sample, rows)


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "int4_groups_of_48"])
def test_packed_weights_are_hardly_larger_than_their_source(teams: Teams, scheme: str) -> None:
    """At the group sizes that models have, which are powers of two."""
    weight, _ = stack(scheme, 6, 1, 256, 2048)
    source = sum(array.nbytes for array in arrays_of(weight).values())
    most = 1.08 if scheme in ("gguf_iq1_s", "gguf_iq2_xxs", "gguf_tq1_0") else 1.06
    for team in teams:
        assert weight.data.nbytes / 2 < symfuse.GroupedMatmul(team, weight).weight_bytes <= most * source, team.isa


@pytest.mark.parametrize("name", ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0"])
def test_kernels_give_every_entry_of_a_codebook_its_exact_value(teams: Teams, name: str) -> None:
    """Unit rows pick out single weights. The rarest of 4,096 indices is drawn 32 times on average."""
    weight, values = stack(f"gguf_{name}", 27, 1, 4096, 256)
    for team in teams:
        picked = symfuse.GroupedMatmul(team, weight)(np.eye(256, dtype=np.float32), np.array([0, 256]))
        np.testing.assert_array_equal(picked.T, values[0])


FP16_SCALES = [f"gguf_{name}" for name, (kind, _) in GGUF_SCALES.items() if kind == "float16"]
FP16_SCALES += ["int4_zero_points", "gptq", "int8"]


@pytest.mark.parametrize("scheme", FP16_SCALES)
def test_extreme_fp16_scales(teams: Teams, scheme: str) -> None:
    def edit(scales: np.ndarray) -> None:
        scales[:5] = np.array([65504, 2.0**-14, 1023 * 2.0**-24, 2.0**-24, 0])[:, None]

    assert_both_encodings(teams, scheme, stack(scheme, 7, 3, 37, 512, edit), normal(8, ROWS, 512))


def assert_refused(teams: Teams, weight: symfuse.Weight, output: int) -> None:
    for team in teams:
        for quantized in (False, True):
            with pytest.raises(symfuse.InvalidArgumentError, match=rf"weight\[0\] is -?(nan|inf) at \[{output}, "):
                symfuse.GroupedMatmul(team, weight, quantize_activations=quantized)


@pytest.mark.parametrize("scheme", FP16_SCALES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_fp16_scale_that_is_not_finite_is_refused(teams: Teams, scheme: str, value: float) -> None:
    def edit(scales: np.ndarray) -> None:
        scales[7, -1] = value

    assert_refused(teams, stack(scheme, 7, 3, 37, 512, edit).weight, 7)


@pytest.mark.parametrize("scheme", ["gguf_mxfp4", "mxfp4", "mxfp8", "fp8_ue8m0"])
@pytest.mark.parametrize(("byte", "rows_exponent"), [(0, 100), (1, 100), (254, -100)])
def test_extreme_e8m0_scales(teams: Teams, scheme: str, byte: int, rows_exponent: int) -> None:
    """The packages' own arithmetic overflows here, so they read the same codes with scales of 1."""
    values = stack(scheme, 9, 3, 37, 256, lambda scales: scales.fill(127)).values * 2.0 ** (byte - 127)
    with np.errstate(over="ignore"):
        weight = stack(scheme, 9, 3, 37, 256, lambda scales: scales.fill(byte)).weight
    assert_both_encodings(teams, scheme, Sample(weight, values), np.ldexp(normal(10, ROWS, 256), rows_exponent))


@pytest.mark.parametrize("scheme", ["gguf_nvfp4", "nvfp4"])
def test_every_e4m3_scale(teams: Teams, scheme: str) -> None:
    """The last is NaN in safetensors, and zero in GGUF."""

    def edit(scales: np.ndarray) -> None:
        scales[:] = np.arange(128)[:, None] % (128 if scheme == "gguf_nvfp4" else 127)

    assert_both_encodings(teams, scheme, stack(scheme, 11, 3, 128, 128, edit), normal(12, ROWS, 128))


@pytest.mark.parametrize(
    ("scheme", "field", "nan"),
    [
        ("fp8_channels", "data", 0x7F),
        ("fp8_blocks", "data", 0xFF),
        ("mxfp8", "data", 0xFF),
        ("mxfp8", "scales", 0xFF),
        ("mxfp4", "scales", 0xFF),
        ("nvfp4", "scales", 0x7F),
    ],
)
def test_a_byte_that_is_nan_is_refused(teams: Teams, scheme: str, field: str, nan: int) -> None:
    sample = stack(scheme, 13, 3, 37, 301)
    getattr(sample.weight, field).view(torch.uint8)[0, 20, -1] = nan
    assert np.isnan(plain(sample.weight.dequantize()[0, 20, -1]))
    assert_refused(teams, sample.weight, 20)


def test_every_code_of_ggufs_e4m3_keeps_its_value_and_nan_is_refused(teams: Teams) -> None:
    codes = np.arange(256, dtype=np.uint8).reshape(1, 256, 1)
    assert_refused(teams, symfuse.Weight(codes[:, :128], format="f8_e4m3"), 127)
    codes = torch.from_numpy(codes[:, codes[0, :, 0] % 128 != 127]).view(torch.float8_e4m3fn)
    for team in teams:
        picked = symfuse.GroupedMatmul(team, symfuse.Weight(codes, format="f8_e4m3"))(
            np.float32([[1]]), np.array([0, 1])
        )
        np.testing.assert_array_equal(picked[0], codes.float().flatten())


def awkward_floats(depth: int) -> np.ndarray:
    floats = normal(15, 3, 37, depth)
    floats[:, 0] = 0
    floats[:, 1] *= 1e-5  # Its fp16 scales are subnormal.
    floats[:, 2] = np.sign(floats[:, 2])  # Q4_0's scale has the sign of the first of equal magnitudes.
    floats[:, 3] = np.where(floats[:, 3] > 0, 127, np.floor(20 * floats[:, 3]) + 0.5)  # Ties for Q8_0.
    return floats


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", ROUNDOFF)
def test_quantize_makes_what_the_gguf_package_makes(teams: Teams, quantize: str, dtype: str) -> None:
    floats, rows = make("numpy", awkward_floats(301), dtype), normal(16, ROWS, 301)
    whole_blocks = np.pad(floats.astype(np.float32), ((0, 0), (0, 0), (0, 19)))
    values = gguf.dequantize(gguf.quantize(whole_blocks, gguf_type(quantize)), gguf_type(quantize))[..., :301]
    weight = symfuse.Weight(floats)
    assert_same(weight.dequantize(quantize), values)
    sample = Sample(weight, plain(values))
    assert_products(teams, sample, rows, quantize=quantize)
    assert_products(
        teams, sample, rows, seen=block_quantized(rows, weight), quantize=quantize, quantize_activations=True
    )


def test_quantize_makes_fp8_with_a_scale_for_each_128_inputs(teams: Teams) -> None:
    floats, rows = awkward_floats(301), normal(17, ROWS, 301)
    groups = torch.from_numpy(np.pad(floats, ((0, 0), (0, 0), (0, 83)))).unflatten(-1, (3, 128))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    values = ((groups / scales).nan_to_num().to(torch.float8_e4m3fn).float() * scales).flatten(-2)[..., :301].numpy()
    assert_same(symfuse.Weight(floats).dequantize("fp8"), values)
    assert_products(teams, Sample(symfuse.Weight(floats), plain(values)), rows, quantize="fp8")


# Rounding to a step of max |x| / 127 errs by step / sqrt(12), and of 32 values none exceeds sqrt(32) times their
# root mean square. That error arrives through the gate, where it doubles, through up, and through down.
BLOCKS_TOLERANCE = (2**2 + 1 + 1) ** 0.5 * (32 / 12) ** 0.5 / 127


def assert_layer(teams: Teams, gate_up: Any, down: symfuse.Weight, values: list[np.ndarray], *, integers: bool) -> None:
    hidden = values[0].shape[-1]
    x, ids, weights = batch(18, 19, count=3, hidden=hidden)
    for dtype in ROUNDOFF:
        tokens = make("numpy", x, dtype)
        expected = moe_reference(*values, tokens, ids, weights)
        for team in teams:
            y = symfuse.MoeLayer(team, gate_up, down, num_experts=3, dtype=dtype)(tokens, ids, weights)
            assert_near(y, expected, layer_tolerance(dtype, hidden))
            moe = symfuse.MoeLayer(team, gate_up, down, num_experts=3, dtype=dtype, quantize_activations=True)
            rounded = moe(tokens, ids, weights)
            assert_near(rounded, expected, layer_tolerance(dtype, hidden) + BLOCKS_TOLERANCE)
            assert np.array_equal(plain(rounded), plain(y)) != integers


@every_scheme
def test_a_layer(teams: Teams, scheme: str) -> None:
    hidden, intermediate = fitted(scheme, 525), fitted(scheme, 259 if SCHEMES[scheme].block > 64 else 141)
    samples = stack(scheme, 19, 3, 2 * intermediate, hidden), stack(scheme, 20, 3, hidden, intermediate)
    gate_up, down = (dataclasses.replace(sample.weight, inputs=0) for sample in samples)  # The layer knows them.
    values = [sample.values for sample in samples]
    assert_layer(teams, gate_up, down, values, integers=SCHEMES[scheme].has_integer_codes)


@pytest.mark.parametrize(
    "schemes",
    [
        ("gguf_q4_k", "gguf_q5_k", "gguf_q6_k"),
        ("gguf_iq2_xxs", "gguf_iq1_m", "gguf_iq3_s"),
        ("gptq", "gptq", "gptq"),
        ("int4_group_index", "gguf_q8_0", "fp8_blocks"),
        ("fp8_tensor", "fp8_tensor", "int8_group_index"),
        ("nvfp4", "mxfp8", "gguf_bf16"),
        ("gguf_f16", "gguf_q2_k", "mxfp4_gpt_oss"),
    ],
    ids="-".join,
)
def test_gate_up_and_down_each_have_their_own_format_and_order_of_inputs(teams: Teams, schemes: list[str]) -> None:
    gate, up, down = (stack(scheme, 21 + index, 3, 256, 256) for index, scheme in enumerate(schemes))
    values = [np.concatenate([gate.values, up.values], 1), down.values]
    assert_layer(teams, (gate.weight, up.weight), down.weight, values, integers=True)


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0", "fp8"])
def test_a_layer_quantizes_its_floats_and_leaves_the_rest(teams: Teams, quantize: str) -> None:
    gate_up, down = normal(24, 3, 2 * 64, 77) / 9, stack("gguf_q5_0", 25, 3, 77, 64)
    x, ids, weights = batch(26, 19, count=3, hidden=77)
    expected = moe_reference(symfuse.Weight(gate_up).dequantize(quantize), down.values, x, ids, weights)
    for team in teams:
        moe = symfuse.MoeLayer(team, gate_up, down.weight, num_experts=3, quantize=quantize)
        assert_near(moe(x, ids, weights), expected, layer_tolerance("float32", 77))


def test_gguf_blocks_come_back_from_a_packed_weight(teams: Teams) -> None:
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((2, 150, 288), np.float32), gguf_type("q5_1"))
    for team in teams:
        grouped = symfuse.GroupedMatmul(team, symfuse.Weight(blocks, format="q5_1"))
        np.testing.assert_array_equal(grouped.unpack(1, out=np.zeros_like(blocks[1, 3:]), first_row=3), blocks[1, 3:])
        layer = symfuse.Linear(team, symfuse.Weight(blocks[0], format="q5_1"), quantize_activations=True)
        np.testing.assert_array_equal(layer.unpack(out=torch.zeros(blocks[0].shape, dtype=torch.uint8)), blocks[0])
        with pytest.raises(ValueError, match="expert is 2, and there are 2"):
            grouped.unpack(2, out=np.zeros_like(blocks[0]))


def test_the_manuals_table_has_every_format_and_instruction_set() -> None:
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    head, _, *rows = manual.partition("types -->\n")[2].partition("<!--")[0].splitlines()
    assert sorted(row.split("`")[1] for row in rows) == sorted(symfuse.weight_formats())
    assert set(re.findall(r"`(\w+)`", head)) >= set(symfuse.machine_info().isas) - {"avx512bf16"}


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
def test_experts_of_one_kind_may_come_as_floats_and_as_blocks(teams: Teams, order: tuple[int, ...]) -> None:
    floats = np.random.default_rng(1).standard_normal((3, 128, 512), np.float32)
    blocks = gguf.quantize(floats, gguf_type("q8_0"))
    rows = np.random.default_rng(2).standard_normal((ROWS, 512), np.float32)

    def matrix(expert: int) -> Any:
        return symfuse.Weight(blocks[expert], format="q8_0") if order[expert] else floats[expert]

    for team in teams:
        mixed = symfuse.GroupedMatmul.load(team, matrix, experts=3, quantize="q8_0")
        alike = symfuse.GroupedMatmul(team, symfuse.Weight(blocks, format="q8_0"))
        assert_same(mixed(rows, OFFSETS), alike(rows, OFFSETS))
        with pytest.raises(ValueError, match="came as a GGUF type"):
            mixed.unpack(1, out=np.empty_like(blocks[0]))
