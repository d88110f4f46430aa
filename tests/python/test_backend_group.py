"""The methods of the process group itself, and the handles that they return."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import symfuse

from .groups import ranks, values
from .jobs import PATIENCE

OPS = dist.ReduceOp
MINUTE = timedelta(minutes=1)


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def every_overload(rank):
    group, results = dist.group.WORLD, []

    def kept(tensors):
        results.append(tensors)
        return tensors

    def mine(seed=0, shape=(2,)):
        return kept(values(10 * seed + rank, *shape))

    def room(count):
        return kept([torch.zeros(2) for _ in range(count)])

    def parts():
        return list(values(rank, 3, 2))

    def at(root, make):
        return make() if rank == root else []

    def reduced_at(root):
        return mine() if rank == root else values(rank, 2)  # Gloo leaves partial sums on the other ranks.

    for call in (
        lambda: group.broadcast(mine(), 1),
        lambda: group.broadcast(tensor=mine(), root=2, timeout=MINUTE),
        lambda: group.broadcast([mine()]),
        lambda: group.broadcast([mine(), mine(1)], options(dist.BroadcastOptions, rootRank=1, rootTensor=1)),
        lambda: group.allreduce(mine()),
        lambda: group.allreduce(mine(shape=())),
        lambda: group.allreduce(mine(), OPS.MAX, MINUTE),
        lambda: group.allreduce(tensor=mine(), op=OPS.MIN),
        lambda: group.allreduce([mine()], OPS.PRODUCT),
        lambda: group.allreduce(tensors=[mine(), mine(1), mine(2)]),
        lambda: group.allreduce([mine(), mine(1)], opts=options(dist.AllreduceOptions, reduceOp=OPS.MAX)),
        lambda: group.allreduce([mine()], options(dist.AllreduceOptions, asyncOp=False)),
        lambda: group.allreduce([kept(mine().int()), kept(mine(1).int())], OPS.BXOR),
        lambda: group.allreduce(mine(shape=(2, 3) if rank else (3, 2))),
        lambda: group.allreduce(mine(shape=(1,) * 9 + (2,))),
        lambda: group.allreduce_coalesced([mine(), mine(1, (3,))]),
        lambda: group.reduce(reduced_at(1), 1),
        lambda: group.reduce(tensor=reduced_at(2), root=2, op=OPS.MAX, timeout=MINUTE),
        lambda: group.reduce([reduced_at(0)]),
        lambda: group.allgather(room(3), mine()),
        lambda: group.allgather(output_tensors=room(3), input_tensor=mine(), timeout=MINUTE),
        lambda: group.allgather(output_tensors=[room(3)], input_tensors=[mine()]),
        lambda: group.allgather([room(6), room(6)], [mine(), mine(1)]),
        lambda: group.allgather_coalesced([room(2) for _ in range(3)], [mine(), mine(1)]),
        lambda: group._allgather_base(mine(shape=(6, 3) if rank else (9, 2)), mine(1, (2, 3) if rank else (3, 2))),
        lambda: group.allgather_into_tensor_coalesced([mine(shape=(6,)), mine(shape=(6,))], [mine(1), mine(2)]),
        lambda: group.gather(at(1, lambda: room(3)), mine(), 1),
        lambda: group.gather(at(0, lambda: [room(3)]), [mine()]),
        lambda: group.scatter(mine(), at(2, parts), 2, MINUTE),
        lambda: group.scatter([mine()], at(0, lambda: [parts()])),
        lambda: group.reduce_scatter(mine(), parts()),
        lambda: group.reduce_scatter(output=mine(), input=parts(), op=OPS.MAX),
        lambda: group.reduce_scatter([mine()], [parts()]),
        lambda: group._reduce_scatter_base(mine(), mine(1, (6,))),
        lambda: group.alltoall_base(mine(shape=(3, 2)), mine(1, (6,)), [], []),
        lambda: group.alltoall_base(mine(shape=(3, 2)), mine(1, (6,)), [1, 1, 1], [2, 2, 2], MINUTE),
        lambda: group.barrier(),
        lambda: group.barrier(MINUTE),
        lambda: group.barrier(timeout=MINUTE),
    ):
        assert call().wait()
    return results


def test_every_overload_gives_what_gloo_gives():
    torch.testing.assert_close(ranks(3, every_overload), ranks(3, every_overload, "gloo"), rtol=0, atol=0)


def test_a_bad_argument_on_one_rank_is_named_on_all():
    def body(rank):
        group, x = dist.group.WORLD, torch.ones(2)
        for call, message in [
            (lambda: group.broadcast(x, 2), "the root is rank 2, which is out of range in a group of 2"),
            (lambda: group.broadcast([x], 1), r"a tensor is \[tensor.*expected a torch.Tensor"),
            (lambda: group.broadcast(x), "missing 1 required positional argument: 'root'"),
            (lambda: group.broadcast([x], options(dist.BroadcastOptions, rootTensor=1)), "the root tensor is 1"),
            (lambda: group.allreduce(x, "sum"), "op is 'sum', expected a ReduceOp"),
            (lambda: group.allreduce(x, timeout="soon"), "timeout is 'soon', expected a timedelta"),
            (lambda: group.allreduce([x, torch.ones(3)]), "one tensor has 2 elements and another 3"),
            (lambda: group.allreduce([x, x.double()]), "one tensor is torch.float32 and another is torch.float64"),
            (lambda: group.allreduce(x.expand(3, 2)), "expanded along axis 0"),
            (lambda: group.allreduce_coalesced(x), "expected a list"),
            (lambda: group.reduce([x, x]), "the list has 2 entries, expected 1"),
            (lambda: group.allgather([x], x), "the list has 1 entries, expected 2"),
            (lambda: group.gather([], x, -1), "the root is rank -1"),
            (lambda: group.reduce_scatter(x, [x, x[:1]], OPS.AVG), "has 2 elements, and this rank's part .* has 1"),
            (lambda: group.alltoall_base(x, x, [1, 2], []), r"output_split_sizes is \[1, 2\]"),
        ]:
            with pytest.raises(symfuse.InvalidArgumentError, match=f"PE 1: .*{message}"):
                (call() if rank == 1 else group.allreduce(x)).wait()
        group.allreduce(x).wait()
        assert x.tolist() == [2, 2]

    ranks(2, body)


def test_ranks_that_mean_different_things_all_get_an_error():
    def body(rank):
        group, x, bits = dist.group.WORLD, torch.ones(3), torch.ones(3, dtype=torch.uint8)
        one = torch.zeros(1)
        for usual, odd, message in [
            (lambda: dist.all_reduce(x), lambda: dist.all_reduce(x, OPS.AVG), r"\(SUM\), and rank 2 called .*\(AVG"),
            (lambda: dist.reduce(x, 0, OPS.AVG), lambda: dist.reduce(x, 0), r"\(AVG.*rank 2 called reduce\(SUM"),
            (
                lambda: group._reduce_scatter_base(one, x),
                lambda: group.reduce_scatter(one, [*x.split(1)], OPS.AVG),
                "SUM.*AVG",
            ),
            (lambda: dist.all_reduce(bits, OPS.BAND), lambda: dist.all_reduce(bits, OPS.BOR), "BAND.*BOR"),
            (lambda: dist.reduce(bits, 0, OPS.BOR), lambda: dist.reduce(bits, 1, OPS.BOR), "at rank 0.*at rank 1"),
            (lambda: dist.reduce(bits, 0, OPS.BOR), lambda: dist.all_reduce(bits, OPS.BOR), " reduce.* all_reduce"),
            (
                lambda: group._allgather_base(bits.repeat(3), bits),
                lambda: dist.all_reduce(bits, OPS.BXOR),
                "all_gather.*BXOR",
            ),
            (lambda: dist.all_reduce(bits, OPS.MAX), lambda: dist.all_reduce(bits.bool()), "MAX.*SUM.*torch.bool"),
            (
                lambda: group.allreduce_coalesced([x, x]),
                lambda: group.allreduce_coalesced([x, x, x]),
                "2 tensors.*3 tensors",
            ),
        ]:
            with pytest.raises(symfuse.MismatchError, match=message) as caught:
                if work := odd() if rank == 2 else usual():
                    work.wait()
            assert caught.value.pe == 2
            assert x.tolist() == bits.tolist() == [1, 1, 1]
        dist.all_reduce(x)
        assert x.tolist() == [3, 3, 3]

    ranks(3, body)


@pytest.mark.parametrize("size", [2, 3])
def test_an_average_of_large_numbers_is_finite(size):
    def body(rank):
        group = dist.group.WORLD
        for dtype, large in [
            (torch.float16, 60000.0),
            (torch.bfloat16, 1.5 * 2.0**127),
            (torch.float32, 1.5 * 2.0**127),
            (torch.float64, 1.5 * 2.0**1023),
        ]:
            x = torch.tensor([large, -large, 2.0**-24, rank], dtype=dtype)
            mean = [large, -large, 2.0**-24, (size - 1) / 2]
            group.allreduce(everywhere := x.clone(), OPS.AVG)
            group.reduce(at_root := x.clone(), 1, OPS.AVG)
            group.reduce_scatter(scattered := torch.empty_like(x), [x] * size, OPS.AVG).wait()
            assert everywhere.tolist() == scattered.tolist() == mean
            assert at_root.tolist() == (mean if rank == 1 else x.tolist())

    ranks(size, body)


def test_a_collectives_work_has_gloos_methods():
    def body(rank):
        work = dist.all_reduce(x := torch.ones(2), async_op=True)
        assert work.wait(MINUTE) and work.wait(timeout=MINUTE) and work.wait()
        assert work.is_completed() and work.is_success()
        if torch.__version__ >= "2.16":  # In 2.11, PyTorch's binding of it raises a TypeError on gloo too.
            assert work.exception() is None
        doubled = work.get_future().then(lambda future: 2 * future.value()[0])
        torch.testing.assert_close([work.result(), doubled.wait()], [[x], torch.full((2,), 4.0)])

    ranks(2, body)


def test_a_call_may_have_its_own_timeout():
    over = multiprocessing.Event()

    def body(rank):
        dist.group.WORLD.barrier(MINUTE).wait()
        if rank == 1:
            return over.wait(PATIENCE)
        with pytest.raises(symfuse.TimeoutError, match=r"timed out after 0\.1 s waiting for PE 1"):
            dist.group.WORLD.allreduce(torch.ones(1), timeout=timedelta(seconds=0.1)).wait()
        over.set()

    ranks(2, body)


def test_outputs_may_have_any_strides_or_come_from_a_functional_collective():
    def body(rank):
        dist.group.WORLD._allgather_base(gathered := torch.zeros(3, 4).T, values(rank, 3, 2).T).wait()
        assert gathered.equal(torch.cat([values(pe, 3, 2).T for pe in range(2)]))
        dist.all_reduce(total := functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD))
        assert total.tolist() == [4, 4]

    ranks(2, body)


def test_the_collectives_of_several_threads_take_turns():
    def total(_):
        dist.all_reduce(x := torch.ones(1), OPS.AVG)
        return x.item()

    def body(rank):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(total, range(60))) == [1] * 60

    ranks(2, body)


def test_a_group_splits():
    def body(rank):
        part = dist.group.WORLD.split_group([2, 0], group_name="ends")
        if rank == 1:
            return part
        part.broadcast(x := torch.tensor(rank), 0).wait()
        return part.group_name, part.rank(), part.size(), x.item()

    assert ranks(3, body) == [("ends", 1, 2, 2), None, ("ends", 0, 2, 2)]


def test_an_average_has_the_same_bits_on_a_rank_that_flushes_subnormals():
    def body(rank):
        x = torch.full((100_000,), 3e-38 if rank == 0 else 0.0)
        torch.set_flush_denormal(rank == 1)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert (torch.tensor(1, dtype=torch.int32).view(torch.float32) == 0) == (rank == 1)  # The setting stands.
        return x.view(torch.int32).unique().tolist()

    first, *others = ranks(3, body)
    assert others == [first, first]
    assert torch.tensor(first, dtype=torch.int32).view(torch.float32).tolist() == [pytest.approx(1e-38, 1e-5, 0)]


def test_a_bitwise_reduction_takes_one_element_of_any_stride():
    def body(rank):
        dist.all_reduce(x := torch.full((4, 4), 1 << rank)[:1, 0], dist.ReduceOp.BOR)
        return x.tolist()

    assert ranks(2, body) == [[3], [3]]
