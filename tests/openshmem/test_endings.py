import os
import re
import socket
import subprocess

import pytest
from installed import PROGRAMS, Installed, run

TRANSPORTS = ["shm", "tls"]
ADDRESS = "the address 0x[0-9a-f]+"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("openshmem"))


@pytest.fixture(scope="module")
def program(installed):
    return installed.build(PROGRAMS / "endings.c")


@pytest.fixture
def job(installed, program):
    return lambda pes, *words, status=1, **env: installed.launch(pes, program, *words, status=status, env=env)


MISUSE = {
    "stack": f"shmem_long_put: {ADDRESS} is not symmetric",
    "null": "shmem_long_atomic_inc: the address 0x0 is not symmetric",
    "null-source": "shmem_putmem: the local buffer is a null pointer",
    "constant": f"shmem_long_p: {ADDRESS} is in a constant",
    "too-long": "shmem_long_get: 8589934592 bytes at 0x[0-9a-f]+ run past the end",
    "negative-length": "shmem_long_put_nbi: 18446744073709551615 elements of 8 bytes overflow",
    "stride": "shmem_long_iput: 8589934600 bytes at 0x[0-9a-f]+ run past the end",
    "pe": "shmem_long_g: PE 2 is out of range; the job has PEs 0 to 1",
    "negative-pe": "shmem_ctx_long_atomic_fetch: PE -1 is out of range",
    "unaligned": f"shmem_long_atomic_add: {ADDRESS} is not aligned to 8 bytes",
    "wait-on-stack": f"shmem_long_wait_until: {ADDRESS} is not symmetric",
    "comparison": "shmem_long_test: cmp is 77",
    "signal-op": "shmem_long_put_signal: sig_op is 77",
    "free": f"shmem_free: {ADDRESS} is not one from shmem_malloc",
    "other-block": "shmem_free: PEs disagree",
    "unlock": "shmem_clear_lock: this PE does not hold the lock at 0x",
    "relock": "shmem_set_lock: this PE holds the lock at 0x[0-9a-f]+ already",
    "root": "shmem_long_broadcast: PE_root is 2, expected 0 to 1",
    "reduce-to-stack": f"shmem_long_sum_reduce: {ADDRESS} is not symmetric",
    "other-call": "shmem_long_sum_reduce: .*PEs disagree",
    "invalid-team": "shmem_team_sync: the team is SHMEM_TEAM_INVALID",
    "destroyed-team": "shmem_team_my_pe: the team 0x[0-9a-f]+ has been destroyed",
    "destroyed-context": "shmem_ctx_long_p: the context 0x[0-9a-f]+ has been destroyed",
    "destroy-world": "shmem_team_destroy: SHMEM_TEAM_WORLD cannot be destroyed",
    "set-range": "shmem_barrier: the active set of PE_start 1, logPE_stride 0 and PE_size 2 is out of range",
    "not-in-set": "shmem_barrier: this PE is not in the active set",
    "before-init": "shmem_barrier_all: it was called before shmem_init",
    "my-pe-before-init": "shmem_my_pe: it was called before shmem_init",
    "thread-level": "shmem_init_thread: 77 is not a thread level",
}


@pytest.mark.parametrize("scenario", MISUSE)
def test_misuse_ends_the_job_with_the_routine_and_the_value(job, scenario):
    result = job(2, scenario, "barrier", 0)
    assert re.search(f"^symfuse: (PE 1: )?{MISUSE[scenario]}", result.stderr, re.MULTILINE), result.stderr
    assert "ended" not in result.stdout


def test_a_call_after_finalize_is_misuse(job):
    assert "shmem_quiet: it was called after shmem_finalize" in job(2, "after-finalize", "not", 0).stderr


