import gc
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import symfuse

from .jobs import command, on_pes, run, script, under_launcher
from .values import assert_same, both_kinds, make, plain

transports = pytest.mark.parametrize("transport", ["shm", "delayed"])


def dtype_of(kind, name):
    return getattr(torch, name) if kind == "torch" else name


@transports
@both_kinds
def test_a_ring_of_puts_and_signals(kind, transport):
    def body(world):
        inbox = world.alloc((2, 50_000), dtype_of(kind, "bfloat16"))
        flag = world.alloc(2, dtype_of(kind, "int64"))
        right, left = (world.pe + 1) % 3, (world.pe + 2) % 3
        assert not plain(inbox).any()
        world.barrier()
        world.put_async(inbox[0], make(kind, np.full(50_000, world.pe + 1), "bfloat16"), right)
        world.put_signal(inbox[1], make(kind, np.full(50_000, -world.pe), "bfloat16"), flag[1:], -5, right, op="add")
        assert world.wait_until(flag[1:], "<", 0) == -5
        assert world.test(flag[:1], "==", 0)
        assert_same(inbox, make(kind, np.repeat([[left + 1], [-left]], 50_000, axis=1), "bfloat16"))

    run(3, body, transport=transport)


@both_kinds
@on_pes(2)
def test_any_view_of_a_symmetric_array_can_be_put_and_got(world, kind):
    rng = np.random.default_rng(0)
    array, peer = world.alloc((4, 5, 6), dtype_of(kind, "int16")), 1 - world.pe
    expected = np.zeros((4, 5, 6), np.int16)
    for turn in range(100):
        steps = rng.choice([1, 1, 2, -1] if kind == "numpy" else [1, 1, 2], 3).tolist()
        cut = tuple(slice(int(rng.integers(5)), None, step) for step in steps)
        expected[cut] = rng.integers(1000, size=expected[cut].shape)
        (world.put, world.put_async)[turn % 2](array[cut].swapaxes(0, 2), make(kind, expected[cut].T), peer)
        world.barrier()
        assert_same(array, make(kind, expected))
        fetched = make(kind, np.zeros_like(expected))
        (world.get, world.get_async)[turn % 2](fetched[cut], array[cut], peer)
        world.barrier()
        assert_same(fetched[cut], make(kind, expected[cut]))


@on_pes(2)
def test_atomics_return_the_old_value(world):
    for dtype in ("int32", "uint32", "int64", "uint64"):
        word = world.alloc(3, dtype)[2:]
        peer = 1 - world.pe
        assert world.atomic_swap(word, 12, peer) == 0
        assert world.atomic_add(word, 2, peer) == 12
        assert world.atomic_and(word, 7, peer) == 14
        assert world.atomic_or(word, 3, peer) == 6
        assert world.atomic_xor(word, 5, peer) == 7
        assert world.atomic_compare_swap(word, 0, 9, peer) == 2
        assert world.atomic_compare_swap(word, 2, 9, peer) == 2
        assert world.atomic_fetch(word, peer) == 9
    real = world.alloc(1, torch.float64)
    assert (world.atomic_swap(real, 0.1, peer), world.atomic_fetch(real, peer)) == (0, 0.1)


@transports
def test_a_peers_array_is_there_if_the_transport_maps_it(transport):
    def body(world):
        array = world.alloc((2, 3), torch.int32)
        if (theirs := world.peer_array(array[1], 1 - world.pe)) is not None:
            theirs[2] = 7
        world.barrier()
        return array.flatten().tolist()

    assert run(2, body, transport=transport) == [[0, 0, 0, 0, 0, 7 if transport == "shm" else 0]] * 2


def test_bad_arguments_are_named():
    with symfuse.init(bind=False) as world, symfuse.init(bind=False) as other:
        array, words, local = world.alloc(4), world.alloc(2, "int32"), np.zeros(4, np.float32)
        for call, message in [
            (lambda: world.put(local, local, 0), "dest is not symmetric"),
            (lambda: other.put(array, local, 0), "dest is not symmetric"),
            (lambda: world.put(array, local[:3], 0), "dest has 4 fp32 elements and source has 3 fp32"),
            (lambda: world.get(np.zeros(4), array, 0), "dest has 4 fp64 elements and source has 4 fp32"),
            (lambda: world.put(array, local, 1), "PE 1 is out of range"),
            (lambda: world.put(np.lib.stride_tricks.as_strided(array, (4,), (8,)), local, 0), "out of range"),
            (lambda: world.atomic_add(words, 1, 0), "word has 2 elements, expected one"),
            (lambda: world.atomic_add(words[0], 1, 0), "word is a int32, expected a NumPy array"),
            (lambda: world.atomic_add(words[:1], 2**31, 0), "value is 2147483648"),
            (lambda: world.atomic_add(array[:1], 1, 0), "word is fp32, expected an integer"),
            (lambda: world.signal(words[:1], 1, 0), "flag is int32, expected int64 or uint64"),
            (lambda: world.wait_until(words[:1], "=", 1), "compare is '='"),
        ]:
            with pytest.raises(symfuse.InvalidArgumentError, match=message):
                call()
        with pytest.raises(symfuse.TimeoutError):
            world.wait_until(words[:1], "==", 1, timeout=0.01)
        assert world.alloc((0, 3), torch.float16).shape == (0, 3)


