"""Jobs that mpirun, torchrun and srun start."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from conftest import MPIRUN, ROOT

MOE = ["moe", "-M", 20, "-K", 64, "-N", 32, "--json"]


def torchrun(pes, rendezvous):
    port = rendezvous.rpartition(":")[2]
    words = f"--no-python --nproc-per-node {pes} --master-addr 127.0.0.1 --master-port {port}".split()
    return [sys.executable, "-m", "torch.distributed.run", *words]


@pytest.mark.parametrize(("pes", "transport"), [(2, "auto"), (3, "tls"), (2, "ucx")])
def test_under_mpirun_a_workload_is_one_pe(symfuse, pes, transport):
    report = symfuse.json(*MOE, under=[*MPIRUN, "-n", pes], env={"SYMFUSE_TRANSPORT": transport})
    assert (report["pes"], report["verified"]) == (pes, True)


def test_under_mpirun_all_pes_have_a_token_or_none(symfuse):
    script = 'if [ "$PMIX_RANK" = 0 ]; then export SYMFUSE_TOKEN=secret; fi; exec "$@"'
    _, err = symfuse(
        *MOE, under=[*MPIRUN, "-n", 2, "sh", "-c", script, "sh"], env={"SYMFUSE_TRANSPORT": "tls"}, status=2
    )
    assert re.search(r"PE 1 has no SYMFUSE_TOKEN.*-x SYMFUSE_TOKEN", err)


def test_under_mpirun_a_pe_that_never_joins_is_named(symfuse):
    script = 'if [ "$PMIX_RANK" = 1 ]; then exec sleep 60; else exec "$@"; fi'
    _, err = symfuse(*MOE, under=[*MPIRUN, "-n", 2, "sh", "-c", script, "sh"], env={"SYMFUSE_TIMEOUT": "1"}, status=1)
    assert "timed out waiting for PE 1 under mpirun" in err


def test_under_torchrun_jobs_in_turn_meet_in_its_store(symfuse, rendezvous):
    # First PEs 0 and 1 give up on a job, and leave its keys behind.
    script = 'if [ "$RANK" != 2 ]; then SYMFUSE_TIMEOUT=1 "$@"; touch "$RANK"; fi\n'
    script += 'until [ -e 0 ] && [ -e 1 ]; do sleep 0.1; done; "$@" && "$@"'
    out, err = symfuse(*MOE, under=[*torchrun(3, rendezvous), "sh", "-c", script, "sh"])
    assert re.search(r"timed out waiting for PEs? (1 and )?2 under torchrun", err)
    assert [(report["pes"], report["verified"]) for report in map(json.loads, out.splitlines())] == [(3, True)] * 2


def test_srun_without_pmix_needs_a_rendezvous(symfuse, rendezvous):
    def task(pe, **more):
        return {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(pe), **more}

    symfuse.refuses(*MOE, env=task(0), saying="srun --mpi=pmix")
    symfuse.refuses(*MOE, "--pes", 3, env=task(0), saying="--pes is 3, but srun started 2")
    other = symfuse.start(*MOE, env=task(1, SYMFUSE_RENDEZVOUS=rendezvous))
    assert symfuse.json(*MOE, "--rendezvous", rendezvous, env=task(0))["verified"] is True
    assert other.communicate(timeout=60) == ("", "")
    assert symfuse.json(*MOE, env={"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"})["pes"] == 2  # A mere shell.


def run_with_mpi(source, folder, ranks, *options):
    library = ROOT / "build/lib"
    flags = [f"-I{ROOT / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lsymfuse", "-DOMPI_SKIP_MPICXX"]
    subprocess.run(["mpicxx", "-std=c++20", source, "-o", folder / "program", *flags], check=True)
    words = [*MPIRUN, *options, "-n", str(ranks), folder / "program"]
    return sorted(subprocess.run(words, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout.splitlines())


def test_a_job_starts_from_an_mpi_communicator(tmp_path):
    assert run_with_mpi(ROOT / "examples/mpi/communicator.cpp", tmp_path, 4) == [
        f"rank {rank} is PE {rank // 2}, and its job's ranks add up to {2 + 2 * (rank % 2)}" for rank in range(4)
    ]


def test_jobs_start_before_during_and_after_mpi(tmp_path):
    (tmp_path / "program.cpp").write_text("""
        #include <mpi.h>
        #include <symfuse/init.h>
        int main() {
          int pes = symfuse::init().size();
          MPI_Init(nullptr, nullptr);
          pes += symfuse::init().size();
          MPI_Finalize();
          std::printf("%d\\n", pes + symfuse::init().size());
        }""")
    assert run_with_mpi(tmp_path / "program.cpp", tmp_path, 2) == ["6", "6"]


def test_ucx_says_nothing_when_mpi_has_loaded_it(tmp_path):
    (tmp_path / "program.cpp").write_text("""
        #include <mpi.h>
        #include <symfuse/init.h>
        int main() {
          MPI_Init(nullptr, nullptr);
          symfuse::init({.transport = "ucx"}).close();
          MPI_Finalize();
        }""")
    on_ucx = shlex.split("-x UCX_NET_DEVICES=lo --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any")
    assert run_with_mpi(tmp_path / "program.cpp", tmp_path, 2, *on_ucx) == []