def test_a_forked_child_is_not_a_pe_and_does_the_job_no_harm(job):
    result = job(2, "fork", "not", 0, status=0)
    assert result.stderr.count("shmem_quiet: it was called in a forked child") == 2
    assert result.stdout.count("ended") == 2


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("status", [0, 7])
def test_global_exit_ends_every_pe_with_its_output_flushed(job, transport, status):
    ways = ["barrier", "flag", "test", "elsewhere"]
    result = job(5, "global-exit", *ways, status, status=status, SYMFUSE_TRANSPORT=transport)
    assert sorted(result.stdout.splitlines()) == [f"PE {pe} began" for pe in range(5)]
    assert re.fullmatch(r"symfuse: PE \d exited with status 7\n" if status else "", result.stderr)


def test_global_exit_with_status_zero_is_a_success_under_mpirun(program):
    options = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3"
    assert run("mpirun", *options.split(), program, "global-exit", "barrier", "elsewhere", 0).stdout.count("began") == 3


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_kind_of_wait_ends_when_a_peer_dies_without_a_launcher(program, transport):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    ways = ["flag", "lock", "test", "barrier", "elsewhere"]
    env = {**os.environ, "SYMFUSE_PES": "6", "SYMFUSE_RENDEZVOUS": rendezvous, "SYMFUSE_TRANSPORT": transport}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    pes = [
        subprocess.Popen([program, "kill", *ways, "0"], env=env | {"SYMFUSE_PE": str(pe)}, **options) for pe in range(6)
    ]
    try:
        for survivor in pes[:-1]:
            assert "PE 5 died" in survivor.communicate(timeout=60)[1]
            assert survivor.returncode == 1
    finally:
        for pe in pes:
            pe.kill()
            pe.communicate()


def test_a_failed_exit_is_reported_and_keeps_its_status(job):
    result = job(3, "exit", "barrier", "elsewhere", 3, status=3)
    assert result.stderr.count("PE 2 aborted the job: it exited before shmem_finalize with status 3") == 2


def test_a_wait_that_nobody_is_left_to_end_fails(job):
    assert "shmem_long_wait_until: all other PEs have finalized" in job(2, "exit", "flag", 0).stderr


def test_a_wait_for_a_flag_outlasts_the_deadline_of_collectives(job):
    assert job(2, "late", "flag", 0, status=0, SYMFUSE_TIMEOUT="3").stdout.count("ended") == 2


def test_a_wait_for_a_flag_has_a_deadline_if_one_is_set(job):
    result = job(2, "stall", "flag", 0, SYMFUSE_WAIT_TIMEOUT="0.1")
    assert "PE 0: shmem_long_wait_until: timed out after 0.1 s" in result.stderr


def test_an_active_set_names_the_pe_that_never_came(job):
    result = job(3, "stall", "set", "elsewhere", 0, SYMFUSE_TIMEOUT="3")
    assert "PE 0: shmem_barrier: timed out after 3 s waiting for PE 2" in result.stderr


@pytest.mark.parametrize("prefix", ["SHMEM", "SMA"])
def test_the_standard_variables(job, prefix):
    def output(status=0, **env):
        result = job(2, "none", "not", 0, status=status, **{f"{prefix}_{name}": value for name, value in env.items()})
        return result.stdout + result.stderr

    assert "OpenSHMEM" not in output(SYMMETRIC_SIZE=".5Mb")
    assert output(VERSION="").count("OpenSHMEM 1.5") == 1
    assert re.search(f"{prefix}_SYMMETRIC_SIZE +3.1t", output(INFO="1", SYMMETRIC_SIZE="3.1t"))
    assert output(DEBUG="1").count("bytes of symmetric globals") == 2
    for bad in ["lots", "-1", "3x"]:
        assert f'shmem_init: {prefix}_SYMMETRIC_SIZE is "{bad}"' in output(status=1, SYMMETRIC_SIZE=bad)


def test_a_program_runs_alone_without_a_launcher(program):
    assert run(program, "none", "not", 0).stdout == "PE 0 began\nPE 0 ended\n"


def test_new_sync_arrays_do_not_pile_up_teams(installed):
    grown = installed.launch(2, installed.build(PROGRAMS / "many_syncs.c")).stdout.split()
    assert len(grown) == 2
    assert max(map(int, grown)) < 5