def test_a_view_keeps_its_heap_alive():
    world = symfuse.init(bind=False)
    views = [world.alloc(1 << 20, dtype)[5:7] for dtype in (np.int32, torch.int32)]
    world.close()
    del world
    gc.collect()
    for view in views:
        view[0] = 3
        assert view.tolist() == [3, 0]


@on_pes(2)
def test_pes_collect_their_garbage_at_different_times(world):
    first = world.alloc(1000)
    address = first.ctypes.data
    first[:] = 1
    if world.pe == 0:
        del first
        gc.collect()
    second = world.alloc(1000)
    assert second.ctypes.data != address
    if world.pe == 1:
        assert first.all()
        del first
    assert world.alloc(1000).ctypes.data == address


@on_pes(2)
def test_an_asynchronous_transfer_holds_its_buffer_until_quiet(world):
    array, source = world.alloc(1 << 20), np.ones(1 << 20, np.float32)
    world.put_async(array, source, 1 - world.pe)
    watch = weakref.ref(source)
    del source
    assert watch() is not None
    world.quiet()
    assert watch() is None


@on_pes(1)
def test_a_wait_lets_other_threads_run(world):
    flag = world.alloc(1, "int64")
    threading.Timer(0.05, world.signal, (flag, 4, 0)).start()
    assert world.wait_until(flag, "!=", 0, timeout=60) == 4


def interrupt_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


@on_pes(1)
def test_ctrl_c_ends_a_wait_and_the_job_goes_on(world):
    flag = world.alloc(1, "int64")
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        world.wait_until(flag, "==", 1)
    assert world.all_reduce(np.ones(1)) == 1


@on_pes(1, isa="portable", threads=1)
def test_ctrl_c_ends_a_long_computation_and_the_layer_goes_on(world):
    size, tokens = 2048, 8192  # Many seconds of work.
    gate_up, down = np.ones((1, 2 * size, size), np.float32), np.ones((1, size, size), np.float32)
    moe = symfuse.MoeLayer(world, gate_up, down, num_experts=1)
    x, out = np.ones((tokens, size), np.float32), np.zeros((tokens, size), np.float32)
    ids, weights = np.zeros((tokens, 1), int), np.ones((tokens, 1), np.float32)
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        moe(x, ids, weights, out=out)
    assert not out[-1].any()
    assert (moe(x[:1], ids[:1], weights[:1]) == size**3).all()


@on_pes(1, isa="portable")
def test_a_programs_own_handler_waits_for_the_computation_and_may_then_call_the_job(world):
    linear, x, sums = symfuse.Linear(world, np.ones((2048, 2048), np.float32)), np.ones((2048, 2048), np.float32), []
    for number in signal.SIGINT, signal.SIGALRM:
        signal.signal(number, lambda *_: sums.append(linear(x[:1])[0, 0]))
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    assert (linear(x) == 2048).all()
    while len(sums) < 2:
        time.sleep(0.01)
    assert sums == [2048, 2048]


def test_ctrl_c_in_a_collective_ends_the_job_everywhere():
    def body(world):
        flag = world.alloc(1, "int64")
        with pytest.raises(KeyboardInterrupt if world.pe == 0 else symfuse.AbortedError, match=r"^$|PE 0"):
            if world.pe == 0:
                interrupt_soon()
            world.all_reduce(np.ones(1)) if world.pe == 0 else world.wait_until(flag, "==", 1)
        return True

    assert run(2, body, close=False) == [True, True]


def test_a_forked_child_that_exits_leaves_the_job_alone(tmp_path):
    source = """
        import gc, os, sys, numpy, symfuse
        world = symfuse.init()
        array = world.alloc(1 << 20)
        world.put_async(array, numpy.ones_like(array), 1 - world.pe)
        if (child := os.fork()) == 0:
            del world, array
            gc.collect()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        world.barrier()
        print(world.all_reduce(array).min())
    """
    assert under_launcher(2, script(tmp_path, source)).split() == ["2.0", "2.0"]


def test_the_package_works_without_pytorch():
    source = "import sys, numpy, symfuse; symfuse.init().all_reduce(numpy.ones(1)); print('torch' in sys.modules)"
    assert command(sys.executable, "-c", source) == "False\n"
