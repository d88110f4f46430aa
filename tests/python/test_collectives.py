import os
import pickle
import signal

import numpy as np
import pytest
import torch

import symfuse

from .jobs import forked, on_pes, run
from .values import assert_same, both_kinds, make, plain

TYPES = ["float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64"]


def part(pe, *shape):
    return np.random.default_rng(pe).integers(1, 5, shape)


@both_kinds
@on_pes(3)
def test_reductions_return_the_kind_type_and_shape_of_their_input(world, kind):
    parts = np.stack([part(pe, 6, 2) for pe in range(3)])
    for dtype in TYPES:
        x = make(kind, parts[world.pe], dtype)
        for op, fold in {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max}.items():
            expected = make(kind, fold(parts, axis=0), dtype)
            assert_same(world.all_reduce(x, op=op), expected)
            assert_same(world.reduce_scatter(x, op=op), expected[2 * world.pe : 2 * world.pe + 2])
            result = world.reduce(x, 1, op=op)
            if world.pe == 1:
                assert_same(result, expected)
            else:
                assert result is None
        assert_same(x, make(kind, parts[world.pe], dtype))


@both_kinds
@on_pes(3)
def test_uneven_parts_are_counted_in_rows(world, kind):
    counts, me = [2, 0, 3], world.pe
    gathered = world.all_gather(make(kind, part(me, counts[me], 4)), counts=counts)
    assert_same(gathered, make(kind, np.concatenate([part(pe, counts[pe], 4) for pe in range(3)])))

    total = sum(part(pe, 5, 4) for pe in range(3))
    assert_same(
        world.reduce_scatter(make(kind, part(me, 5, 4)), counts=counts), make(kind, np.split(total, [2, 2])[me])
    )

    rows = np.array([[1, 0, 2], [3, 1, 0], [0, 0, 4]])
    sent = [np.split(part(pe, rows[pe].sum(), 2), rows[pe].cumsum()) for pe in range(3)]
    received = world.all_to_all(make(kind, np.concatenate(sent[me])), send_counts=rows[me], receive_counts=rows[:, me])
    assert_same(received, make(kind, np.concatenate([sent[pe][me] for pe in range(3)])))


@both_kinds
@on_pes(2)
def test_equal_parts_scalars_and_empty_arrays(world, kind):
    me = world.pe
    assert_same(world.all_gather(make(kind, me)), make(kind, [0, 1]))
    assert_same(world.all_reduce(make(kind, me + 1.0)), make(kind, 3.0))
    assert_same(world.all_to_all(make(kind, [10 * me, 10 * me + 1])), make(kind, [me, 10 + me]))
    assert world.all_gather(make(kind, np.zeros((0, 3)))).shape == (0, 3)
    x = make(kind, [me, me])
    assert world.broadcast(x, 1) is x
    assert_same(x, make(kind, [1, 1]))


@both_kinds
@on_pes(2)
def test_any_view_works_as_input_and_as_output(world, kind):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = rng.integers(1, 5, rng.integers(1, 5))
        order = tuple(rng.permutation(len(shape)).tolist())
        steps = rng.choice([1, 1, 2, -1] if kind == "numpy" else [1, 1, 2], len(shape)).tolist()
        cut = tuple(slice(None, None, step) for step in steps)
        expected = part(world.pe, *shape)
        whole = make(kind, expected)
        view = (whole.transpose(order) if kind == "numpy" else whole.permute(order))[cut]
        expected.transpose(order)[cut] = (part(0, *shape) + part(1, *shape)).transpose(order)[cut]
        assert_same(world.all_reduce(view), make(kind, expected.transpose(order)[cut]))
        assert world.all_reduce(view, out=view) is view
        assert_same(whole, make(kind, expected))


@on_pes(2)
def test_arrays_whose_memory_is_not_their_values(world):
    misaligned = np.frombuffer(bytes(1) + np.float32([1, 2]).tobytes(), np.float32, offset=1)
    for x in (
        np.array([1, 2], ">f4"),
        misaligned,
        np.array([(0, 1), (0, 2)], "u1, f4")["f1"],
        torch.tensor([-1j, -2j]).conj().imag,
    ):
        assert plain(world.all_reduce(x)).tolist() == [2, 4]
    assert world.all_reduce(torch.ones(1).expand(3)).tolist() == [2, 2, 2]


