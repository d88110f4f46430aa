"""Placements that slice experts, and calls in which all PEs have the same tokens."""

import dataclasses
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import symfuse
from symfuse import InvalidArgumentError, MismatchError, MoeLayer, MoeStats, Placement, Team, Weight, local_rows

from .guarded import guarded
from .jobs import on_pes, run
from .schemes import select, stack
from .values import assert_near, assert_same, batch, both_kinds, experts, layer_tolerance, make, moe_reference, normal

# Three PEs each have rows of down, and one has none of gate and up.
EXPERTS, HIDDEN, INTERMEDIATE = 5, 160, 96
SIZES = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
GATE_UP, DOWN = experts(EXPERTS, HIDDEN, INTERMEDIATE)
SLICED = Placement.sliced()


def tokens_of(pe: int) -> tuple[np.ndarray, ...]:
    """PE 1 has none."""
    return batch(pe, [7, 0, 1, 4][pe], hidden=HIDDEN)


def layer_of(world: Team, placement: Placement | None = SLICED, **options: Any) -> MoeLayer:
    mine = symfuse.local_experts(world, EXPERTS, placement=placement)
    return MoeLayer(world, GATE_UP[mine], DOWN[mine], num_experts=EXPERTS, placement=placement, **options)


def alone(world: Team) -> Team:
    team = world.split(world.pe)
    assert team is not None and team.size == 1
    return team


def rows_of(weight: Weight, rows: list[int]) -> Weight:
    parts = {name: getattr(weight, name) for name in ("data", "scales", "zero_points", "bias")}
    return dataclasses.replace(weight, **{name: part[:, rows] for name, part in parts.items() if part is not None})


def test_a_placement_knows_its_groups_and_survives_pickling() -> None:
    for placement, size, owners in [
        (Placement(), 1, [0, 0, 1, 2, 3]),
        (Placement.from_owners([3, 1, 1, 0, 3]), 1, [3, 1, 1, 0, 3]),
        (SLICED, 4, [0] * 5),
        (Placement.sliced(2), 2, [0, 0, 0, 2, 2]),
        (Placement.sliced(2, over_groups=Placement.from_owners([1, 0, 1, 1, 0])), 2, [2, 0, 2, 2, 0]),
    ]:
        for each in (placement, pickle.loads(pickle.dumps(placement))):
            assert (each.group_size(4), each.owners(5, 4)) == (size, owners)


