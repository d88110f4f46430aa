"""What a program may do to a tensor, and to its handle, while a send, a receive or a collective is pending."""

import contextlib
import multiprocessing
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import symfuse

from .groups import eventually, ranks, values
from .jobs import PATIENCE

# Floats. The C library unmaps an allocation of this size as it frees it, so a late access is a segmentation fault.
HUGE = 9 << 20
MOVED = "a tensor's storage was resized, moved or freed before the result reached it"

MOVES = {
    "resize_": lambda x: x.resize_(x.untyped_storage().size() // 4 + 1),
    "free the storage": lambda x: x.untyped_storage().resize_(0),
    "share_memory_": lambda x: x.share_memory_(),
}
REBINDINGS = {
    "set_": lambda x: x.set_(torch.zeros(3)),
    "data": lambda x: setattr(x, "data", torch.zeros(3)),
    "shrink": lambda x: x.resize_(1),
}


def changed_under(rank, start, change):
    """Rank 0 starts a call and changes its tensor, and only then rank 1 starts its own. Returns the handle."""
    if rank == 1:
        dist.recv(torch.empty(1), 0, tag=99)
        return start()
    work = start()
    change()
    dist.send(torch.empty(1), 1, tag=99)
    return work


STRIDED = {
    "column": lambda: torch.zeros(6, 3)[:, 1],
    "transposed": lambda: torch.zeros(3, 2).T,
    "many axes": lambda: torch.zeros(2, *[1] * 9, 3).transpose(0, -1),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(3, 2).T),
    "negated": lambda: torch.zeros(6, dtype=torch.complex64).conj().imag,
    "one negated": lambda: torch.zeros(1, dtype=torch.complex64).conj().imag,
    "large": lambda: torch.zeros(700, 900).T,
}


@pytest.mark.parametrize("handle", ["dropped", "held"])
def test_a_receive_fills_any_tensor_without_a_wait(handle):
    """Gloo takes only contiguous tensors, so the reference is what it receives into one of those."""
    filled = multiprocessing.Event()

    def body(rank):
        sent = [values(seed, *make().shape) for seed, make in enumerate(STRIDED.values())]
        targets = [make() for make in STRIDED.values()]
        if dist.get_backend() == "gloo":
            targets = [torch.zeros(x.shape) for x in targets]
        if rank == 1:
            for x in sent:
                dist.send(x, 0)
            assert filled.wait(PATIENCE)
            return []
        works = [dist.irecv(x, 1) for x in targets]
        if dist.get_backend() == "gloo":
            assert all(work.wait() for work in works)
        if handle == "dropped":
            works.clear()
        eventually(lambda: all(map(torch.equal, targets, sent)))
        filled.set()
        return [x.detach().clone() for x in targets]

    ours = ranks(2, body)
    filled.clear()
    torch.testing.assert_close(ours, ranks(2, body, "gloo"), rtol=0, atol=0)


def test_a_dropped_receive_has_its_data_once_a_later_call_shows_that_it_was_sent():
    def body(rank):
        for turn in range(60):
            x = torch.zeros(300, 200).T if turn % 2 else torch.zeros(200, 300)
            dist.send(x + turn + 1, 0) if rank else dist.irecv(x, 1)
            dist.barrier() if turn % 3 else (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank, tag=1)
            assert rank or x[-1, -1] == turn + 1

    ranks(2, body)


def test_a_dropped_receive_that_fails_fails_the_group():
    def body(rank):
        if rank == 0:
            dist.irecv(torch.ones(2), 1)
        else:
            with pytest.raises(symfuse.MismatchError):
                dist.send(torch.ones(3), 0)
        with pytest.raises(symfuse.AbortedError, match="nobody waited for a call that failed: recv from rank 1"):
            for _ in range(2):
                dist.barrier()

    ranks(2, body)


# Each gives rank 0's tensor the value 3, if rank 0's has 1 and rank 1's has 2.
WRITERS = {
    "irecv": lambda rank, x: dist.isend(x + 1, 0) if rank else dist.irecv(x, 1),
    "all_reduce": lambda rank, x: dist.all_reduce(x, async_op=True),
    "gather": lambda rank, x: dist.gather(torch.full_like(x, 3), None if rank else [x, x], async_op=True),
}
# Each gives rank 1's tensor the value of rank 0's.
READERS = {
    "isend": lambda rank, x: dist.irecv(x, 0) if rank else dist.isend(x, 1),
    "broadcast": lambda rank, x: dist.broadcast(x, 0, async_op=True),
    "scatter": lambda rank, x: dist.scatter(
        x if rank else torch.empty_like(x), None if rank else [x, x], async_op=True
    ),
}


