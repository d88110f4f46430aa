"""Collectives that run in the background. Where gloo defines the behaviour, the same body runs on both backends."""

import multiprocessing
import os
import random
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import symfuse
from symfuse.torch import _queue

from .groups import assert_same_as_on_gloo, eventually, ranks, single, transports, values
from .jobs import PATIENCE, script, under_launcher

OPS = dist.ReduceOp
MOMENT = timedelta(seconds=0.1)


def start_every_collective(rank):
    """The handles, and the tensors that hold the results once those have ended."""
    results = []

    def kept(tensors):
        results.append(tensors)
        return tensors

    def mine(*shape):
        return values(len(results) + 100 * rank, *shape)

    def room():
        return kept([torch.zeros(2), torch.zeros(2)])

    later = {"async_op": True}
    works = [
        dist.all_reduce(kept(mine(3)), **later),
        dist.all_reduce(kept(mine(300, 500).T), OPS.MAX, **later),
        dist.all_reduce(kept(mine(3).int()), OPS.BXOR, **later),
        dist.all_reduce(kept(mine(3) * 1j), **later),
        dist.reduce(kept(mine(3)) if rank else mine(3), 1, **later),
        dist.broadcast(kept(mine(9) > 2), 1, **later),
        dist.broadcast(kept(torch.nn.Parameter(mine(2))), 0, **later),
        dist.all_gather(room(), mine(2), **later),
        single(dist, "all_gather")(kept(torch.zeros(4)), mine(2), **later),
        dist.reduce_scatter(kept(torch.zeros(2)), list(mine(2, 2)), **later),
        single(dist, "reduce_scatter")(kept(torch.zeros(2)), mine(4), **later),
        dist.all_to_all_single(kept(torch.zeros(2 + 2 * rank)), mine(3), [1 + rank] * 2, [1, 2], **later),
        dist.gather(mine(2), None if rank else room(), 0, **later),
        dist.scatter(kept(torch.zeros(2)), list(mine(2, 2)) if rank else None, 1, **later),
        dist.group.WORLD.allreduce_coalesced(kept([mine(2), mine(3)])),
        dist.group.WORLD.allreduce(kept(mine(2))),
        dist.barrier(**later),
    ]
    return works, results


@transports
def test_every_collective_returns_before_its_peer_arrives(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)

    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        works, results = start_every_collective(rank)
        if rank == 0:
            assert not works[0].is_completed() and not works[-1].is_completed()
            dist.send(torch.ones(1), 1)
        assert all(work.wait() for work in reversed(works)) and works[0].is_completed()
        return results

    assert_same_as_on_gloo(body)


def test_two_groups_are_called_in_opposite_orders():
    def body(rank):
        calls = [(dist.new_group(), values(10 * number + rank, 3)) for number in range(2)]
        works = [dist.all_reduce(x, group=group, async_op=True) for group, x in calls[:: -1 if rank else 1]]
        assert all(work.wait() for work in works)
        totals = [functional.all_reduce(x, "sum", group) for group, x in calls[:: -1 if rank else 1]]
        return [x for _, x in calls], [total.wait() for total in totals]

    assert_same_as_on_gloo(body)


def test_a_collective_ends_without_a_wait_or_a_handle():
    def body(rank):
        x = values(rank, 4, 3).T
        if rank == 0:
            dist.all_reduce(x, async_op=True)
            eventually(lambda: x.equal(values(0, 4, 3).T + values(1, 4, 3).T))
            dist.send(torch.ones(1), 1)
        else:
            dist.all_reduce(x)
            dist.recv(torch.empty(1), 0)
        return x

    assert_same_as_on_gloo(body)


@transports
def test_calls_keep_their_order_whichever_ranks_block(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)

    def body(rank):
        choices, x, futures = random.Random(rank), torch.zeros(1, dtype=torch.int64), []
        steps = [torch.full((1 + step % 5 * 9000,), step + rank) for step in range(150)]
        for step in steps:
            if (work := dist.all_reduce(step, async_op=choices.random() < 0.8)) and choices.random() < 0.5:
                futures.append(work.get_future().then(lambda future: future.value()[0].sum()))
        x += rank
        for _ in range(20):  # Each reads what the one before it has written.
            dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert x == 3**20 and [step.unique().item() for step in steps] == [3 * step + 3 for step in range(150)]
        assert all(total > 0 for total in torch.futures.wait_all(futures))

    ranks(3, body)


def test_a_blocking_call_with_nothing_ahead_of_it_starts_no_thread():
    def body(rank):
        dist.all_reduce(x := torch.ones(2))
        dist.barrier()
        (dist.recv if rank else dist.send)(x, 1 - rank)
        return threading.active_count()

    assert ranks(2, body) == [1, 1]


def test_the_caller_may_reuse_its_lists_and_options():
    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        options, listed, tensors, works = dist.BroadcastOptions(), [None], [values(rank, 2), values(rank, 3)], []
        for root in range(2):
            options.rootRank, listed[0] = root, tensors[root]
            works.append(dist.group.WORLD.broadcast(listed, options))
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert all(work.wait() for work in works)
        assert works[0].result()[0] is tensors[0] and works[1].get_future().value()[0] is tensors[1]
        return tensors

    assert_same_as_on_gloo(body)


def test_a_callback_may_wait_for_another_collective():
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0] + rank, async_op=True).get_future().wait()[0]

        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(values(rank, 3), async_op=True)
        chain = work.get_future().then(again)
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert work.wait() and chain.done()
        return chain.value()

    assert_same_as_on_gloo(body)