def test_a_placement_names_a_bad_argument() -> None:
    for call, message in [
        (lambda: Placement.sliced(0), "group_size is 0"),
        (lambda: Placement.sliced(1.5), r"group_size is 1\.5"),
        (lambda: Placement.sliced(2, over_groups=[0, 1]), r"over_groups is \[0, 1\]"),
        (lambda: Placement.sliced(2, over_groups=SLICED), "over_groups is sliced"),
        (lambda: Placement.sliced(over_groups=Placement()), "without a group_size"),
        (lambda: Placement.sliced(3).group_size(4), r"\b3\b.*\b4\b|\b4\b.*\b3\b"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()


def test_the_slices_of_a_group_cover_each_row_once() -> None:
    cases = [(placement, rows) for placement in (Placement(), Placement.sliced(2), SLICED) for rows in (1, 130, 512)]
    by_pe = run(4, lambda world: [local_rows(world, rows, placement) for placement, rows in cases])
    for (placement, rows), slices in zip(cases, zip(*by_pe, strict=True), strict=True):
        size = placement.group_size(4)
        assert all(isinstance(part, range) and (not part or part.start % 64 == 0) for part in slices)
        for first in range(0, 4, size):
            assert [row for part in slices[first : first + size] for row in part] == list(range(rows))
    assert [len(slices[-1]) for slices in by_pe] == [128] * 4


@both_kinds
@on_pes(3)
def test_a_sliced_layer_matches_its_definition(world: Team, kind: str) -> None:
    x, ids, weights = batch(world.pe, 2, 1 + world.pe, hidden=HIDDEN)
    assert symfuse.local_experts(world, EXPERTS, placement=SLICED) == list(range(EXPERTS))
    for dtype in ("float32", "bfloat16"):
        gate_up, down, tokens = (make(kind, values, dtype) for values in (GATE_UP, DOWN, x))
        y = MoeLayer(world, gate_up, down, num_experts=EXPERTS, placement=SLICED)(tokens, ids, weights)
        assert (type(y), y.dtype) == (type(tokens), tokens.dtype)
        assert_near(y, moe_reference(gate_up, down, tokens, ids, weights), layer_tolerance(dtype, HIDDEN))


@on_pes(4)
def test_every_placement_gives_the_bits_of_one_pe(world: Team) -> None:
    single = alone(world)
    one_group = Placement.sliced(2, over_groups=Placement.from_owners([1] * EXPERTS))
    for options in (
        {},
        {"quantize": "int8", "arithmetic": "narrow"},
        {"quantize": "q4_0", "quantize_activations": True},
    ):
        expected = layer_of(single, None, **options)
        for placement in (None, SLICED, Placement.sliced(2), one_group):
            moe = layer_of(world, placement, **options)
            assert_same(moe(*tokens_of(world.pe)), expected(*tokens_of(world.pe)))
            assert_same(moe(*tokens_of(0), same_tokens=True), expected(*tokens_of(0)))


@pytest.mark.parametrize("scheme", ["gguf_q5_1", "gptq", "mxfp4_gpt_oss", "gguf_bf16"])
@on_pes(3)
def test_matrices_may_hold_only_the_local_rows(world: Team, scheme: str) -> None:
    def biased(seed: int, outputs: int, inputs: int) -> Weight:
        weight = stack(scheme, seed, EXPERTS, outputs, inputs).weight
        return dataclasses.replace(weight, bias=normal(seed, EXPERTS, outputs))

    gate_up, down = biased(0, 2 * INTERMEDIATE, HIDDEN), biased(1, HIDDEN, INTERMEDIATE)
    gate = list(local_rows(world, INTERMEDIATE, SLICED))
    up = [INTERMEDIATE + row for row in gate]
    assert world.all_reduce(np.array(len(gate)), op="min") == 0
    my_down = rows_of(down, list(local_rows(world, HIDDEN, SLICED)))
    single, inputs = alone(world), tokens_of(world.pe)

    for whole, local, options in [
        (gate_up, rows_of(gate_up, gate + up), {}),
        (gate_up, (rows_of(gate_up, gate), rows_of(gate_up, up)), {}),
        (gate_up, rows_of(gate_up, [2 * row + half for row in gate for half in (0, 1)]), {"interleaved": True}),
        (rows_of(gate_up, list(range(INTERMEDIATE))), rows_of(gate_up, gate), {"activation": "relu_squared"}),
    ]:
        expected = MoeLayer(single, whole, down, num_experts=EXPERTS, dtype="float32", **options)(*inputs)
        options |= {"dtype": "float32", "placement": SLICED}
        assert_same(MoeLayer(world, whole, down, num_experts=EXPERTS, **options)(*inputs), expected)
        moe = MoeLayer(world, local, my_down, num_experts=EXPERTS, only_local_rows=True, **options)
        assert_same(moe(*inputs), expected)

        def loader(expert: int, first: Any = local) -> Any:
            parts = tuple(select(part, expert) for part in first) if isinstance(first, tuple) else select(first, expert)
            return parts, select(my_down, expert)

        assert_same(MoeLayer.load(world, loader, **SIZES, only_local_rows=True, **options)(*inputs), expected)


@on_pes(2)
def test_a_pe_touches_only_its_own_rows_of_a_memory_map(world: Team, tmp_path: Path) -> None:
    width = 256
    gate_up, down = experts(EXPERTS, width, width)
    mine = local_rows(world, width, SLICED)
    mapped = [
        guarded(tmp_path / f"{name}{world.pe}", values, [*mine, *(width + row for row in mine)])
        for name, values in (("gate_up", gate_up), ("down", down))
    ]
    inputs = batch(world.pe, 3, hidden=width)
    sizes = {"num_experts": EXPERTS, "hidden_size": width, "intermediate_size": width, "dtype": "float32"}
    for moe in (
        MoeLayer(world, *mapped, num_experts=EXPERTS, placement=SLICED),
        MoeLayer.load(world, lambda expert: (mapped[0][expert], mapped[1][expert]), **sizes, placement=SLICED),
    ):
        assert_near(moe(*inputs), moe_reference(gate_up, down, *inputs), layer_tolerance("float32", width))


@on_pes(2)
def test_stats_count_the_same_tokens_once_and_the_weights_read(world: Team) -> None:
    gate_up, down = experts(4, 128, 128)
    moe = MoeLayer(world, gate_up, down, num_experts=4, placement=SLICED)
    inputs = normal(0, 1, 128), np.array([[3, 1]]), np.ones((1, 2), np.float32)
    for same_tokens, rows in ((False, 2), (True, 1)):
        moe(*inputs, same_tokens=same_tokens)
        load = [0, rows, 0, rows] if world.pe == 0 else [0] * 4
        read = (gate_up.nbytes + down.nbytes) // 4  # Half of each of two experts.
        assert moe.stats == MoeStats(rows_per_expert=load, dropped_slots=0, rounds=1, weight_bytes_read=read)


@on_pes(2)
def test_a_bad_argument_on_one_pe_is_an_error_on_both(world: Team) -> None:
    moe, inputs = layer_of(world), tokens_of(0)
    before = moe(*inputs)
    good = {"gate_up": GATE_UP, "down": DOWN, "num_experts": EXPERTS, "dtype": "float32", "placement": SLICED}
    ragged = Weight(np.zeros((EXPERTS, 32, 35), np.uint8), format="q8_0")
    for bad, message in [
        ({"placement": "sliced"}, "placement is 'sliced'"),
        ({"placement": Placement.sliced(3)}, r".*\b3\b"),
        ({"placement": Placement.sliced(2**40)}, f"group_size is {2**40}"),
        ({"name": 3}, "name is 3"),
        ({"only_local_rows": "yes"}, "only_local_rows is 'yes'"),
        ({"only_local_rows": True}, "gate_up has shape"),
        ({"only_local_rows": True, "down": ragged}, "down.* has rows of 35 bytes"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"MoeLayer: PE 1: {message}"):
            MoeLayer(world, **good | (bad if world.pe == 1 else {}))
    with pytest.raises(InvalidArgumentError, match="moe: PE 1: same_tokens is None"):
        moe(*inputs, same_tokens=[True, None][world.pe])
    with pytest.raises(MismatchError):
        moe(inputs[0] + world.pe, *inputs[1:], same_tokens=True)
    with pytest.raises(MismatchError):
        layer_of(world, [SLICED, None][world.pe])
    assert_same(moe(*inputs), before)


def test_the_timeline_has_the_names_of_layers(tmp_path: Path) -> None:
    names = ['layers.0 "é"', "loaded experts", "o_proj"]

    def body(world: Team) -> None:
        layer_of(world, name=names[0])(*tokens_of(0))
        loaded = MoeLayer.load(
            world, lambda expert: (GATE_UP[expert], DOWN[expert]), **SIZES, dtype="float32", name=names[1]
        )
        loaded(*tokens_of(0))
        symfuse.Linear(world, GATE_UP[0], name=names[2])(tokens_of(0)[0])

    run(2, body, trace=tmp_path / "job.json")
    events = json.dumps(json.loads((tmp_path / "job.json").read_text(encoding="utf-8")))
    assert [name for name in names if json.dumps(name)[1:-1] in events] == names
