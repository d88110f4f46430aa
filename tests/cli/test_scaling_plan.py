"""What `scripts/bench.sh scaling` would run on machines larger than this one."""

import importlib

import pytest
from conftest import ROOT

GIB = 1 << 30


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("scaling_plan")


def machine(symfuse, topology, **changes):
    fixed = {"cpu_quota": None, "available_bytes": 256 * GIB, **changes}
    return lambda pes: symfuse.json("info", "-n", pes, env={"HWLOC_SYNTHETIC": topology}) | fixed


def test_one_pe_grows_by_whole_cores_and_fills_a_numa_node_first(symfuse, plan):
    topology = "package:2 numa:1 l3:2 core:3 pu:2(indexes=2*12:1*2)"  # CPUs n and n + 12 share a core.
    jobs = plan.jobs_by_threads(machine(symfuse, topology))
    assert [job.cpus for job in jobs] == [{*range(n), *range(12, 12 + n)} for n in (1, 2, 4, 6, 8, 12)]
    jobs = plan.jobs_by_threads(machine(symfuse, topology, cpu_quota=3.5))
    assert [len(job.cpus) for job in jobs] == [2, 4, 6]


def test_pes_share_all_cores_as_far_as_the_memory_goes(symfuse, plan):
    topology = "package:2 numa:3 l3:2 core:2 pu:1"
    jobs = plan.jobs_by_pes(machine(symfuse, topology), 4 * GIB)
    counts = [2, 4, 6, 8, 12, 16]
    assert [(job.placement, job.pes) for job in jobs] == [(kind, n) for kind in ("sliced", "whole") for n in counts]
    assert {job.cpus for job in jobs} == {frozenset(range(24))}
    jobs = plan.jobs_by_pes(machine(symfuse, topology, available_bytes=5 * GIB), 4 * GIB)
    assert {job.pes for job in jobs} == {2, 4}


def test_a_cache_that_cores_share_counts_once(plan, tmp_path):
    assert plan.cache_bytes(tmp_path) == GIB
    for cpu in range(4):
        for index, size, cpus in [(2, "1024K", f"{cpu}"), (3, "98304K", ["0-1", "2-3"][cpu // 2])]:
            folder = tmp_path / f"cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            (folder / "size").write_text(f"{size}\n")
            (folder / "shared_cpu_list").write_text(f"{cpus}\n")
    assert plan.cache_bytes(tmp_path) == (4 + 2 * 96) << 20


def test_the_weights_exceed_the_caches_and_fit_the_memory(plan):
    def gibibytes(available):
        return plan.count_layers("q4_k", GIB, available * GIB) * plan.LAYER_BYTES["q4_k"] / GIB

    assert 4 <= gibibytes(256) < 4.4
    assert 2 <= gibibytes(6) <= 3
    with pytest.raises(MemoryError, match=r"need 4\.4 GiB of memory, and 3\.0 GiB is available"):
        gibibytes(3)
