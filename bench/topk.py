"""Top-k against torch.topk and Highway's VQSort, in one process and on the same number of threads.

    python bench/topk.py build/lib/libbench_topk.so [reference] [gate] [vocabulary]

Prints a line of JSON for each comparison, as harness.cpp does. SYMFUSE_THREADS sets the threads of all contenders,
and BENCH_ROUNDS the rounds.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from turns import json_rounds, print_comparison

Floats = npt.NDArray[np.float32]

# A sample repeats a short call for this long, so that waking the threads is a small part of it.
SAMPLE_SECONDS = 0.02
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.03


@dataclass(frozen=True)
class Shape:
    rows: int
    cols: int
    stride: int
    k: int
    distributions: tuple[str, ...]
    against_vqsort: bool = False

    def __str__(self) -> str:
        return f"top-k, {self.rows} x {self.cols}, k = {self.k}"


SHAPES = {
    "reference": Shape(4800, 1024, 1280, 1000, ("uniform", "normal"), against_vqsort=True),
    "gate": Shape(4096, 256, 256, 8, ("normal",)),
    "vocabulary": Shape(64, 131072, 131072, 50, ("normal",)),
}


class Problem(ctypes.Structure):
    """Mirrored in topk_peers.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("scores", "values", "indices")),
        *((name, ctypes.c_int64) for name in ("rows", "cols", "stride", "k")),
    )


class Module:
    """topk_peers.cpp, with a job of one PE."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(os.path.abspath(path))
        self.library.open_job.restype = ctypes.c_void_p
        self.library.job_isa.restype = ctypes.c_char_p
        self.library.highway_version.restype = ctypes.c_char_p
        self.highway_version: str = self.library.highway_version().decode()
        self.job = ctypes.c_void_p(self.library.open_job())
        if not self.job:
            raise SystemExit(1)
        self.threads: int = self.library.job_threads(self.job)
        self.isa: str = self.library.job_isa(self.job).decode()

    def close(self) -> None:
        self.library.close_job(self.job)


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], object]


class Workload:
    """Scores in rows of the shape's stride, and outputs that all contenders write, with torch's 64-bit indices."""

    def __init__(self, module: Module, shape: Shape, scores: Floats) -> None:
        self.module = module
        self.k = shape.k
        padded = np.pad(scores, ((0, 0), (0, shape.stride - shape.cols)), constant_values=np.inf)
        self.scores = torch.from_numpy(padded)[:, : shape.cols]
        self.values = torch.from_numpy(np.ones((shape.rows, shape.k), np.float32))
        self.indices = torch.from_numpy(np.ones((shape.rows, shape.k), np.int64))
        pointers = (tensor.data_ptr() for tensor in (self.scores, self.values, self.indices))
        self.problem = Problem(*pointers, shape.rows, shape.cols, shape.stride, shape.k)

    def symfuse(self, name: str = "symfuse") -> Contender:
        return self._native(name, "symfuse_topk")

    def vqsort(self) -> Contender:
        return self._native(f"Highway {self.module.highway_version} VQSort on 64-bit keys", "vqsort_topk")

    def pytorch(self) -> Contender:
        return Contender("torch.topk", lambda: torch.topk(self.scores, self.k, out=(self.values, self.indices)))

    def verify(self, contender: Contender) -> None:
        """Compares values, and what the indices point at, since torch.topk leaves the order of ties open."""
        expected = torch.topk(self.scores, self.k).values
        self.values.fill_(torch.nan)
        self.indices.zero_()
        contender.run()
        if not (self.values.equal(expected) and self.scores.gather(1, self.indices).equal(expected)):
            raise SystemExit(f"{contender.name} gave a wrong result")

    def _native(self, name: str, symbol: str) -> Contender:
        function = self.module.library[symbol]
        contender = Contender(name, lambda: function(self.module.job, ctypes.byref(self.problem)))
        self.verify(contender)
        return contender


def random_scores(shape: Shape, distribution: str) -> Floats:
    rng = np.random.default_rng(0)
    size = (shape.rows, shape.cols)
    if distribution == "uniform":
        return (np.arange(shape.rows)[:, None] + rng.random(size) * shape.cols).astype(np.float32)
    return rng.standard_normal(size, np.float32)


def seconds_per_call(contender: Contender, threads: int) -> float:
    if threads > 1:
        time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    calls = 0
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS or calls == 0:
        contender.run()
        calls += 1
    return elapsed / calls


def measure(module: Module, case: str, ours: Contender, peers: Sequence[Contender]) -> None:
    """Runs the contenders in turn, round after round, and prints the median ratio of our rate to each peer's."""
    contenders = [ours, *peers]
    samples: list[list[float]] = [[] for _ in contenders]
    for round_number in range(1 + json_rounds()):
        turns = list(zip(contenders, samples, strict=True))
        for contender, seconds in turns if round_number % 2 else reversed(turns):
            seconds.append(seconds_per_call(contender, module.threads))
    mine, *others = (seconds[1:] for seconds in samples)  # The first round is a warm-up.
    for peer, theirs in zip(peers, others, strict=True):
        print_comparison(case, module.threads, module.isa, mine, peer.name, theirs)


def against_peers(module: Module, shape: Shape) -> None:
    for distribution in shape.distributions:
        workload = Workload(module, shape, random_scores(shape, distribution))
        peers = [workload.pytorch()]
        if shape.against_vqsort:
            peers.append(workload.vqsort())
        measure(module, f"{shape}, {distribution}", workload.symfuse(), peers)


def against_random_rows(module: Module, shape: Shape) -> None:
    scores = random_scores(shape, "normal")
    baseline = Workload(module, shape, scores).symfuse("symfuse on random rows")
    rising = np.sort(scores)
    for name, rows in {"sorted": rising, "reversed": rising[:, ::-1], "all equal": np.ones_like(scores)}.items():
        measure(module, f"{shape}, {name}", Workload(module, shape, rows).symfuse(), [baseline])


def gate_against_torch(module: Module, shape: Shape) -> None:
    workload = Workload(module, shape, random_scores(shape, "normal"))

    def in_torch() -> object:
        weights = torch.topk(workload.scores.softmax(1), shape.k).values
        return weights.div_(weights.sum(1, keepdim=True))

    ours = Contender("symfuse", lambda: module.library.symfuse_route(module.job, ctypes.byref(workload.problem)))
    ours.run()
    torch.testing.assert_close(workload.values, in_torch())
    peer = Contender("torch softmax, topk and division", in_torch)
    measure(module, f"route, {shape.rows} x {shape.cols}, k = {shape.k}", ours, [peer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module", help="the path of libbench_topk.so")
    parser.add_argument("shapes", nargs="*", help="all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {unknown.pop()}, expected one of {', '.join(SHAPES)}")
    module = Module(arguments.module)
    torch.set_num_threads(module.threads)
    for name in arguments.shapes or SHAPES:
        against_peers(module, SHAPES[name])
        against_random_rows(module, SHAPES[name])
        if name == "gate":
            gate_against_torch(module, SHAPES[name])
    module.close()


if __name__ == "__main__":
    main()
