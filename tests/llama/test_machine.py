import os
from pathlib import Path

import pytest
from conftest import ROOT
from machines import BINDINGS, control_group, on_cpus, two_cores
from test_libraries import plant_libraries, unsafe_search_paths

from .driver import BACKEND, workers_of
from .models import QWEN3MOE
from .tolerance import assert_same_bits


def test_neither_llama_cpp_nor_the_back_end_loads_from_the_current_folder(driver):
    assert unsafe_search_paths(ROOT / "build-llama/bin", BACKEND.parent) == {}
    plant_libraries(driver.folder)
    assert "run on symfuse" in driver(QWEN3MOE, pes=2).err


@pytest.mark.parametrize("binding", [*BINDINGS, {"GOMP_CPU_AFFINITY": "{0} {1} 4000"}], ids=str)
def test_pes_share_out_the_cores_although_openmp_has_bound_the_program(driver, binding):
    cores = two_cores()
    process = driver.start_paused(QWEN3MOE, pes=2, **on_cpus(cores, binding))
    for pid, core in zip([process.pid, *workers_of(process, 1)], cores, strict=True):
        threads = Path(f"/proc/{pid}/task").iterdir()
        assert set().union(*(os.sched_getaffinity(int(thread.name)) for thread in threads)) == {core}
    driver.finish(process)


def test_the_default_is_a_pe_for_each_node_with_cpus_within_the_quota(symfuse):
    def default(**options):
        env = {"HWLOC_SYNTHETIC": "pack:2 [numa] [numa] core:8 pu:2"}
        return int(symfuse("llama", "printenv", "SYMFUSE_LLAMA_PES", env=env, **options)[0])

    assert default() == max(1, min(2, int(symfuse.json("info")["cpu_quota"] or 2)))
    with control_group(cores=1.5) as inside:
        assert default(under=inside) == 1


def test_a_worker_with_a_lesser_instruction_set_sets_that_of_the_job(driver, symfuse, rendezvous):
    portable = {"SYMFUSE_ISA": "portable"}
    expected = driver(QWEN3MOE, env=portable).logits
    worker = symfuse.start("llama", "--pes", 2, "--rendezvous", rendezvous, "--first-pe", 1, env=portable)
    run = driver(QWEN3MOE, pes=2, job=["--rendezvous", rendezvous, "--local-pes", 1])
    assert "run on symfuse with portable, on 2 PEs" in run.err
    assert_same_bits(run.logits, expected)
    assert worker.wait(timeout=60) == 0
