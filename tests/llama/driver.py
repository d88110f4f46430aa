"""Runs llama_logits, with and without symfuse, and reads what it leaves."""

import json
import re
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import PROGRAM, ROOT, children, eventually

from .model_files import write_adapter, write_model

DRIVER = PROGRAM.with_name("llama_logits")
CONDA = ROOT / "build-llama-conda"
BACKEND = PROGRAM.parents[1] / "lib/libggml-symfuse.so"
CONDA_BACKEND = BACKEND.with_name("libggml-symfuse-conda.so")

SINGLES = 6  # The last tokens come one at a time.
PASSES = 1 + SINGLES
TOKENS = tuple(np.random.default_rng(0).integers(0, 300, 37 + SINGLES))
LONG = tuple(np.random.default_rng(1).integers(0, 300, 650 + SINGLES))  # More than one of llama.cpp's batches.


def each_of(models):
    return pytest.mark.parametrize("model", models.values(), ids=models.keys())


class Stock:
    """The files of the models, and what llama.cpp makes of them by itself. Each is made once."""

    def __init__(self, folder):
        self.folder = folder
        self.path, self.adapter, self.logits = cache(self.path), cache(self.adapter), cache(self.logits)

    def new_path(self):
        return self.folder / f"{len(list(self.folder.glob('*.gguf')))}.gguf"

    def path(self, model, dequantized=False):
        write_model(model, path := self.new_path(), dequantized=dequantized)
        return path

    def adapter(self, model, *stems):
        write_adapter(model, path := self.new_path(), stems)
        return path

    def logits(self, model, *flags, tokens=TOKENS, dequantized=False):
        words = [DRIVER, *write_tokens(self.folder, tokens), *flags, self.path(model, dequantized)]
        subprocess.run([str(word) for word in words], cwd=self.folder, check=True, timeout=120)
        return read_logits(self.folder, tokens)

    def exact(self, model, *flags, tokens=TOKENS):
        return self.logits(model, *flags, "--cache", "f32", tokens=tokens, dequantized=True)


@dataclass
class Run:
    logits: np.ndarray
    err: str
    trace: "Trace"


class Driver:
    """llama_logits on symfuse. `job` is flags for `symfuse llama`."""

    def __init__(self, symfuse, stock):
        self.symfuse, self.stock, self.folder = symfuse, stock, symfuse.folder
        self.timeout = 120

    def start(self, model, *flags, pes=1, job=(), tokens=TOKENS, env=None, **options):
        path = model if isinstance(model, Path) else self.stock.path(model)
        for stale in [*self.folder.glob("logits.*.bin"), self.folder / "trace.json"]:
            stale.unlink(missing_ok=True)
        words = ["llama", "--pes", pes, *job, DRIVER, *write_tokens(self.folder, tokens), *flags, path]
        return self.symfuse.start(*words, env={"SYMFUSE_TRACE": "trace.json", **(env or {})}, **options)

    def start_paused(self, model, *flags, loaded=None, **options):
        """After the prompt, or once that fraction of the model has `loaded`."""
        pause = ["--pause"] if loaded is None else ["--pause-at", loaded]
        process = self.start(model, *pause, *flags, stdin=subprocess.PIPE, **options)
        assert process.stdout.readline() == "paused\n", process.communicate(timeout=60)
        return process

    def finish(self, process, tokens=TOKENS):
        """The workers share the program's standard error, so they have ended too when this returns."""
        _, err = process.communicate(timeout=self.timeout)
        assert process.returncode == 0, err
        return Run(read_logits(self.folder, tokens), err, Trace(self.folder / "trace.json"))

    def __call__(self, model, *flags, tokens=TOKENS, **options):
        return self.finish(self.start(model, *flags, tokens=tokens, **options), tokens)


class Trace:
    def __init__(self, path):
        self.path = path

    def events(self, name, pe=0):
        events = json.loads(self.path.read_text())["traceEvents"]
        return [event for event in events if event["name"] == name and event["pid"] == pe]

    def calls(self, name, pe=0):
        """How many calls of an operator each tensor has led."""
        return Counter(event["args"]["layer"] for event in self.events(name, pe) if event["cat"] == "call")


@dataclass
class StartUp:
    """The line that says what runs where. Sizes are MiB."""

    taken: float
    held: list[float]
    left: float
    reasons: str  # And what follows them.


def start_up_lines(err):
    line = r"^symfuse: (\S+) MiB of weights run on symfuse(.*)\. (\S+) MiB stay with ggml(.*)\.$"
    return [
        StartUp(float(taken), [float(size) for size in re.findall(r"(\S+) MiB", job)], float(left), reasons)
        for taken, job, left, reasons in re.findall(line, err, re.MULTILINE)
    ]


def write_tokens(folder, tokens):
    np.array(tokens, np.int32).tofile(folder / "tokens.bin")
    return ["--prompt", str(len(tokens) - SINGLES)]


def read_logits(folder, tokens=TOKENS, *, model=0, context=0):
    logits = np.fromfile(folder / f"logits.{model}.{context}.bin", np.float32).reshape(len(tokens), -1)
    assert np.isfinite(logits).all()
    return logits


def memory_of(pid, field):
    """In bytes."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1])


def only_child(pid):
    """Whichever of the threads has started it."""

    def find():
        with suppress(FileNotFoundError, ProcessLookupError):  # A thread has ended meanwhile.
            return "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()

    (child,) = eventually(find)
    return int(child)


def launcher_of(program):
    """The back end starts it for the workers."""
    return only_child(program.pid)


def workers_of(program, count):
    """The PEs from 1 on."""
    return children(SimpleNamespace(pid=launcher_of(program)), count) if count > 0 else []
