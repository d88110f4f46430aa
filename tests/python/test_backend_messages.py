"""Sends, receives and the monitored barrier."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symfuse

from .groups import ranks, transports, values
from .jobs import PATIENCE, script, under_launcher

LARGE = 4 << 20  # Floats: 16 MiB.
MOMENT = timedelta(seconds=0.1)


def numbered(first, count):
    return torch.arange(first, first + count, dtype=torch.int32)


def received(like, src=None, **options):
    dist.recv(x := torch.empty_like(like), src, **options)
    return x


def wait_for_state(pid, state):
    while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != state:
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@transports
def test_any_tensor_arrives_whole(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)
    tensors = [numbered(count, count) for count in (0, 1, (1 << 15) - 1, 1 << 15, (1 << 15) + 1, (1 << 18) + 7)]
    tensors += [torch.tensor(0.5), values(0, 9) > 2, values(1, 3) * 1j, values(2, 5, dtype=torch.bfloat16)]
    tensors += [values(3, 4, 3).T, torch.nn.Parameter(values(4, 2)), values(5, *[1] * 9, 2)]

    def body(rank):
        for x in tensors:
            for sender in (0, 1):
                if rank == sender:
                    dist.send(x, 1 - rank)
                else:
                    assert received(x, sender).equal(x)

    ranks(2, body)


@transports
def test_both_ranks_start_a_large_send_and_then_receive(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)

    def body(rank):
        work = dist.isend(x := numbered(rank, LARGE), 1 - rank)
        assert received(x, 1 - rank).equal(numbered(1 - rank, LARGE))
        assert work.wait() and work.is_completed()

    ranks(2, body)


@transports
def test_transfers_go_on_while_their_rank_does_something_else(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)
    sent = multiprocessing.Event()

    def body(rank):
        x = numbered(0, LARGE)
        if rank == 0:
            sending = dist.isend(x, 1)
            dist.barrier()
            receiving = dist.irecv(back := torch.empty_like(x), 1)
            assert sent.wait(PATIENCE)
            assert sending.wait() and receiving.wait() and back.equal(x + 1)
        else:
            arrived = received(x, 0)
            dist.barrier()
            dist.send(arrived + 1, 0)
            sent.set()

    ranks(2, body)


@transports
def test_tags_match_in_any_order_and_equal_ones_in_theirs(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)
    messages = [(number % 50, numbered(number, 1 + number % 7 * 20_000)) for number in range(150)]

    def body(rank):
        works = [dist.isend(x, 1 - rank, tag=tag) for tag, x in messages]
        for tag, x in sorted(messages, key=lambda message: -message[0]):
            assert received(x, 1 - rank, tag=tag).equal(x)
        assert all(work.wait() for work in works)

    ranks(2, body)


def test_a_batch_goes_round_a_ring_and_to_oneself():
    def body(rank):
        mine, left, own = numbered(rank, 300_000), numbered(0, 300_000), numbered(9, 300_000)
        batch = [(dist.irecv, left, (rank - 1) % 3), (dist.isend, mine, (rank + 1) % 3)]
        batch += [(dist.isend, mine, rank), (dist.irecv, own, rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv([dist.P2POp(*op) for op in batch]))
        assert left.equal(numbered((rank - 1) % 3, 300_000)) and own.equal(mine)

    ranks(3, body)


def test_a_subgroup_has_messages_and_ranks_of_its_own():
    def body(rank):
        group, objects = dist.new_group([1, 2]), [None]
        if rank == 2:
            on_the_world = dist.isend(torch.tensor(7), 1)
            dist.send_object_list([{"from": 2}], 1, group)
            on_the_world.wait()
        elif rank == 1:
            assert dist.recv_object_list(objects, 2, group) == 2
            assert objects == [{"from": 2}] and received(torch.tensor(0), 2) == 7

    ranks(3, body)


def test_threads_send_and_receive_at_once():
    def body(rank):
        def converse(tag):
            for turn in range(20):
                work = dist.isend(x := numbered(tag + turn, 1 + 9_000 * turn), 1 - rank, tag=tag)
                assert received(x, 1 - rank, tag=tag).equal(x) and work.wait()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, range(4)))

    ranks(2, body)


def test_a_dropped_send_holds_its_tensor_until_it_has_arrived():
    def body(rank):
        if rank == 1:
            dist.barrier()
            assert received(numbered(0, LARGE), 0).equal(numbered(0, LARGE))
            dist.barrier()
            return dist.recv(torch.empty(1), 0)
        dist.isend(x := numbered(0, LARGE), 1)
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert alive() is not None
        dist.barrier()
        dist.barrier()
        dist.send(torch.ones(1), 1)
        assert alive() is None

    ranks(2, body)


@transports
def test_a_receive_from_any_rank_outlasts_those_that_have_finished(transport, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TRANSPORT", transport)
    gone = multiprocessing.Event()

    def body(rank):
        if rank == 0:
            senders = [(dist.recv(x := torch.tensor(0)), x.item()) for _ in range(2)]
            assert senders == [(1, 10), (2, 20)]
            with pytest.raises(symfuse.PeerLostError, match="recv from any rank with tag 0: all other PEs have left"):
                dist.recv(torch.tensor(0))
            return
        if rank == 2:
            assert gone.wait(PATIENCE)
            time.sleep(0.2)  # So that rank 0 is asleep, and has looked for lost ranks.
        dist.send(torch.tensor(10 * rank), 0)
        dist.destroy_process_group()
        gone.set()

    ranks(3, body)


def test_two_ranks_talk_on_after_a_third_has_ended():
    def body(rank):
        dist.all_gather_object(pids := [None] * 3, os.getpid())
        if rank == 2:
            dist.send(torch.ones(1), 0)
            os._exit(0)
        if rank == 1:
            return received(torch.ones(1), 0).item()
        x = received(torch.ones(1), 2)
        wait_for_state(pids[2], "Z")
        time.sleep(0.1)  # So that rank 1 has looked for lost ranks.
        dist.send(x + 1, 1)

    assert ranks(3, body, dying=[2]) == [None, 2, None]


def test_a_size_mismatch_is_an_error_at_both_ends():
    def body(rank):
        for sizes in [(3, 5), (LARGE, 2), (0, 1)]:
            x = torch.full((sizes[rank],), float(rank))
            message = f"with tag 4: the tensor has {4 * len(x)} bytes, and rank {1 - rank}'s has {4 * sizes[1 - rank]}"
            with pytest.raises(symfuse.MismatchError, match=message):
                (dist.recv if rank else dist.send)(x, 1 - rank, tag=4)
            assert x.eq(rank).all()
        (dist.recv if rank else dist.send)(x := torch.tensor(rank + 5), 1 - rank, tag=4)
        assert x == 5

    ranks(2, body)


def test_bad_arguments_leave_no_rank_waiting():
    def body(rank):
        group, x = dist.group.WORLD, torch.ones(2)
        for call, message in [
            (lambda: group.send([x], 2, 0), "rank 2 is out of range in a group of 2"),
            (lambda: group.recv([x], -1, 0), "rank -1 is out of range in a group of 2"),
            (lambda: group.send([x], 1 - rank, -3), "the tag is -3, expected 0 or more"),
        ]:
            with pytest.raises(symfuse.InvalidArgumentError, match=message):
                call()
        for bad, good, message in [
            (lambda: dist.send(x.to_sparse(), 0), dist.recv, "takes dense CPU tensors"),
            (lambda: group.send([x, x], 0, 0), dist.recv, "the list has 2 entries, expected 1"),
            (lambda: dist.recv(torch.ones(1).expand(2), 0), dist.send, "expanded along axis 0"),
        ]:
            with pytest.raises(symfuse.InvalidArgumentError, match=message if rank else "rank 1 passed a bad tensor"):
                bad() if rank == 1 else good(x, 1)
        dist.barrier()

    ranks(2, body)


WAITS_FOR_RANK_1 = {
    "send": lambda: dist.send(torch.ones(1), 1),
    "recv": lambda: dist.recv(torch.ones(1), 1),
    "any": lambda: dist.recv(torch.ones(1)),
    "monitored_barrier": lambda: dist.group.WORLD.monitored_barrier(),
}


@pytest.mark.parametrize("call", WAITS_FOR_RANK_1)
@pytest.mark.parametrize("third", ["stays", "has left"])
def test_a_dead_peer_is_named(call, third):
    over, left = multiprocessing.Event(), multiprocessing.Event()

    def body(rank):
        dist.barrier()
        if rank == 2:
            if third == "has left":
                dist.destroy_process_group()
            left.set()
            return over.wait(PATIENCE)
        assert left.wait(PATIENCE)
        if rank == 1:
            die()
        try:
            with pytest.raises(symfuse.PeerLostError, match="PE 1 died") as caught:
                WAITS_FOR_RANK_1[call]()
        finally:
            over.set()
        assert caught.value.pe == 1

    ranks(3, body, dying=[1])


def test_a_peer_that_dies_with_its_message_matched_is_named():
    def body(rank):
        dist.all_gather_object(pids := [None] * 2, os.getpid())
        if rank == 1:
            work = dist.isend(numbered(0, LARGE), 0)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGSTOP)
            return work.wait()
        dist.barrier()
        wait_for_state(pids[1], "T")
        work = dist.irecv(numbered(0, LARGE), 1)
        assert not work.is_completed()
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(symfuse.PeerLostError, match="recv from rank 1 with tag 0: PE 1 died"):
            work.wait()
        assert work.is_completed() and not work.is_success() and work.exception().pe == 1

    ranks(2, body, dying=[1])


@pytest.mark.parametrize("call", ["send", "recv"])
def test_a_silent_peer_is_named_at_the_groups_timeout_to_all(call):
    over = multiprocessing.Event()

    def body(rank):
        dist.barrier()
        message = rf"{call} \w+ rank 1 with tag 0: timed out after 0\.1 s waiting for PE 1"
        if rank == 1:
            return over.wait(PATIENCE)
        if rank == 0:
            dist.group.WORLD.set_timeout(MOMENT)
        try:
            with pytest.raises(symfuse.TimeoutError, match=message):
                dist.recv(torch.ones(1), 0) if rank else WAITS_FOR_RANK_1[call]()
        finally:
            if rank == 2:
                over.set()

    ranks(3, body)


def test_a_pipeline_names_the_stage_that_stalled():
    blamed = multiprocessing.Barrier(4)

    def body(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if rank < 3:
            with pytest.raises(symfuse.TimeoutError, match="waiting for PE 3") as caught:
                dist.recv(torch.ones(1), rank + 1)
            assert caught.value.pe == 3
        blamed.wait(PATIENCE)

    ranks(4, body)


def test_an_interrupted_receive_cannot_be_repeated_for_the_next_message():
    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                dist.recv(torch.ones(1), 1)
        with pytest.raises(symfuse.AbortedError, match="recv from rank 1 with tag 0: interrupted"):
            dist.recv(torch.ones(1), 1 - rank)

    ranks(2, body)


def test_a_wait_that_times_out_may_be_repeated():
    def body(rank):
        if rank == 1:
            dist.barrier()
            return dist.send(torch.tensor(3), 0)
        work = dist.irecv(x := torch.tensor(0), 1)
        with pytest.raises(symfuse.TimeoutError, match=r"recv from rank 1 with tag 0: timed out after 0\.1 s"):
            work.wait(MOMENT)
        assert not work.is_completed()
        dist.barrier()
        assert work.wait(timedelta(minutes=1)) and x == 3

    ranks(2, body)


def test_destroying_the_group_ends_a_wait_in_another_thread():
    def body(rank):
        work = dist.irecv(torch.ones(1), rank)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(work.wait)
            time.sleep(0.05)
            dist.destroy_process_group()
            assert isinstance(waiting.exception(), symfuse.ClosedError)

    ranks(1, body)


def test_waiting_uses_no_processor():
    def body(rank):
        dist.barrier()
        start = time.process_time()
        if rank == 0:
            dist.recv(torch.ones(1), 1)
        else:
            work = dist.irecv(torch.ones(1), 0)
            time.sleep(1)
            dist.send(torch.ones(1), 0)
        used = time.process_time() - start
        work.wait() if rank else dist.send(torch.ones(1), 1)
        return used

    assert max(ranks(2, body)) < 0.2


def test_a_monitored_barrier_waits_for_all():
    arrived = multiprocessing.Value("i", 0)

    def body(rank):
        for turn in range(3):
            time.sleep(0.05 if rank == turn else 0)
            with arrived.get_lock():
                arrived.value += 1
            dist.group.WORLD.monitored_barrier(timedelta(minutes=1), wait_all_ranks=turn == 1)
            assert arrived.value >= 3 * (turn + 1)

    ranks(3, body)


@pytest.mark.parametrize(("wait_all_ranks", "who"), [(False, "rank 2"), (True, "ranks 2, 3")])
def test_a_monitored_barrier_names_the_missing_to_all_that_came(wait_all_ranks, who):
    over = multiprocessing.Barrier(4)

    def body(rank):
        dist.barrier()
        try:
            if rank < 2:
                with pytest.raises(symfuse.Error, match=f"monitored_barrier: {who} did not arrive within 1 s"):
                    dist.group.WORLD.monitored_barrier(timedelta(seconds=1), wait_all_ranks)
        finally:
            over.wait(PATIENCE)

    ranks(4, body)


@pytest.mark.full
def test_programs_may_end_without_destroying_their_group(tmp_path):
    source = f"""
        import os, sys, time, torch, torch.distributed as dist, symfuse.torch
        rank = int(os.environ["SYMFUSE_PE"])
        dist.init_process_group("symfuse", init_method="file://{tmp_path}/store", rank=rank, world_size=3)
        never = dist.irecv(torch.ones(1), (rank + 1) % 3, tag=9)
        if os.fork() == 0:  # A child that ends does not speak for the rank.
            sys.exit()
        os.wait()
        dist.barrier()
        if rank == 0:
            print(sorted(dist.recv(torch.ones(1)) for _ in range(2)))
        else:
            time.sleep(3 * (rank - 1))
            dist.send(torch.ones(1), 0)
    """
    assert under_launcher(3, script(tmp_path, source)) == "[1, 2]\n"
