import json
import os
import pty
import resource
import signal

import numpy as np
import pytest
from conftest import PROGRAM, children, eventually, is_running
from moe_files import MoeCase

SMALL = ["moe", "-M", 9, "-K", 40, "-N", 24]


@pytest.mark.parametrize("data_type", range(5))
@pytest.mark.parametrize(("pes", "trans_b", "weight_nz"), [(1, 0, 0), (2, 1, 0), (3, 0, 1), (8, 1, 1)])
def test_files_give_numpys_result(symfuse, tmp_path, data_type, pes, trans_b, weight_nz):
    case = MoeCase(pes=pes, data_type=data_type, trans_b=trans_b, weight_nz=weight_nz)
    case.write(tmp_path / "in put")
    assert symfuse.json(*case.flags(), "--data", "in put")["verified"] is True
    got, want = case.outputs(tmp_path / "out"), case.expected()
    assert np.linalg.norm(got - want) <= [3e-4, 3e-3, 0, 0, 1e-6][data_type] * np.linalg.norm(want)


def test_the_reference_command_works_as_typed(symfuse):
    words = "moe -pes 2 -M 64 -K 7168 -N 4096 -expertPerPe 2 -dataType 2 -weightNz 1 -transB 0 --repeat 1"
    out, err = symfuse(*words.split())
    assert "M=64 K=7168 N=4096" in out
    assert "PASS" in out
    assert err == ""


def test_golden_files_decide_the_verdict(symfuse, tmp_path):
    case = MoeCase()
    case.write(tmp_path)
    for factor, status in [(1, 0), (1.03, 1), (np.nan, 1)]:
        golden = case.expected()
        golden[1, 3] *= factor
        for pe in range(2):
            golden[pe].tofile(tmp_path / f"unpermuted_token_{pe}.bin")
        report = symfuse.json(*case.flags(), env={"INPUT_PATH": str(tmp_path)}, status=status)
        assert report["verified"] is (status == 0)
    assert symfuse.json(*case.flags(), "--data", ".", "--no-verify")["verified"] is None


def test_rows_and_dropped_slots_are_reported(symfuse, tmp_path):
    case = MoeCase()
    case.write(tmp_path)
    rows = [int((case.ids == expert).any(axis=2).sum()) for expert in range(4)]
    assert symfuse.json(*case.flags(), "--data", ".")["rows_per_expert"] == rows
    report = symfuse.json(*case.flags(), "--data", ".", "--max-rows", 4)
    assert (report["dropped"], report["verified"]) == ((case.ids >= 0).sum() - 8, True)


def test_bad_files_are_named_and_nothing_is_written(symfuse, tmp_path):
    case = MoeCase()
    case.ids[1, 4, 0] = 4
    case.write(tmp_path)
    symfuse.refuses(*case.flags(), "--data", ".", saying="PE 1, token 4: expert id 4 is out of range")
    path = case.path(tmp_path, "matrix_a_1")
    path.write_bytes(b"abc")
    symfuse.refuses(*case.flags(), "--data", ".", saying=f"{path.name} has 3 bytes, but the flags imply 450")
    path.unlink()
    symfuse.refuses(*case.flags(), "--data", ".", saying=f"{path.name}: No such file")
    assert list((tmp_path / "out").iterdir()) == []


def test_an_output_is_written_whole_or_not_at_all(symfuse, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, 1 << 21))

    (tmp_path / "output_0.bin").write_text("earlier")
    words = ["moe", "--pes", 1, "-M", 2000, "-K", 600, "-N", 2, "--out", "."]
    env = {"SYMFUSE_WORKSPACE": "1M"}
    symfuse.refuses(*words, status=1, saying="output_0.bin: File too large", env=env, preexec_fn=limit_files)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("output_0.bin", "earlier")]


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("-N 7", "7 is odd"),
        ("-K 0", '"0"'),
        ("-M 1e3", '"1e3"'),
        ("-M -1", '"-1"'),
        ("-pes 513", "1 to 512"),
        ("-dataType 5", "int8-bf16"),
        ("-transB 2", '"2"'),
        ("--tokenz 4", "--tokenz"),
        ("-fpe 2", "--first-pe is 2"),
        ("--pes 3 --devices 0,1", "lists 2 devices"),
        ("--device tpu", "tpu"),
        ("-ipport localhost", "tcp://host:port"),
        ("--out /dev/null/x", "/dev/null/x"),
        ("-M 1099511627776 -K 1099511627776", "1099511627776 x 1099511627776"),
    ],
)
def test_bad_flags_are_named(symfuse, flags, saying):
    symfuse.refuses(*SMALL, *flags.split(), saying=saying)


