import numpy as np
import pytest
import torch

import symfuse

from .jobs import on_pes, run
from .values import assert_near, assert_same, batch, both_kinds, experts, make, moe_reference, normal, plain

TOLERANCES = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 1.5e-2}


def layer_of(world, gate_up, down, **options):
    mine = symfuse.local_experts(world, len(down), placement=options.get("placement"))
    return symfuse.MoeLayer(world, gate_up[mine], down[mine], num_experts=len(down), **options)


@both_kinds
@on_pes(2)
def test_the_layer_matches_its_definition_in_each_type_with_batch_axes(world, kind):
    x, ids, weights = batch(world.pe, 2 + world.pe, 4)
    for dtype, tolerance in TOLERANCES.items():
        gate_up, down, tokens = (make(kind, values, dtype) for values in (*experts(), x))
        expected = moe_reference(gate_up, down, tokens, ids, weights)
        for quantize in (None, "int8"):
            y = layer_of(world, gate_up, down, quantize=quantize)(tokens, make(kind, ids), make(kind, weights))
            assert (type(y), y.dtype) == (type(tokens), tokens.dtype)
            assert_near(y, expected, 4e-2 if quantize else tolerance)


def test_the_bits_depend_on_neither_pes_nor_placement_nor_strides():
    x, ids, weights = batch(0, 3, 4)

    def spread(array):
        return np.repeat(np.asfortranarray(array), 2, axis=-1)[..., ::2].swapaxes(0, 1).copy("F").swapaxes(0, 1)

    def awkward(world):
        placement = symfuse.Placement.from_owners([2, 0, 2, 2, 0])
        moe = layer_of(world, *map(spread, experts()), placement=placement)
        out = spread(np.zeros_like(x))
        assert moe(spread(x), spread(ids), spread(weights), out=out) is out
        return out

    (alone,) = run(1, lambda world: layer_of(world, *experts())(x, ids, weights))
    for y in run(3, awkward):
        assert_same(y, alone)


@on_pes(2)
def test_int8_weights_statistics_and_capacity(world):
    rng = np.random.default_rng(0)
    stacks = [rng.integers(-128, 128, stack.shape, np.int8) for stack in experts()]
    scales = [rng.uniform(1e-3, 3e-3, stack.shape[:2]).astype(np.float32) for stack in stacks]
    mine = symfuse.local_experts(world, 5)
    assert mine == [[0, 1, 2], [3, 4]][world.pe]
    with pytest.raises(symfuse.InvalidArgumentError, match="dtype must give"):
        layer_of(world, *stacks)
    matrices = (symfuse.Weight(stack[mine], scales=scale[mine]) for stack, scale in zip(stacks, scales, strict=True))
    moe = symfuse.MoeLayer(world, *matrices, num_experts=5, dtype=np.float32)
    assert moe.stats is None
    assert moe.weight_bytes >= sum(stack[mine].nbytes for stack in stacks)

    x, ids, weights = normal(3, 4, 24), np.tile([0, 4], (4, 1)), np.ones((4, 2), np.float32)
    floats = [stack * scale[..., None] for stack, scale in zip(stacks, scales, strict=True)]
    assert_near(moe(x, ids, weights), moe_reference(*floats, x, ids, weights), TOLERANCES["float32"])
    assert moe.stats.rows_per_expert == [[8, 0, 0, 0, 0], [0, 0, 0, 0, 8]][world.pe]
    moe(x, ids, weights, capacity=5)
    assert moe.stats.dropped_slots == [0, 6][world.pe]
    assert moe(x[:0], ids[:0], weights[:0]).shape == (0, 24)


@on_pes(2)
def test_weights_may_be_parameters_but_no_input_loses_its_gradient(world):
    moe = layer_of(world, *(torch.nn.Parameter(torch.from_numpy(stack)) for stack in experts()))
    x, ids, weights = map(torch.from_numpy, batch(0, 4))
    linear = torch.nn.Linear(24, 3)
    assert not symfuse.matmul_all_reduce(world, x, linear.weight.T).requires_grad
    learned, gates = x.clone().requires_grad_(), weights.clone().requires_grad_()
    for name, call in [
        ("x", lambda: moe(learned, ids, weights)),
        ("expert_weights", lambda: moe(x, ids, gates)),
        ("out", lambda: moe(x, ids, weights, out=learned)),
        ("a", lambda: symfuse.matmul_reduce_scatter(world, learned, linear.weight.T)),
        ("b", lambda: symfuse.all_gather_matmul(world, x, 2 * linear.weight.T)),
        ("x", lambda: symfuse.topk(learned, 2)),
        ("logits", lambda: symfuse.route(learned, 2)),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match=rf"\b{name} requires a gradient"):
            call()
        with torch.no_grad():
            call()


@on_pes(2)
def test_bad_routing_is_named_on_every_pe(world):
    moe = layer_of(world, *experts())
    x, ids, weights = batch(0, 2, 3)
    for bad, message in [
        ((x, ids + 6, weights), "token 0: expert id"),
        ((x, ids.swapaxes(0, 1), weights), "expected the same batch axes"),
        ((x.astype(np.float64), ids, weights), "x is fp64, expected fp32"),
        ((x, ids.tolist(), weights), "expert_ids is a list"),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match=f"moe: PE 1.*{message}"):
            moe(*(bad if world.pe == 1 else (x, ids, weights)))


