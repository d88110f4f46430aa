"""An output that overlaps another argument gets the right result, or a refusal."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import symfuse
from symfuse import InvalidArgumentError

from .jobs import on_pes, run
from .values import normal


def refused(names):
    return pytest.raises(InvalidArgumentError, match=f"{names} share memory")


def random_view(rng, memory, shape):
    """A matrix somewhere in `memory`, in either order, with gaps, and perhaps backwards."""
    inner, gap = rng.integers(1, 4), rng.integers(0, 9)
    turned = rng.random() < 0.5
    strides = (inner * shape[not turned] + gap, inner)[:: -1 if turned else 1]
    view = as_strided(memory[rng.integers(0, 40) :], shape, [memory.itemsize * stride for stride in strides])
    return view[:: rng.choice([1, -1]), :: rng.choice([1, -1])]


@on_pes(1)
def test_exactly_those_views_are_refused_that_share_memory(world):
    rng = np.random.default_rng(0)
    interleaved = refusals = 0
    for _ in range(3000):
        memory = rng.integers(-8, 8, 200).astype(np.float32)
        rows, depth, columns = rng.integers(1, 5, 3)
        a, out = random_view(rng, memory, (rows, depth)), random_view(rng, memory, (rows, columns))
        b = rng.integers(-8, 8, (depth, columns)).astype(np.float32)
        if np.shares_memory(a, out):
            with refused("out and a"):
                symfuse.matmul_all_reduce(world, a, b, out=out)
            refusals += 1
        else:
            expected = a @ b
            assert (symfuse.matmul_all_reduce(world, a, b, out=out) == expected).all()
            interleaved += np.may_share_memory(a, out)
    assert min(interleaved, refusals) > 300


@pytest.mark.parametrize("transport", ["shm", "tls"])
def test_the_matmuls_refuse_on_every_pe_and_write_nothing(transport):
    def body(world):
        memory = normal(world.pe, 17, 8)
        before, apart = memory.copy(), np.zeros((16, 8), np.float32)
        a, b = memory[:8], memory[9:]
        for names, call, options in [
            ("out and a", symfuse.matmul_all_reduce, {"out": a}),
            ("out and a", symfuse.matmul_all_reduce, {"out": memory[1:9]}),
            ("out and b", symfuse.matmul_reduce_scatter, {"out": memory[8:12]}),
            ("out and a", symfuse.all_gather_matmul, {"out": memory[:16]}),
            ("gathered and a", symfuse.all_gather_matmul, {"gathered": memory[:16]}),
            ("out and gathered", symfuse.all_gather_matmul, {"out": apart, "gathered": apart}),
        ]:
            with refused(f"PE 1: {names}"):
                call(world, a, b, **(options if world.pe == 1 else {}))
        codes = np.ones((8, 8), np.int8)
        for name in ("a_scales", "b_scales"):
            with refused(f"out and {name}"):
                symfuse.matmul_all_reduce(
                    world, codes, codes, out=a, **{"a_scales": b[0], "b_scales": b[1], name: a[3]}
                )
        assert (memory == before).all()

    run(2, body, transport=transport)


@on_pes(2)
def test_the_layers_refuse_an_output_over_their_routing(world):
    x, out = normal(0, 4, 8), np.zeros((4, 8), np.float32)
    ids, weights = np.zeros((4, 2), np.int32), np.ones((4, 2), np.float32)
    moe = symfuse.MoeLayer(world, normal(1, 1, 16, 8), normal(2, 1, 8, 8), num_experts=2)
    with refused("out and expert_weights"):
        moe(x, ids, out[:, 6:], out=out)
    with refused("out and expert_ids"):
        moe(x, out.view(np.int32)[:, :2], weights, out=out)

    dispatcher = symfuse.Dispatcher(world, num_experts=2, hidden_size=8, dtype="float32")
    rows, _ = dispatcher.dispatch(x, ids + np.int32(world.pe))
    with refused("out and results"):
        dispatcher.combine(rows, weights, out=rows)
    with refused("out and expert_weights"):
        dispatcher.combine(rows, out[:, 6:], out=out)

    out.view(np.int64)[1, :2] = 0, 4
    with refused("out and expert_offsets"):
        symfuse.GroupedMatmul(world, normal(3, 1, 8, 8))(x, out.view(np.int64)[1, :2], out=out)


@on_pes(1)
def test_a_transfer_within_one_array(world):
    array = world.alloc(1 << 20, "int32")
    array[:] = counted = np.arange(len(array))
    for transfer in (world.put_async, world.get_async):
        with refused("the source and the destination"):
            transfer(array[1:], array[:-1], 0)
        transfer(array, array, 0)
    world.quiet()
    world.put(array[1:], array[:-1], 0)
    world.quiet()
    assert (array[1:] == counted[:-1]).all()
    array[:8] = counted[:8]
    world.put(array[2:8:2], array[1:4], 0)
    world.quiet()
    assert array[:8].tolist() == [0, 1, 1, 3, 2, 5, 3, 7]