def test_a_shape_beyond_memory_is_a_quick_error(symfuse):
    symfuse.refuses("moe", "-K", 10**6, "-N", 10**7, status=1, saying="out of memory: this shape needs")


def test_other_spellings_and_names_mean_the_same(symfuse, tmp_path):
    symfuse(*SMALL, "--pes", 3, "--data-type", 3, "--out", "a")
    words = "dispatch-gmm-combine --tokens 09 --hidden=40 --intermediate 12 -pe_table 6,7,1 -dataType=int8-bf16 --out b"
    symfuse(*words.split())
    symfuse(*SMALL, "--pes", 3, "--data-type", 3, "--out", "c", "--seed", 2, "-fnpu", 5, "--threads", 3)
    a, b, c = ((tmp_path / name / "output_2.bin").read_bytes() for name in "abc")
    assert a == b != c


def test_no_tokens_is_a_valid_shape(symfuse):
    assert symfuse.json(*SMALL, "-M", 0)["verified"] is True


def test_two_commands_form_one_job_and_must_agree(symfuse, rendezvous):
    words = [*SMALL, "-pes", 4, "-gnpus", 2, "-ipport", rendezvous]
    other = symfuse.start(*words, "-fpe", 2, "--json")
    assert symfuse.json(*words)["pes"] == 4
    assert json.loads(other.communicate()[0])["verified"] is True
    other = symfuse.start(*words, "-fpe", 2, "-M", 8)
    symfuse.refuses(*words, saying="PE 2 has moe M=8")
    assert other.wait() == 2


def test_a_pe_that_never_starts_is_named(symfuse, rendezvous):
    words = [*SMALL, "--pes", 3, "--local-pes", 2, "--rendezvous", rendezvous]
    symfuse.refuses(*words, env={"SYMFUSE_TIMEOUT": "1"}, status=1, saying="waiting for PE 2")


def test_under_the_launcher_it_is_one_pe(symfuse):
    assert symfuse.json("run", "-n", 3, PROGRAM, *SMALL)["pes"] == 3


@pytest.mark.parametrize("victims", ["one PE", "every PE", "the launcher"])
def test_a_killed_job_leaves_nothing_and_runs_again_at_once(symfuse, tmp_path, rendezvous, victims):
    before = set(os.listdir("/dev/shm"))
    words = [*SMALL, "--rendezvous", rendezvous, "--out", "."]
    job = symfuse.start(*words, "--repeat", 10**7)
    pes = children(job, 2)

    def has_workspace():
        with open(f"/proc/{pes[0]}/maps") as maps:
            return maps.read().count("memfd:symfuse") >= 3

    eventually(has_workspace)
    for pid in {"one PE": pes[1:], "every PE": pes, "the launcher": [job.pid]}[victims]:
        os.kill(pid, signal.SIGKILL)
    err = job.communicate(timeout=20)[1]
    assert job.returncode == (-9 if victims == "the launcher" else 1)
    assert victims != "one PE" or "PE 1 died" in err
    eventually(lambda: not any(map(is_running, pes)))
    assert (set(os.listdir("/dev/shm")), list(tmp_path.iterdir())) == (before, [])
    assert symfuse.json(*words)["verified"] is True


def test_progress_shows_on_a_terminal(symfuse):
    reader, terminal = pty.openpty()
    out, _ = symfuse(*SMALL, "--json", stderr=terminal, env={"TERM": "xterm"})
    shown = os.read(reader, 1 << 16).decode()
    assert "packing the weights" in shown
    assert shown.endswith("\r\x1b[K")
    assert json.loads(out)["seconds"] > 0


@pytest.mark.parametrize(
    ("command", "saying"),
    [
        ("moe -K 1 -N 33554434 --data-type bf16", "(half of -N) is 16777217, and the limit is 16777216"),
        ("moe -K 131072 -N 2", "-K is 131072, and the limit for int8 weights is 131071"),
        ("moe -K 1 -N 2 --experts-per-pe 524289", "experts on all PEs is 1048578, and the limit is 1048576"),
        ("moe -K 1 -N 2 --top-k 65537", "--top-k is 65537, and the limit is 65536"),
        ("matmul-all-reduce -M 1 -K 131072 -N 1 --type int8", "K is 131072, and the limit for int8 is 131071"),
    ],
)
def test_a_size_beyond_a_limit_is_refused_before_any_pe_starts(symfuse, command, saying):
    symfuse.refuses(*command.split(), saying=saying)
