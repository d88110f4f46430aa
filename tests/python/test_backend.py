import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import symfuse
import symfuse.torch

from .groups import ranks, single, values
from .jobs import forked


def all_collectives(rank):
    results = {}
    ops = dist.ReduceOp
    for op in (ops.SUM, ops.PRODUCT, ops.MIN, ops.MAX):
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
            dist.all_reduce(results.setdefault(f"all_reduce {op} {dtype}", values(rank, 4, 3, dtype=dtype)), op)
    for op in (ops.BAND, ops.BOR, ops.BXOR):
        dist.all_reduce(results.setdefault(f"all_reduce {op}", values(rank, 5, dtype=torch.int32)), op)
    dist.all_reduce(results.setdefault("any", values(rank, 9) > 3), ops.MAX)
    dist.all_reduce(results.setdefault("complex", values(rank, 3) * (1 + 2j)))
    dist.all_reduce(results.setdefault("transposed", values(rank, 2, 3).T))
    work = dist.all_reduce(values(rank, 3), async_op=True)
    results["future"] = work.get_future().wait()
    assert work.wait() and work.is_completed()

    dist.reduce(reduced := values(rank, 3), 1)
    results["reduce"] = reduced if rank == 1 else None
    dist.broadcast(results.setdefault("parameter", torch.nn.Parameter(values(rank, 3))), 2)
    dist.broadcast(results.setdefault("booleans", values(rank, 9) > 2), 1)
    dist.all_gather(results.setdefault("all_gather", [torch.empty(2, 2) for _ in range(3)]), values(rank, 2, 2))
    single(dist, "all_gather")(results.setdefault("all_gather_single", torch.empty(6, 2)), values(rank, 2, 2))
    single(dist, "reduce_scatter")(results.setdefault("reduce_scatter_single", torch.empty(2)), values(rank, 6))
    dist.all_to_all_single(results.setdefault("all_to_all_single", torch.empty(3, 2)), values(rank, 3, 2))
    results["uneven all_to_all"] = torch.empty(3 * rank, 2)
    dist.all_to_all_single(results["uneven all_to_all"], values(rank, 3, 2), [rank] * 3, [0, 1, 2])
    dist.gather(values(rank, 2), results.setdefault("gather", list(torch.empty(3, 2)) if rank == 1 else None), 1)
    dist.scatter(results.setdefault("scatter", torch.empty(2)), list(values(7, 3, 2)) if rank == 2 else None, 2)
    dist.barrier()

    objects = [None] * 3
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * pe} for pe in range(3)]
    return results


def test_collectives_give_what_gloo_gives():
    torch.testing.assert_close(ranks(3, all_collectives), ranks(3, all_collectives, "gloo"), rtol=0, atol=0)


def test_uneven_lists_and_the_average():
    def body(rank):
        dist.all_gather(gathered := [torch.empty(pe, 2) for pe in range(3)], values(rank, rank, 2))
        torch.testing.assert_close(gathered, [values(pe, pe, 2) for pe in range(3)])
        dist.reduce_scatter(mine := torch.empty(rank), [values(rank, pe) for pe in range(3)], dist.ReduceOp.AVG)
        torch.testing.assert_close(mine, sum(values(pe, rank) for pe in range(3)) / 3)
        received = [torch.empty(pe + rank) for pe in range(3)]
        dist.all_to_all(received, [values(3 * rank + pe, rank + pe) for pe in range(3)])
        torch.testing.assert_close(received, [values(3 * pe + rank, pe + rank) for pe in range(3)])

    ranks(3, body)


def test_subgroups_meshes_and_functional_collectives():
    def body(rank):
        group = dist.new_group([1, 3])
        if rank in (1, 3):
            dist.broadcast(x := torch.tensor([rank]), 3, group)
            assert x.item() == 3

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("row", "column"))
        x = torch.tensor([rank, 10.0 * rank])
        first = rank - rank % 2
        assert functional.all_reduce(x, "sum", mesh["column"]).tolist() == [2 * first + 1, 20 * first + 10]
        assert single(functional, "all_gather")(x[:1], 0, mesh["row"]).tolist() == [rank % 2, rank % 2 + 2]
        assert single(functional, "reduce_scatter")(x, "max", 0, mesh["column"]).item() == (first + 1) * 10 ** (
            rank % 2
        )
        swapped = functional.all_to_all_single(x, None, None, mesh["column"])
        assert swapped.tolist() == [pe * 10 ** (rank % 2) for pe in (first, first + 1)]

        a, b = values(0, 5, 6), values(1, 6, 3)
        product = distribute_tensor(a, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(b, mesh, [Replicate(), Shard(0)])
        torch.testing.assert_close(product.full_tensor(), a @ b)

    ranks(4, body)


def test_distributed_data_parallel_trains_to_the_same_weights_as_on_gloo():
    def train(rank):
        torch.manual_seed(rank)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh())
        model = torch.nn.parallel.DistributedDataParallel(model.append(torch.nn.Linear(16, 1)), bucket_cap_mb=1e-4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        losses = []
        for _ in range(30):
            x = torch.randn(32, 8)
            loss = (model(x) - x.mean(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 4
        return dict(model.named_parameters())

    ours = ranks(3, train)
    torch.testing.assert_close(ours, ranks(3, train, "gloo"), rtol=0, atol=1e-6)
    torch.testing.assert_close(ours[0], ours[2], rtol=0, atol=0)


def test_what_it_lacks_says_so():
    def body(rank):
        x = torch.ones(2)
        for tensor, op, message in [
            (x.to_sparse(), dist.ReduceOp.SUM, "takes dense CPU tensors"),
            (x, dist.ReduceOp.BOR, "has no BOR of torch.float32"),
            (x.long(), dist.ReduceOp.AVG, "has no AVG of torch.int64"),
        ]:
            with pytest.raises(symfuse.InvalidArgumentError, match=f"PE 1: the symfuse backend {message}"):
                dist.all_reduce(tensor, op) if rank == 1 else dist.all_reduce(x)
        with pytest.raises(symfuse.MismatchError):
            dist.all_reduce(torch.ones(1 + rank))
        dist.all_reduce(x)
        assert x.tolist() == [2, 2]

    ranks(2, body)


def test_a_dead_rank_is_named(tmp_path):
    def member(rank):
        dist.init_process_group("symfuse", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(symfuse.PeerLostError) as caught:
            dist.all_reduce(torch.ones(1))
        return caught.value.pe

    assert forked(2, member) == [1, None]


@pytest.mark.parametrize("backend", ["gloo", "symfuse"])
def test_init_takes_its_pes_from_a_process_group(backend):
    def body(rank):
        group = dist.new_group([0, 2])
        with symfuse.init() as world:
            assert world.all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]
        if rank == 1:
            with pytest.raises(symfuse.InvalidArgumentError, match="that this process is in"):
                symfuse.init(group=group)
            return
        for _ in range(2):
            with symfuse.init(group=group) as pair:
                assert pair.all_gather(torch.tensor(rank)).tolist() == [0, 2]

    ranks(3, body, backend)
