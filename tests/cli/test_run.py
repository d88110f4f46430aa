import json
import os
import signal
import subprocess
import sys
import time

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


@pytest.mark.parametrize("absent", [0, 1])
def test_a_pe_that_ends_before_init_is_named(symfuse, absent):
    script = f'[ "$SYMFUSE_PE" = {absent} ] || exec "$0" allgather --count 1'
    start = time.monotonic()
    _, err = symfuse("run", "-n", 3, "sh", "-c", script, symfuse.path, status=1, env={"SYMFUSE_TIMEOUT": "20"})
    assert time.monotonic() - start < 2
    assert err.count(f"init: PE {absent} ended before it had joined") == 2


def test_the_pes_of_another_command_hear_of_it_too(symfuse, rendezvous):
    job = ["run", "-n", 3, "--rendezvous", rendezvous]
    first = symfuse.start(*job, "--local-pes", 1, symfuse.path, "allgather", "--count", 1)
    script = '[ "$SYMFUSE_PE" = 1 ] && exec sleep 1; exec "$0" allgather --count 1'
    symfuse(*job, "--first-pe", 1, "sh", "-c", script, symfuse.path, status=1, env={"SYMFUSE_TIMEOUT": "20"})
    assert "init: PE 1 ended before it had joined" in first.communicate(timeout=20)[1]


def test_a_job_starts_where_only_bind_reads_the_option_to_reuse_a_port(symfuse, tmp_path):
    """As under gVisor."""
    (tmp_path / "late.c").write_text("""
        #include <netinet/in.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int setsockopt(int socket, int level, int option, const void* value, socklen_t length) {
          struct sockaddr_in address = {0};
          getsockname(socket, (struct sockaddr*)&address, &(socklen_t){sizeof address});
          if (level == SOL_SOCKET && option == SO_REUSEADDR && address.sin_port != 0) return 0;
          return syscall(SYS_setsockopt, socket, level, option, value, length);
        }""")
    subprocess.run(["cc", "-shared", "-fPIC", "late.c", "-o", "late.so"], cwd=tmp_path, check=True)
    sanitizer = "verify_asan_link_order=0:" + os.environ.get("ASAN_OPTIONS", "")
    env = {"LD_PRELOAD": str(tmp_path / "late.so"), "ASAN_OPTIONS": sanitizer, "SYMFUSE_TIMEOUT": "5"}
    assert symfuse.json("allgather", "--count", 1, env=env)["verified"] is True


@pytest.mark.parametrize("transport", ["tls", "ucx"])
@pytest.mark.parametrize("limit", [12, 18, 22, 40])
def test_too_few_descriptors_are_an_error_that_names_the_limit(symfuse, limit, transport):
    under = ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]
    words = ["allgather", "--count", 1, "--pes", 4]
    symfuse.refuses(*words, under=under, env={"SYMFUSE_TRANSPORT": transport}, status=1, saying="the limit (ulimit -n)")
