"""One launcher under another: the inner one starts the job.

`symfuse run` and Open MPI are real. The others are stand-ins that set their variables. Like the real ones, those of
Slurm and MPICH leave the starting to a daemon, which has none of the environment that it hands on.
"""

import itertools
import json
import shutil
import sys

import pytest
from conftest import MPIRUN, PROGRAM

STAND_IN = """
import json, os, subprocess, sys
daemon, variables, count, *command = sys.argv[1:]
def start(pe):
    own = os.environ | {name: value.format(pe=pe, pes=count) for name, value in json.loads(variables).items()}
    if not daemon:
        return subprocess.Popen(command, env=own)
    words = [f"{name}={value}" for name, value in own.items()]
    return subprocess.Popen([daemon, "-c", 'env "$@"; exit $?', daemon, *words, *command], env={})
sys.exit(max([task.wait() for task in [start(pe) for pe in range(int(count))]]))
"""
STAND_INS = {
    "torchrun": ("", {"TORCHELASTIC_RUN_ID": "none", "RANK": "{pe}", "WORLD_SIZE": "{pes}"}),
    "mpich": ("hydra_pmi_proxy", {"PMI_RANK": "{pe}", "PMI_SIZE": "{pes}"}),
    "srun": ("slurmstepd", {"SLURM_PROCID": "{pe}", "SLURM_STEP_NUM_TASKS": "{pes}"}),
}
LAUNCHERS = ["symfuse", "openmpi", *STAND_INS]
WORKLOAD = ["allgather", "--count", 1, "--repeat", 1, "--json"]


def command(launcher, count, folder):
    if launcher == "symfuse":
        return [PROGRAM, "run", "-n", count]
    if launcher == "openmpi":
        return [*MPIRUN, "-n", count]
    daemon, variables = STAND_INS[launcher]
    if daemon:
        daemon = shutil.copy(shutil.which("sh"), folder / daemon)
    return [sys.executable, "-S", "-c", STAND_IN, daemon, json.dumps(variables), count]


def sizes_of_jobs(out):
    return [json.loads(line)["pes"] for line in out.splitlines()]


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(LAUNCHERS, 2)))
def test_the_inner_launcher_numbers_the_pes(symfuse, rendezvous, outer, inner):
    meeting = ["env", f"SYMFUSE_RENDEZVOUS={rendezvous}"] if inner in STAND_INS else []
    under = [*command(outer, 1, symfuse.folder), *meeting, *command(inner, 3, symfuse.folder)]
    assert sizes_of_jobs(symfuse(*WORKLOAD, under=under, env={"SYMFUSE_TIMEOUT": "20"})[0]) == [3]


def test_jobs_under_the_pes_of_another_do_not_meet_at_its_rendezvous(symfuse):
    apart = ["sh", "-c", 'mkdir "$SYMFUSE_PE" && TMPDIR="$PWD/$SYMFUSE_PE" exec "$@"', "sh"]  # For mpirun's own files.
    under = [*command("symfuse", 2, symfuse.folder), *apart, *command("openmpi", 3, symfuse.folder)]
    assert sizes_of_jobs(symfuse(*WORKLOAD, under=under, env={"SYMFUSE_TIMEOUT": "20"})[0]) == [3, 3]


@pytest.mark.parametrize("inner", ["mpich", "srun"])
def test_the_pmix_of_an_outer_launcher_is_not_used(symfuse, inner):
    under = [*command("openmpi", 1, symfuse.folder), *command(inner, 2, symfuse.folder)]
    assert "offers no PMIx" in symfuse(*WORKLOAD, under=under, status=2)[1]


def test_an_inner_launcher_of_one_process_only_places_it(symfuse):
    under = [*command("symfuse", 3, symfuse.folder), *command("mpich", 1, symfuse.folder)]
    assert sizes_of_jobs(symfuse(*WORKLOAD, under=under)[0]) == [3]


@pytest.mark.parametrize("tasks", ["1", "2"])
def test_without_a_trace_of_who_set_them_mpich_counts_as_inside_slurm(symfuse, rendezvous, tasks):
    shared = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": "0", "PMI_SIZE": "3", "SYMFUSE_RENDEZVOUS": rendezvous}
    pes = [symfuse.start(*WORKLOAD, env=shared | {"PMI_RANK": str(pe)}) for pe in range(3)]
    assert sizes_of_jobs("".join(pe.communicate(timeout=60)[0] for pe in pes)) == [3]