@pytest.mark.parametrize("call", WRITERS)
def test_an_output_whose_storage_moves_is_an_error_on_its_rank_alone(call):
    def body(rank):
        for move, strided in [*((move, False) for move in MOVES.values()), (MOVES["free the storage"], True)]:
            x = torch.full((HUGE // 2, 2), rank + 1.0)
            x = x.T if strided else x
            work = changed_under(rank, partial(WRITERS[call], rank, x), partial(move, x))
            with contextlib.nullcontext() if rank else pytest.raises(symfuse.InvalidArgumentError, match=MOVED):
                work.wait()
        dist.barrier()

    ranks(2, body)


@pytest.mark.parametrize("call", WRITERS)
def test_the_result_goes_where_the_output_was_when_the_call_began(call):
    def body(rank):
        for rebind in REBINDINGS.values():
            x = torch.full((1000,), rank + 1.0)
            view = x[:]
            changed_under(rank, partial(WRITERS[call], rank, x), partial(rebind, x)).wait()
            assert rank or view.eq(3).all()
        x = torch.full((HUGE,), rank + 1.0)  # Nothing else holds this one's memory.
        changed_under(rank, partial(WRITERS[call], rank, x), partial(REBINDINGS["set_"], x)).wait()
        assert rank or x.tolist() == [0, 0, 0]

    ranks(2, body)


@pytest.mark.parametrize("call", READERS)
def test_an_input_arrives_whatever_becomes_of_its_tensor(call):
    def body(rank):
        for change in (*MOVES.values(), REBINDINGS["set_"]):
            x = torch.full((HUGE,), rank + 1.0)
            changed_under(rank, partial(READERS[call], rank, x), partial(change, x)).wait()
            assert not rank or x.min() == x.max() == 1

    ranks(2, body)


def test_a_tensor_in_shared_memory_is_as_safe():
    def body(rank):
        free = MOVES["free the storage"]
        x = torch.full((5000,), rank + 1.0).share_memory_()[7:]
        changed_under(rank, partial(READERS["isend"], rank, x), partial(free, x)).wait()
        assert not rank or (x.eq(1).all() and x.is_shared())

        x = torch.ones(5000).share_memory_()
        work = changed_under(rank, partial(WRITERS["all_reduce"], rank, x), partial(free, x))
        with contextlib.nullcontext() if rank else pytest.raises(symfuse.InvalidArgumentError, match=MOVED):
            work.wait()

        x = values(rank, 300_002).share_memory_()
        dist.all_to_all_single(x[2:], x[:-2], async_op=True).wait()
        assert x[2:].equal(torch.cat([values(peer, 300_002)[:-2].chunk(2)[rank] for peer in range(2)]))

    ranks(2, body)


def test_a_storage_may_be_freed_in_the_midst_of_a_transfer():
    def body(rank):
        for start in [WRITERS["irecv"], WRITERS["all_reduce"]] * 3:
            x = torch.ones(HUGE)
            dist.barrier()
            work = start(rank, x)
            time.sleep(0.002)
            x.resize_(HUGE + 1).untyped_storage().resize_(0)
            with contextlib.suppress(symfuse.InvalidArgumentError):
                work.wait()
        dist.all_reduce(x := torch.ones(1))
        assert x == 2

    ranks(2, body)


def test_another_thread_may_free_a_storage_under_a_call_that_blocks():
    def body(rank):
        x = torch.ones(HUGE)
        if rank == 1:
            dist.recv(torch.empty(1), 0)
            dist.all_reduce(x)
            return x[-1].item()
        with ThreadPoolExecutor(1) as pool:
            blocked = pool.submit(dist.all_reduce, x)
            eventually(dist.group.WORLD._get_sequence_number_for_group)
            x.untyped_storage().resize_(0)
            dist.send(torch.ones(1), 1)
            assert MOVED in str(blocked.exception())

    assert ranks(2, body) == [None, 2]


def test_a_tensor_whose_storage_is_already_freed_is_refused_on_all_ranks():
    def body(rank):
        x = torch.ones(4)
        if rank == 0:
            x.untyped_storage().resize_(0)
        for start in (WRITERS["irecv"], WRITERS["all_reduce"]):
            with pytest.raises(
                symfuse.InvalidArgumentError, match=r"storage has been freed|rank 0 passed a bad tensor"
            ):
                start(rank, x).wait()

    ranks(2, body)


def test_a_tensor_is_its_owners_again_once_its_call_has_ended():
    def body(rank):
        for start in (WRITERS["irecv"], WRITERS["all_reduce"], READERS["isend"]):
            start(rank, x := torch.ones(4)).wait()
            assert x.untyped_storage().resize_(0).size() == 0  # As FSDP does.

            memory = weakref.ref(array := np.ones(4))
            (work := start(rank, x := torch.from_numpy(array))).wait()
            del array
            assert memory() is not None
            x.share_memory_()
            assert memory() is None and work.is_completed()

    ranks(2, body)
