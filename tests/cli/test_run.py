import json
import signal
import subprocess
import sys

import pytest
from conftest import children, eventually, is_running


def python(code):
    return [sys.executable, "-c", f"import json, os, signal, sys, time\npe = int(os.environ['SYMFUSE_PE'])\n{code}"]


def test_each_pe_gets_its_identity_and_the_arguments_untouched(symfuse):
    code = "line = [pe, dict(os.environ), sys.argv[1:], sys.stdin.read()]; json.dump(line, open(f'{pe}', 'w'))"
    arguments = ["-n", "9", "--help", "-pes", "a b; $HOME", "", "--"]
    job = symfuse.start("run", "-np", 3, *python(code), *arguments, stdin=subprocess.PIPE)
    assert job.communicate("input") == ("", "")
    lines = [json.loads((symfuse.folder / str(pe)).read_text()) for pe in range(3)]
    assert [line[2:] for line in lines] == [[arguments, "input"], [arguments, ""], [arguments, ""]]
    shared = {tuple(line[1][f"SYMFUSE_{name}"] for name in ("PES", "RENDEZVOUS", "TOKEN")) for line in lines}
    ((pes, rendezvous, token),) = shared
    assert (pes, rendezvous.rpartition(":")[0], len(token)) == ("3", "tcp://127.0.0.1", 32)


@pytest.mark.parametrize(
    ("ending", "status", "saying"),
    [("sys.exit(7)", 7, "PE 1 exited with status 7"), ("os.kill(os.getpid(), 9)", 137, "PE 1 was killed by signal 9")],
)
def test_the_first_failure_ends_the_job_with_its_status(symfuse, ending, status, saying):
    code = f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if pe == 1: {ending}
if pe == 2: time.sleep(1); print("last words"); sys.exit(3)
time.sleep(1000)"""
    out, err = symfuse("run", "-n", 3, *python(code), status=status)
    assert out == "last words\n"
    assert saying in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_reach_every_pe(symfuse, number):
    code = f"signal.signal({number}, lambda *_: os._exit(40)); os.write(1, b'ready\\n'); time.sleep(1000)"
    job = symfuse.start("run", "-n", 2, "--", *python(code))
    assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    job.send_signal(number)
    assert job.wait(20) == 40


def test_pes_die_with_the_launcher(symfuse):
    job = symfuse.start("run", "-n", 2, "sleep", 1000)
    pes = children(job, 2)
    job.kill()
    assert eventually(lambda: not any(map(is_running, pes)))


def test_a_missing_program_is_named(symfuse):
    assert "cannot run ./nothing: No such file" in symfuse("run", "./nothing", status=127)[1]
    symfuse.refuses("run", "-n", 2, saying="needs a program")
    symfuse.refuses("run", "-n", 0, "true", saying='"0"')