READ_ONLY = np.broadcast_to(np.zeros(4, np.float32), 4)
BAD_CALLS = [
    (lambda w, x: w.all_reduce([1, 2]), "x is a list, expected a NumPy array or a PyTorch tensor"),
    (lambda w, x: w.all_reduce(None), "x is None"),
    (lambda w, x: w.all_reduce(x, op="mean"), "op is 'mean', expected one of 'sum', 'product', 'min', 'max'"),
    (lambda w, x: w.all_reduce(x, opp="sum"), "unexpected keyword argument 'opp'"),
    (lambda w, x: w.all_reduce(x > 0), "x is bool"),
    (lambda w, x: w.all_reduce(x.astype(object)), "x is object"),
    (lambda w, x: w.all_reduce(x, out=READ_ONLY), "out is read-only"),
    (lambda w, x: w.all_reduce(x, out=torch.zeros(1).expand(4)), "out is expanded along axis 0"),
    (lambda w, x: w.all_reduce(x, out=x[:3]), "out has 3 elements, expected 4"),
    (lambda w, x: w.all_reduce(x.reshape(4, *[1] * 8)), "x has 9 axes, and the limit is 8"),
    (lambda w, x: w.all_reduce(torch.zeros(4, requires_grad=True)), "x requires a gradient"),
    (lambda w, x: w.all_reduce(torch.zeros(4, device="meta")), "on meta"),
    (lambda w, x: w.all_reduce(torch.zeros(4).to_sparse()), "sparse_coo"),
    (lambda w, x: w.all_reduce(torch.zeros(4, dtype=torch.complex64)), "x is torch.complex64"),
    (lambda w, x: w.all_gather(x, counts=[4]), r"counts is \[4\], expected 2 numbers"),
    (lambda w, x: w.all_gather(x, counts="ab"), "counts is 'ab', expected a sequence of integers"),
    (lambda w, x: w.reduce_scatter(x[:3]), "3 rows, which 2 PEs cannot share equally"),
    (lambda w, x: w.broadcast(x, 0.5), "root is 0.5, expected an integer"),
    (lambda w, x: w.broadcast(x, 2**40), "root is 1099511627776, expected an integer from"),
    (lambda w, x: w.alloc(-1), "shape is -1"),
    (lambda w, x: w.alloc(4, "float33"), "dtype is 'float33'"),
    (lambda w, x: w.alloc((2**40, 2**40)), "the number of elements is"),
    (lambda w, x: w.split("red"), "color is 'red'"),
    (lambda w, x: symfuse.matmul_all_reduce(team=w, a=x, b="é" * 999), "b is a str"),
    (lambda w, x: symfuse.MoeLayer(w, x, x, num_experts=2), r"the shape of down is \(4,\)"),
]


@on_pes(2)
def test_a_bad_argument_on_one_pe_raises_on_all_and_the_team_goes_on(world):
    x = np.ones(4, np.float32)
    for call, message in BAD_CALLS:
        with pytest.raises(symfuse.InvalidArgumentError, match=f"PE 1.*{message}") as caught:
            call(world, x) if world.pe == 1 else world.all_reduce(x)
        assert caught.value.pe == 1
        assert world.all_reduce(x).tolist() == [2] * 4


@on_pes(2)
def test_errors_have_their_kinds_and_survive_pickling(world):
    with pytest.raises(symfuse.MismatchError, match=r"fp32.*fp64") as caught:
        world.all_reduce(np.ones(2, [np.float32, np.float64][world.pe]))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.pe) == (symfuse.MismatchError, str(caught.value), 1)
    with pytest.raises(MemoryError):
        world.alloc(2**48)
    world.close()
    with pytest.raises(symfuse.ClosedError):
        world.all_reduce(np.ones(2))


@on_pes(3)
def test_split_makes_teams(world):
    part = world.split(None if world.pe == 1 else 7, -world.pe, timeout=30)
    if world.pe == 1:
        assert part is None
        return
    assert (part.size, part.job_pe(0), part.timeout) == (2, 2, 30)
    assert part.all_gather(np.array(world.pe)).tolist() == [2, 0]


def test_a_dead_pe_is_named():
    def body(world):
        if world.pe == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(symfuse.PeerLostError) as caught:
            world.barrier()
        return caught.value.pe

    assert run(2, body, close=False) == [1, None]


def test_a_silent_pe_is_named_at_the_deadline():
    def body(world):
        flag = world.alloc(1, "int64")
        world.timeout = 0.2
        with pytest.raises(TimeoutError, match="waiting for PE 1"):
            world.barrier() if world.pe == 0 else world.wait_until(flag, "==", 1)
        return True

    assert run(2, body, close=False) == [True, True]


def test_an_exception_that_leaves_a_with_block_aborts_the_job():
    def body(world):
        try:
            with world:
                world.barrier() if world.pe == 0 else 1 / 0
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    first, second = run(2, body, close=False)
    assert first == "AbortedError: PE 1 aborted the job: ZeroDivisionError: division by zero"
    assert second == "ZeroDivisionError: division by zero"


@on_pes(2)
def test_shapes_that_differ_are_a_mismatch_though_the_sizes_agree(world):
    calls = [
        world.all_gather,
        world.all_reduce,
        world.all_to_all,
        world.reduce_scatter,
        lambda x: world.reduce(x, 0),
        lambda x: world.broadcast(x, 0),
        lambda x: world.alloc(x.shape),
    ]
    for call in calls:
        for shapes in [(6, 2), (2, 6)], [(2, 2, 3), (2, 3, 2)], [(12,), (12, 1)]:
            with pytest.raises(symfuse.MismatchError, match="row_shape"):
                call(np.ones(shapes[world.pe]))
    with pytest.raises(symfuse.MismatchError, match=r"row_shape=\[2\].*row_shape=\[3\]"):
        world.all_gather(np.ones([(3, 2), (2, 3)][world.pe]))
    assert world.all_gather(np.ones((1 + world.pe, 3)), counts=[1, 2]).shape == (3, 3)


@on_pes(2)
def test_flushing_denormals_on_one_pe_changes_no_bit(world):
    units = [torch.ones(count, dtype=torch.int32) for count in (4, 1 << 18)]  # The smallest float, by its bits.
    assert torch.set_flush_denormal(world.pe == 1)
    for unit in units:
        for call in world.all_reduce, world.reduce_scatter:
            assert call(unit.view(torch.float32)).view(torch.int32).unique().tolist() == [2]


@on_pes(2)
def test_a_forked_child_cannot_speak_for_its_parent(world):
    def child(_):
        with pytest.raises(symfuse.ClosedError, match="forked from PE 0"):
            world.all_reduce(np.array([100]))
        with symfuse.init(pes=1) as own:
            return own.all_reduce(np.array([100])).item()

    if world.pe == 0:
        assert forked(1, child) == [100]
    assert world.all_reduce(np.array([1])).item() == 2
