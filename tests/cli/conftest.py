"""Runs the program that SYMFUSE_PROGRAM names, or build/bin/symfuse."""

import json
import os
import shlex
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("SYMFUSE_PROGRAM", ROOT / "build/bin/symfuse")).resolve()
# Open MPI's own traffic stays on this host.
MPIRUN = shlex.split("mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo")


class Program:
    path = PROGRAM

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *words, env=None, under=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
        words = [str(word) for word in (*under, PROGRAM, *words)]
        process = subprocess.Popen(words, cwd=self.folder, env={**os.environ, **(env or {})}, text=True, **options)
        self.started.append(process)
        return process

    def __call__(self, *words, status=0, **options):
        """Runs to the end, checks the exit status, and returns standard output and standard error."""
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=240)
        assert process.returncode == status, f"{out}\n{err}"
        return out, err

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options)[0])

    def refuses(self, *words, saying, status=2, **options):
        out, err = self(*words, status=status, **options)
        assert out == ""
        assert err.count("\n") == 1, err
        assert saying in err


@pytest.fixture
def symfuse(tmp_path):
    program = Program(tmp_path)
    yield program
    for process in program.started:
        process.kill()
        process.wait()


@pytest.fixture
def rendezvous():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def children(process, count):
    def all_started():
        pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return [int(pid) for pid in pids] if len(pids) == count else None

    return eventually(all_started)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
