"""An unmodified llama-server on loopback, started through `symfuse llama`."""

import http.client
import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from conftest import PROGRAM, ROOT, eventually, is_running

from .driver import BACKEND, CONDA, CONDA_BACKEND, Trace, launcher_of, start_up_lines, workers_of


@dataclass(frozen=True)
class Build:
    """A folder of llama.cpp's programs, and the back end that fits them."""

    folder: Path
    backend: Path

    def words(self, program):
        return ["--backend", self.backend, self.folder / program]


CONDA_BUILD = Build(CONDA / "bin", CONDA_BACKEND)
PINNED_BUILD = Build(ROOT / "build-llama/bin", BACKEND)


class Server:
    """`job` is flags for `symfuse llama`. With 0 PEs the server runs by itself."""

    def __init__(self, folder, build, *flags, pes=None, job=(), env=None, under=()):
        self.log, self.trace, self.pes = folder / "server.log", Trace(folder / "trace.json"), pes
        words = [PROGRAM, "llama", *(["--pes", pes] if pes else []), *job, *build.words("llama-server")]
        words = [*under, *(words[-1:] if pes == 0 else words)]
        words += ["--host", "127.0.0.1", "--port", 0, "--offline", "--threads", 1, *flags]
        env = {**os.environ, "LLAMA_CACHE": str(folder / "cache"), **(env or {})}
        self.log.unlink(missing_ok=True)  # An earlier server may still write to it.
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen([str(word) for word in words], cwd=folder, env=env, **streams)
        self.port, self.launcher, self.workers, self.handles = None, None, [], []

    def close(self):
        """Leaves nothing behind even if a test fails. A handle, unlike a process id, cannot come to mean another."""
        self.process.kill()
        self.process.wait()
        for handle in self.handles:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)

    def output(self):
        return self.log.read_text(errors="replace")

    def said(self):
        """symfuse's lines, but for those at start-up."""
        return [line for line in re.findall(r"symfuse: (.*)", self.output()) if "weights run on symfuse" not in line]

    def find_workers(self):
        if self.launcher is None:
            self.launcher, self.workers = launcher_of(self.process), workers_of(self.process, self.pes - 1)
            self.handles = [os.pidfd_open(pid) for pid in (self.launcher, *self.workers)]
        return self

    def wait_until_ready(self):
        def announced_port():
            assert self.process.poll() is None, self.output()
            return re.search(r"listening on http://127\.0\.0\.1:(\d+)\s", self.output())

        self.port = int(eventually(announced_port)[1])
        return self

    def send(self, request, path="/v1/chat/completions"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=100)
        connection.request("POST", path, json.dumps(request))
        return closing(connection)

    def post(self, path, request):
        with self.send(request, path) as connection:
            return read_answer(connection)

    def chat(self, prompt, tokens, **settings):
        return self.post("/v1/chat/completions", chat_request(prompt, tokens) | settings)

    def chat_at_once(self, prompts, tokens):
        """The server stands still while they are sent, so that it cannot finish one before the next has come."""
        with ExitStack() as stack:
            self.process.send_signal(signal.SIGSTOP)
            connections = [stack.enter_context(self.send(chat_request(prompt, tokens))) for prompt in prompts]
            self.process.send_signal(signal.SIGCONT)
            return [read_answer(connection) for connection in connections]

    def wait_for_end(self, seconds):
        """Returns the status, once no process of the job is left."""
        status = self.process.wait(timeout=seconds)
        eventually(lambda: not any(is_running(pid) for pid in (self.launcher, *self.workers) if pid))
        return status

    def stop(self):
        """Returns the lines at start-up. A trace is there afterwards."""
        self.process.terminate()
        assert self.wait_for_end(60) == 0, self.output()
        return start_up_lines(self.output())


def chat_request(prompt, tokens):
    """A random model writes bytes that are no text, so a grammar keeps it to letters, without end."""
    settings = {"max_tokens": tokens, "temperature": 0, "grammar": "root ::= [a-z] root"}
    return {"messages": [{"role": "user", "content": prompt}], **settings}


def read_answer(connection):
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == 200, answer
    return answer


def text_of(answer):
    return answer["choices"][0]["message"]["content"]
