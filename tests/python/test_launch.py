import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import symfuse

from .jobs import PATIENCE, ROOT, command, forked, reserved_port, script, under_launcher

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]


def test_the_readmes_example_gives_the_same_sum_alone_and_under_launchers():
    example = ROOT / "examples/moe_layer.py"
    lines = sorted(under_launcher(3, example).splitlines())
    assert [line.partition(":")[0] for line in lines] == ["PE 0", "PE 1", "PE 2"]
    assert command(sys.executable, example) == f"{lines[0]}\n"
    assert sorted(command(*MPIRUN, "-n", 3, sys.executable, example).splitlines()) == lines
    assert example.read_text().split("\n", 2)[2] in (ROOT / "README.md").read_text()


def test_the_package_and_the_program_describe_the_same_machine():
    info = json.loads(command(sys.executable, "-m", "symfuse", "info", "--json"))
    machine = symfuse.machine_info(pes=2)
    assert (symfuse.__version__, machine.isa, machine.cores) == (info["version"], info["isa"], info["cores"])
    assert len(machine.shares) == 2
    assert {setting.name: setting.value for setting in symfuse.settings()}["SYMFUSE_TIMEOUT"] == "120"


def test_spawn_runs_a_closure_and_returns_each_result():
    scale = 10
    results = symfuse.spawn(lambda world, x: world.all_reduce(x * scale).item() + world.pe, pes=3, args=[np.ones(1)])
    assert results == [30, 31, 32]


def test_spawn_needs_nothing_that_condas_python_lacks(monkeypatch):
    """It is built for glibc 2.17, and so without the later system calls and their flags."""
    for name in dir(os):
        if name.startswith(("memfd_", "MFD_", "pidfd_", "P_PIDFD", "RWF_", "copy_file_range")):
            monkeypatch.delattr(os, name)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    assert symfuse.spawn(lambda world: world.pe, pes=2) == [0, 1]


def test_spawn_raises_the_first_cause():
    def fail(world):
        world.barrier() if world.pe == 0 else {}["missing"]

    with pytest.raises(KeyError, match="missing") as caught:
        symfuse.spawn(fail, pes=2)
    assert "Raised on PE 1" in caught.value.__notes__[0]

    with pytest.raises(symfuse.PeerLostError, match="PE 1"):
        symfuse.spawn(lambda world: world.pe and os.kill(os.getpid(), signal.SIGKILL), pes=2)
    with pytest.raises(symfuse.InvalidArgumentError, match="pes is 0"):
        symfuse.spawn(print, pes=0)


def test_spawned_pes_die_with_a_caller_that_has_no_main_guard(tmp_path):
    source = """
        import os, time, symfuse
        symfuse.spawn(lambda world: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(600)), pes=2)
    """
    with subprocess.Popen([sys.executable, script(tmp_path, source)], stdout=subprocess.PIPE) as caller:
        pids = {int(caller.stdout.readline()) for _ in range(2)}
        caller.kill()
        assert len(pids) == 2
        assert caller.communicate(timeout=PATIENCE)[0] == b""  # The pipe ends when its last writer does.


TORCHRUN_SCRIPT = """
    import os, sys, torch, torch.distributed as dist, symfuse, symfuse.torch
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    sums = []
    for _ in range(2):
        with symfuse.init() as world:
            sums.append(world.all_reduce(torch.tensor(1 + world.pe)).item())
        dist.init_process_group("symfuse")
        dist.all_reduce(x := torch.tensor(10 + rank))
        sums.append(x.item())
        dist.destroy_process_group()
    if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
        sys.exit(1)
    os.write(1, f"{attempt} {rank} {sums}\\n".encode())
"""


def torchrun(*words):
    from torch.distributed.run import main

    main([str(word) for word in words])


def test_torchrun_with_a_restart_and_jobs_in_turn(tmp_path, capfd):
    path = script(tmp_path, TORCHRUN_SCRIPT)
    with reserved_port() as port:
        pass  # The store does not share a port.
    words = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}", path]
    assert forked(1, lambda _: torchrun(*words) or True) == [True]
    assert sorted(capfd.readouterr().out.splitlines()) == [f"1 {rank} [3, 21, 3, 21]" for rank in range(2)]


@pytest.mark.full
def test_torchrun_with_an_agent_for_each_node(tmp_path, capfd):
    path = script(tmp_path, TORCHRUN_SCRIPT)
    with reserved_port() as port:
        pass
    words = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", path]
    assert forked(2, lambda node: torchrun(f"--node-rank={node}", *words) or True) == [True, True]
    assert sorted(capfd.readouterr().out.splitlines()) == [f"0 {rank} [3, 21, 3, 21]" for rank in range(2)]


@pytest.mark.parametrize("inner", ["symfuse", "mpirun", "torchrun"])
def test_the_inner_of_two_launchers_starts_the_job(inner, tmp_path):
    path = script(
        tmp_path, "import os, symfuse; w = symfuse.init(); os.write(1, b'%d of %d,' % (w.pe, w.size)); w.close()"
    )
    with reserved_port() as port:
        pass
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launchers = {
        "symfuse": [sys.executable, "-m", "symfuse", "run", "-n"],
        "mpirun": [*MPIRUN, "-n"],
        "torchrun": [*torchrun, "--no-python", "--nproc-per-node"],
    }
    outer = "symfuse" if inner == "torchrun" else "torchrun"
    printed = command(*launchers[outer], 1, *launchers[inner], 2, sys.executable, path)
    assert sorted(printed.split(",")) == ["", "0 of 2", "1 of 2"]


def test_a_rank_that_never_joins_is_named(tmp_path):
    def member(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 0:
            with pytest.raises(symfuse.TimeoutError, match="waiting for PE 1"):
                symfuse.init(timeout=0.1)
        torch.distributed.barrier()
        return True

    assert forked(2, member) == [True, True]


def test_an_exception_in_the_callers_all_gather_is_raised():
    with pytest.raises(ZeroDivisionError):
        symfuse.init(pe=0, pes=2, all_gather=lambda mine: 1 / 0)
    with pytest.raises(symfuse.InvalidArgumentError, match="all_gather returned"):
        symfuse.init(pe=0, pes=2, all_gather=lambda mine: [mine])
    with pytest.raises(symfuse.InvalidArgumentError, match="threads is 'two'"):
        symfuse.init(threads="two")


def thread_names():
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]


def test_pytorch_and_the_library_share_one_set_of_threads():
    def member(_):
        torch.set_num_threads(5)
        scores = torch.randn(64, 4096)
        with symfuse.init(threads=3) as world:
            assert torch.get_num_threads() == 3
            torch.testing.assert_close(symfuse.topk(scores, 5, team=world)[0], scores.topk(5).values)
            assert "symfuse-worker" not in thread_names()
        assert torch.get_num_threads() == 5

        torch.set_num_threads(1)
        with symfuse.init(threads=3) as world:
            symfuse.topk(scores, 5, team=world)
            assert torch.get_num_threads() == 1
        return True

    assert forked(1, member) == [True]