@both_kinds
@on_pes(3)
def test_dispatch_and_combine_carry_tokens_to_ones_own_experts(world, kind):
    dispatcher = symfuse.Dispatcher(world, num_experts=5, hidden_size=24, dtype="float32")
    x, ids, weights = batch(world.pe, 2, world.pe)
    tokens, offsets = dispatcher.dispatch(make(kind, x), make(kind, ids))
    for index, expert in enumerate(symfuse.local_experts(world, 5)):
        tokens[offsets[index] : offsets[index + 1]] *= expert + 1
    y = dispatcher.combine(tokens, make(kind, weights))
    assert type(y) is type(tokens) is type(offsets)
    assert_near(y, x * (weights * (ids + 1)).sum(-1, keepdims=True), 1e-6)

    kept = plain(tokens)
    dispatcher.dispatch(*(make(kind, values) for values in batch(9, 5000)[:2]), capacity=1)
    assert dispatcher.dropped_slots > 0
    np.testing.assert_array_equal(plain(tokens), kept)


@both_kinds
@on_pes(3)
def test_the_fused_matmuls(world, kind):
    all_a, all_b = [normal(pe, 2, 4, 7) for pe in range(3)], [normal(9 + pe, 5, 7).T for pe in range(3)]
    total = sum(plain(a) @ b for a, b in zip(all_a, all_b, strict=True))
    a, b = make(kind, all_a[world.pe]), make(kind, all_b[world.pe].T).T
    assert symfuse.scattered_rows(world, 8) == [range(3), range(3, 6), range(6, 8)][world.pe]
    for operand in (b, symfuse.PackedMatrix(world, b)):
        assert_near(symfuse.matmul_all_reduce(world, a, operand), total, 1e-6)
        assert_near(symfuse.matmul_all_reduce(world, a.swapaxes(0, 1), operand), total.swapaxes(0, 1), 1e-6)
        mine = symfuse.matmul_reduce_scatter(world, a, operand, dtype="bfloat16")
        assert mine.dtype == make(kind, 0, "bfloat16").dtype
        assert_near(mine, total.reshape(8, 5)[symfuse.scattered_rows(world, 8)], 4e-3)

        counts = [1, 0, 2]
        stacked = np.concatenate([each[:count] for each, count in zip(all_a, counts, strict=True)])
        gathered = make(kind, np.zeros_like(stacked))
        product = symfuse.all_gather_matmul(world, a[: counts[world.pe]], operand, counts=counts, gathered=gathered)
        assert_near(product, plain(stacked) @ all_b[world.pe], 1e-6)
        assert_same(gathered, make(kind, stacked))
    assert symfuse.matmul_reduce_scatter(world, a[0, :1], b).shape == (int(world.pe == 0), 5)


@on_pes(2)
def test_int8_products_are_exact(world):
    a, b = torch.full((3, 100), -128, dtype=torch.int8), torch.full((100, 2), 127, dtype=torch.int8)
    product = symfuse.matmul_all_reduce(world, a, b, a_scales=torch.tensor([1.0, 2, 4]), b_scales=torch.ones(2) / 2)
    assert_same(product, torch.tensor([[1.0, 1], [2, 2], [4, 4]]) * -128 * 127 * 100)
    packed = symfuse.PackedMatrix(world, symfuse.Weight(b.T, scales=torch.ones(2) / 2))
    assert_same(symfuse.matmul_all_reduce(world, a, packed, a_scales=torch.tensor([1.0, 2, 4])), product)
    assert packed.weight_bytes >= b.nbytes


@both_kinds
def test_topk_is_the_start_of_a_stable_sort(kind):
    rng = np.random.default_rng(0)
    for _ in range(60):
        scores = rng.integers(-9, 9, rng.integers(1, 40, rng.integers(1, 4))).T
        k, largest = int(rng.integers(scores.shape[-1] + 1)), rng.random() < 0.5
        dtype = str(rng.choice(list(TOLERANCES)))
        order = np.argsort(-scores if largest else scores, kind="stable")[..., :k]
        values, indices = symfuse.topk(make(kind, scores, dtype), k, largest=largest)
        assert_same(indices, make(kind, order))
        assert_same(values, make(kind, np.take_along_axis(scores, order, -1), dtype))
    labels = make(kind, [7, 8, 9], "int32")
    assert_same(symfuse.topk(make(kind, [1, 3, 2], "float32"), 2, labels=labels)[1], labels[1:])


def test_topk_names_a_bad_k():
    for k, message in [(4, "k is 4, expected 0 to 3"), (-1, "k is -1"), (1.5, "k is 1.5, expected an integer")]:
        with pytest.raises(ValueError, match=message):
            symfuse.topk(np.zeros(3, np.float32), k)


def test_route_matches_the_gates_in_pytorch():
    logits, bias = torch.from_numpy(normal(0, 3, 5, 16)), torch.from_numpy(normal(1, 16)) / 4
    weights, ids = logits.softmax(-1).topk(3)
    torch.testing.assert_close(symfuse.route(logits, 3), (ids, weights))

    scores = logits.sigmoid()
    grouped = (scores + bias).unflatten(-1, (4, 4))
    worst = grouped.topk(2).values.sum(-1).topk(2, largest=False).indices
    ids = grouped.scatter(-2, worst[..., None].expand(3, 5, 2, 4), -torch.inf).flatten(-2).topk(3).indices
    weights = scores.gather(-1, ids)
    options = {"scoring": "sigmoid", "bias": bias, "groups": 4, "keep_groups": 2, "renormalize": True, "scale": 2.5}
    torch.testing.assert_close(symfuse.route(logits, 3, **options), (ids, 2.5 * weights / weights.sum(-1, True)))