@pytest.mark.parametrize("backend", ["gloo", "symfuse"])
def test_a_wait_that_times_out_may_be_repeated(backend):
    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(MOMENT)
            dist.group.WORLD.set_timeout(timedelta(minutes=1))
            dist.send(torch.ones(1), 1)
        assert work.wait(timedelta(minutes=1)) and x == 2

    ranks(2, body, backend)


@pytest.mark.parametrize("backend", ["gloo", "symfuse"])
def test_a_dead_peer_fails_the_work_its_future_and_the_calls_behind_it(backend):
    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
        chained = works[0].get_future().then(lambda future: future.value())
        total = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        dist.isend(torch.ones(1), 1).wait()
        for wait in (works[0].wait, chained.wait, works[1].wait, lambda: works[1].get_future().wait(), total.wait):
            with pytest.raises(RuntimeError, match="PE 1 died" if backend == "symfuse" else None):
                wait()
        if backend == "symfuse":
            assert works[2].is_completed() and not works[2].is_success() and works[2].exception().pe == 1
            assert works[2].get_future_result().wait() == 2  # WorkResult.COMM_ERROR

    ranks(2, body, backend, dying=[1])


def test_bad_and_unequal_calls_fail_in_their_turn_and_leave_the_group_usable():
    def body(rank):
        good = torch.ones(2)
        bad = dist.all_reduce(good.to_sparse() if rank else good, async_op=True)
        unequal = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        last = dist.all_reduce(good, async_op=True)
        with pytest.raises(symfuse.InvalidArgumentError, match=r"PE 1: .*takes dense CPU tensors"):
            bad.wait()
        with pytest.raises(RuntimeError, match="PEs disagree"):
            unequal.get_future().wait()
        del bad, unequal
        assert last.wait() and good.tolist() == [2, 2]
        dist.barrier()

    ranks(2, body)


def test_an_error_that_no_handle_is_left_to_raise_fails_the_group():
    def body(rank):
        dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(symfuse.AbortedError, match=r"nobody waited for a call that failed: .*PEs disagree"):
            dist.barrier()

    ranks(2, body)


def test_ctrl_c_in_a_wait_fails_the_group():
    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work = dist.barrier(async_op=True)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                work.wait()
        with pytest.raises(symfuse.AbortedError, match="barrier: interrupted"):
            dist.recv(torch.ones(1), 1 - rank)

    ranks(2, body)


class Meeting(torch.autograd.Function):
    """Rank 0 sends at the end of its backward pass, and rank 1 receives at the start of its own."""

    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
        return gradient


def test_data_parallel_gradients_are_reduced_beside_the_backward_pass():
    def body(rank):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        model = DistributedDataParallel(layers, bucket_cap_mb=1e-5)
        for step in range(3):
            x = values(step + 10 * rank, 2, 4).requires_grad_()
            (Meeting.apply(model(x)) if rank else model(Meeting.apply(x))).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same_as_on_gloo(body)


def test_a_dead_peer_is_named_in_a_data_parallel_backward_pass():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="PE 1 died"):
            loss.backward()

    ranks(2, body, dying=[1])


def test_a_rank_that_leaves_finishes_its_collectives_for_a_slower_one():
    leaving = multiprocessing.Event()

    def body(rank):
        if rank == 1:
            assert leaving.wait(PATIENCE)
            time.sleep(0.2)
        works = [dist.all_reduce(x, async_op=True) for x in (torch.ones(1), torch.ones(100_000))]
        leaving.set()
        dist.destroy_process_group()
        assert all(work.is_completed() and work.wait() and work.result()[0].eq(2).all() for work in works)
        assert threading.active_count() == 1

    ranks(2, body)


def test_a_rank_that_leaves_does_not_wait_long_for_a_peer_that_never_comes(monkeypatch):
    monkeypatch.setattr(_queue, "_GRACE", 1)
    left = multiprocessing.Event()

    def body(rank):
        message = "PE 0 aborted the job: it left its process group with all_reduce pending"
        if rank == 1:
            assert left.wait(PATIENCE)
            with pytest.raises(symfuse.AbortedError, match=message):
                dist.barrier()
            return
        works = [dist.all_reduce(torch.ones(1), async_op=True), dist.barrier(async_op=True)]
        future = works[1].get_future()
        dist.irecv(torch.ones(2, 2).T, 1)
        dist.destroy_process_group()
        left.set()
        for wait in (works[0].wait, future.wait):
            with pytest.raises(RuntimeError, match=message):
                wait()
        assert threading.active_count() == 1

    ranks(2, body)


def test_a_forked_child_is_not_left_waiting_for_its_parents_collective():
    def body(rank):
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            return dist.barrier()
        work = dist.barrier(async_op=True)
        if (child := os.fork()) == 0:
            refusals = 0
            for call in (work.wait, dist.barrier):
                try:
                    call()
                except symfuse.ClosedError:
                    refusals += 1
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        dist.send(torch.ones(1), 1)
        work.wait()

    ranks(2, body)


def test_a_program_may_end_with_work_pending(tmp_path):
    source = f"""
        import os, time, torch, torch.distributed as dist, symfuse.torch
        rank = int(os.environ["SYMFUSE_PE"])
        dist.init_process_group("symfuse", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
        unanswered = dist.new_group()
        if rank == 0:
            dist.irecv(torch.ones(2, 2).T, 1)
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: time.sleep(0.2))
            held = dist.barrier(unanswered, async_op=True).get_future().then(lambda future: future.value())
            torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", unanswered.group_name)
        else:
            time.sleep(0.5)
            dist.all_reduce(x := torch.ones(1))
            print(x.item())
    """
    assert under_launcher(2, script(tmp_path, source), timeout=100) == "2.0\n"
