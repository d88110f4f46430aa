import itertools
import os
import random
import subprocess

import pytest
from conftest import PROGRAM, ROOT
from machines import BINDINGS, control_group, cpus_in, described, on_cpus, two_cores


def shares(symfuse, pes, env):
    return [(pe["numa_nodes"], cpus_in(pe["cpus"])) for pe in symfuse.json("info", "-n", pes, env=env)["pes"]]


def sizes(symfuse, pes, packages):
    return [(nodes, len(cpus)) for nodes, cpus in shares(symfuse, pes, described(symfuse.folder, packages))]


def test_each_pe_gets_its_node_however_uneven_they_are(symfuse):
    assert sizes(symfuse, 2, [[[16]], [[15]]]) == [("0", 16), ("1", 15)]
    assert sizes(symfuse, 2, [[[1]], [[30]]]) == [("0", 1), ("1", 30)]
    assert sizes(symfuse, 6, [[[43], [43], [42]]] * 2) == list(zip("012345", [43, 43, 42] * 2, strict=True))


def test_cuts_follow_packages_and_caches_where_that_is_as_even(symfuse):
    assert [nodes for nodes, _ in sizes(symfuse, 4, [[[4]] * 3] * 2)] == ["0-1", "2", "3-4", "5"]
    assert sizes(symfuse, 2, [[[7, 8]]]) == [("0", 7), ("0", 8)]
    assert sizes(symfuse, 2, [[[8, 7]]]) == [("0", 8), ("0", 7)]
    assert sizes(symfuse, 2, [[[8, 8, 8]]]) == [("0", 12), ("0", 12)]


def most_for_the_smallest(nodes, pes):
    """The cores of the smallest share, if PEs have whole nodes in a row, or else parts of one. It tries every way."""
    if pes > len(nodes):
        ways = (way for way in itertools.product(range(1, pes + 1), repeat=len(nodes)) if sum(way) == pes)
        return max(min(cores // count for cores, count in zip(nodes, way, strict=True)) for way in ways)
    ways = ((0, *cuts, len(nodes)) for cuts in itertools.combinations(range(1, len(nodes)), pes - 1))
    return max(min(sum(nodes[first:end]) for first, end in itertools.pairwise(way)) for way in ways)


@pytest.mark.parametrize("seed", range(6))
def test_any_machine_is_shared_out_whole_and_as_evenly_as_its_nodes_allow(symfuse, seed):
    draw = random.Random(seed).randint
    packages = [[[draw(1, 4) for _ in range(draw(1, 2))] for _ in range(draw(1, 2))] for _ in range(2)]
    nodes = [sum(node) for package in packages for node in package]
    env = described(symfuse.folder, packages)
    for pes in range(1, sum(nodes) + 1):
        found = shares(symfuse, pes, env)
        assert [cpu for _, cpus in found for cpu in cpus] == list(range(sum(nodes)))
        assert min(len(cpus) for _, cpus in found) == most_for_the_smallest(nodes, pes)
        numbers = [node for own, _ in found for node in cpus_in(own)]
        assert len(numbers) == max(pes, len(nodes))  # No node is split while a PE spans two.
        for node in set(numbers):
            counts = [len(cpus) for own, cpus in found if node in cpus_in(own)]
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("machine", ["pack:2 [numa] [numa] core:8 pu:2", "[numa] pack:2 [numa] core:8 pu:2"])
def test_memory_without_cpus_gets_no_pe(symfuse, machine):
    info = symfuse.json("info", "-n", 2, env={"HWLOC_SYNTHETIC": machine})
    assert (info["numa_nodes"], info["pe_spans_numa_nodes"]) == (2, False)
    assert [pe["cpus"] for pe in info["pes"]] == ["0-15", "16-31"]
    assert info["recommended_pes"] == max(1, min(2, int(info["cpu_quota"] or 2)))


def test_no_more_pes_are_recommended_than_the_quota_has_cores(symfuse):
    env = {"HWLOC_SYNTHETIC": "pack:4 numa:1 core:4 pu:1"}
    with control_group(cores=1.5) as inside:
        assert symfuse.json("info", env=env, under=inside)["recommended_pes"] == 1
        assert "spans" not in symfuse("info", env=env, under=inside)[0]


@pytest.fixture(scope="module", params=["libgomp.so.1", "libomp.so.5"])
def openmp_program(request, tmp_path_factory):
    """GCC's code runs on LLVM's runtime too."""
    folder, library = tmp_path_factory.getbasetemp(), PROGRAM.parents[1] / "lib"
    if not os.path.isabs(subprocess.check_output(["c++", f"-print-file-name={request.param}"], text=True)):
        pytest.skip(f"{request.param} is not installed")
    if b"libasan" in (library / "libsymfuse.so").read_bytes():
        pytest.skip("the library needs a sanitizer's runtime")
    if not (code := folder / "openmp.o").exists():
        source = ROOT / "tests/cli/openmp.cpp"
        subprocess.run(["c++", "-std=c++20", "-fopenmp", f"-I{ROOT}/include", "-c", source, "-o", code], check=True)
    flags = [f"-L{library}", f"-Wl,-rpath,{library}", "-lsymfuse", f"-l:{request.param}"]
    subprocess.run(["c++", code, "-o", program := folder / f"on-{request.param}", *flags], check=True)
    return program


@pytest.mark.parametrize("binding", BINDINGS, ids=str)
def test_a_program_that_openmp_has_bound_shares_out_the_cores_it_started_with(symfuse, openmp_program, binding):
    first, second = two_cores()

    def printed(pes, *words, cpus=(first, second)):
        return sorted(symfuse("run", "-n", pes, *words, openmp_program, **on_cpus(cpus, binding))[0].splitlines())

    def line(pe, *cpus):
        listed = " ".join(map(str, cpus))
        return f"PE {pe} has {len(cpus)} cores: {listed}; lent threads: {listed}; second job: {listed}"

    assert printed(2) == [line(0, first), line(1, second)]
    assert printed(1) == [line(0, first, second)]
    if "GOMP_CPU_AFFINITY" in binding and "gomp" in openmp_program.name:
        return  # This runtime moves the program onto the listed CPUs, wherever it was started.
    assert printed(2, cpus=[second]) == [line(0, second), line(1, second)]
    swapped = f'exec taskset -c $((SYMFUSE_PE ? {first} : {second})) "$0"'
    assert printed(2, "sh", "-c", swapped) == [line(0, second), line(1, first)]
