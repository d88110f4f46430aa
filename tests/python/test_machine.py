"""Instruction sets, cores and memory."""

import json
import sys

import numpy as np
import pytest
from machines import BINDINGS, control_group, on_cpus, two_cores

import symfuse

from .jobs import command, forked, reserved_port, script


def test_pes_agree_on_the_best_instruction_set_that_all_allow():
    isas = [isa for isa in symfuse.machine_info().isas if isa != "amx"]
    foreign = "avx2" if "neon" in isas else "neon"
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((256, 512), np.float32), random.standard_normal((3, 512), np.float32)

    def outcomes(*caps):
        def member(pe):
            with symfuse.init(pe=pe, pes=len(caps), rendezvous=f"tcp://127.0.0.1:{port}", isa=caps[pe]) as world:
                return world.isa, world.split(0).isa, symfuse.Linear(world, weight)(x).tobytes()

        with reserved_port() as port:
            return forked(len(caps), member)

    for isa in isas:
        (expected,) = outcomes(isa)
        assert expected[:2] == (isa, isa)
        assert outcomes("auto", isa, isas[-1]) == [expected] * 3
    assert outcomes(isas[-1], foreign) == outcomes("portable") * 2


CORES_SCRIPT = """
    import json, os, sys, threading, symfuse

    def report(world):
        import torch
        symfuse.topk(torch.ones(64, 4096), 1, team=world)
        torch.ones(1 << 20).sum()
        sleepers = {thread.native_id for thread in threading.enumerate() if thread.daemon}
        threads = [os.sched_getaffinity(thread) for thread in {*map(int, os.listdir("/proc/self/task"))} - sleepers]
        cpus = sorted(os.sched_getaffinity(0))
        assert all(each <= set(cpus) for each in threads), threads
        os.write(1, f"{json.dumps([world.pe, cpus, world.threads, torch.get_num_threads()])}\\n".encode())

    if "late" not in sys.argv:
        import torch
    if "spawn" in sys.argv:
        before = os.sched_getaffinity(0)
        symfuse.spawn(report, pes=2)
        assert os.sched_getaffinity(0) == before
    else:
        with symfuse.init() as world:
            report(world)
"""


def placed(folder, binding, *launcher, words=(), cpus=None):
    options = on_cpus(cpus or two_cores(), binding)
    options["env"]["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads are none of ours.
    printed = command(*launcher, sys.executable, script(folder, CORES_SCRIPT), *words, **options)
    return sorted(json.loads(line) for line in printed.splitlines())


def torchrun():
    with reserved_port() as port:
        words = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", *words]


def in_a_shell(words):
    """The shell stays, as the parent of the command."""
    return ["bash", "-c", '"$@"; exit', "bash", *words]


def cases(*starts):
    """Each import of PyTorch takes seconds, so most combinations are left to the full suite."""
    quick = {("early", "GOMP_CPU_AFFINITY"), ("torchrun", "OMP_PROC_BIND")}
    return [
        pytest.param(start, binding, id=f"{start}-{name}", marks=[] if (start, name) in quick else [pytest.mark.full])
        for start in starts
        for binding in BINDINGS
        for name in binding
    ]


@pytest.mark.parametrize(("start", "binding"), cases("early", "late"))
def test_a_lone_pe_keeps_its_cores_and_pytorchs_threads_when_openmp_binds(start, binding, tmp_path):
    threads = min(2, int(symfuse.machine_info().cpu_quota or 2))
    assert placed(tmp_path, binding, words=[start]) == [[0, two_cores(), threads, threads]]


@pytest.mark.parametrize(("start", "binding"), cases("torchrun", "spawn", "run"))
def test_pes_share_out_the_cores_when_openmp_binds(start, binding, tmp_path):
    launchers = {
        "torchrun": in_a_shell(torchrun()),
        "spawn": [],
        "run": [sys.executable, "-m", "symfuse", "run", "-n2"],
    }
    expected = [[pe, [core], 1, 1] for pe, core in enumerate(two_cores())]
    assert placed(tmp_path, binding, *launchers[start], words=[start]) == expected


@pytest.mark.parametrize("binding", BINDINGS, ids=str)
def test_spawned_pes_do_not_inherit_the_core_to_which_openmp_bound_their_caller(binding, tmp_path):
    source = """
        import ctypes, os, symfuse
        ctypes.CDLL("libgomp.so.1")
        print(symfuse.spawn(lambda world: [*os.sched_getaffinity(0)], pes=2), [*os.sched_getaffinity(0)])
    """
    first, second = cores = two_cores()
    printed = command(sys.executable, script(tmp_path, source), **on_cpus(cores, binding))
    assert printed == f"[[{first}], [{second}]] [{first}]\n"


@pytest.mark.full
@pytest.mark.parametrize("index", [0, 1])
def test_a_torchrun_that_taskset_has_placed_stays_there(index, tmp_path):
    core = two_cores()[index]
    launcher = in_a_shell(["taskset", "-c", core, *torchrun()])
    assert placed(tmp_path, BINDINGS[0], *launcher) == [[pe, [core], 1, 1] for pe in range(2)]


MEMORY_SCRIPT = """
    import os, sys, numpy as np, symfuse

    world = symfuse.init(threads=1, transport="tls" if sys.argv[1] == "heap" else "auto")
    matrix = np.ones((1, 512, 512), np.float32)  # 1 MiB
    take = {
        "weights": lambda size: symfuse.GroupedMatmul(world, np.broadcast_to(matrix, (size, 512, 512))),
        "heap": lambda size: world.alloc(size << 20, np.uint8),
        "layers": lambda size: [symfuse.Linear(world, matrix[0]) for _ in range(2 * size)],
    }[sys.argv[1]]
    world.barrier()
    available = int(world.broadcast(np.array(symfuse.machine_info().available_bytes >> 20), root=0))
    kept, outcomes = [], []
    for size in (available // 4, available * 2 // 5):  # What either PE asks for the second time would fit by itself.
        world.barrier()
        try:
            kept.append(take(size))
            outcomes.append("fits")
        except symfuse.OutOfMemoryError as error:
            assert " bytes (" in str(error) and "is available" in str(error), error
            outcomes.append("refused")
    world.close()
    os.write(1, f"{' '.join(outcomes)}\\n".encode())
"""


@pytest.mark.parametrize("kind", ["weights", "heap", "layers"])
def test_pes_that_each_see_enough_memory_are_refused_and_not_killed(kind, tmp_path):
    with control_group(memory=400 << 20) as inside:
        launcher = [sys.executable, "-m", "symfuse", "run", "-n2", sys.executable]
        outcomes = command(*inside, *launcher, script(tmp_path, MEMORY_SCRIPT), kind).splitlines()
    assert sorted(outcomes) in (["fits refused"] * 2, ["fits fits", "fits refused"])
