"""The operators on a GPU against PyTorch, in one process, in turns.

    python bench/gpu.py FOLDER [moe] [matmul] [topk] [allgather] [--rehearse]

FOLDER is a build, or what `scripts/gpu-check.sh --pack` made. Each line of output is a verdict, a name and a figure,
separated by tabs. A result that differs from PyTorch's is an error. --rehearse runs small shapes on the CPU, to try
this script where there is no GPU.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

Run = Callable[[], object]

ROUNDS = 7
SAMPLE_SECONDS = 0.02
SLOTS = 8
BATCHES = 8  # Taken in turn, or one token's experts would stay in the GPU's cache.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 8, torch.int64: 10}


class View(ctypes.Structure):
    """Mirrored in gpu_operators.cpp."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("dtype", "gpu", "rank")),
        *((name, ctypes.c_int64 * 3) for name in ("shape", "strides")),
    )


def swiglu(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def share_of_each_expert(ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    return torch.zeros(len(ids), experts, device=ids.device).scatter_add_(1, ids, weights)


def moe_by_loop(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """An expert that a token names twice computes it once, and the host waits for the GPU twice in all."""
    shares = share_of_each_expert(ids, weights, len(down))
    experts, tokens = shares.T.nonzero(as_tuple=True)
    counts = torch.bincount(experts, minlength=len(down)).tolist()
    parts = enumerate(x[tokens].split(counts))
    rows = torch.cat([swiglu(part @ gate_up[e].T) @ down[e].T for e, part in parts if len(part)])
    return torch.zeros_like(x, dtype=torch.float32).index_add_(0, tokens, rows * shares[tokens, experts, None]).to(x)


def moe_by_grouped_matmul(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The host never waits."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gated = swiglu(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends))
    rows = torch._grouped_mm(gated, down.mT, offs=ends)
    by_slot = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
    return torch.bmm(weights.to(x)[:, None], by_slot)[:, 0]


def moe_by_every_expert(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """With fewer experts than slots, this beats sorting."""
    rows = torch.bmm(swiglu(torch.bmm(x.expand(len(down), -1, -1), gate_up.mT)), down.mT)
    return (rows * share_of_each_expert(ids, weights, len(down)).T[..., None]).sum(0).to(x)


def in_turn(runs: Iterable[Run]) -> Run:
    turns = cycle(runs)
    return lambda: next(turns)()


def require_close(name: str, got: Tensor, want: Tensor, tolerance: float) -> None:
    error = float((got.float() - want.float()).norm() / want.float().norm())
    if not error <= tolerance:
        raise SystemExit(f"{name}: the relative error is {error:.3g}, and the limit is {tolerance}")


def report(name: str, ours: float, peer: str, theirs: float) -> None:
    print(f"pass\t{name}\t{ours * 1e6:.1f} us, {theirs / ours:.2f}x {peer}", flush=True)


class Bench:
    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.program = folder / "bin/symfuse"
        self.module = ctypes.CDLL(str(folder.resolve() / "lib/libbench_gpu.so"))
        self.device = "cpu" if rehearse else "cuda"
        self.shrink = 16 if rehearse else 1
        torch.manual_seed(1)

    def normal(self, *shape: int, dtype: torch.dtype, deviation: float = 1) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(std=deviation)

    def bind(self, function: str, *tensors: Tensor, int8: bool = False) -> Run:
        """The tensors must outlive it."""
        views = [
            View(t.data_ptr(), DTYPES[t.dtype], t.get_device(), t.dim(), tuple(t.shape), t.stride()) for t in tensors
        ]
        call = partial(getattr(self.module, function), *map(ctypes.pointer, views), int(int8))

        def run() -> None:
            if call() != 0:
                raise SystemExit(f"{function} failed")

        return run

    def sample(self, run: Run, calls: int) -> float:
        wait = torch.cpu.synchronize if self.device == "cpu" else torch.cuda.synchronize
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    def measure(self, runs: dict[str, Run]) -> dict[str, float]:
        """The median time of a call, in samples of calls back to back."""
        for run in runs.values():
            self.sample(run, 2)
        calls = {name: 1 + int(SAMPLE_SECONDS / self.sample(run, 2)) for name, run in runs.items()}
        rounds = [{name: self.sample(run, calls[name]) for name, run in runs.items()} for _ in range(ROUNDS)]
        return {name: statistics.median(times[name] for times in rounds) for name in runs}

    def moe(self) -> None:
        self.moe_layer(7168 // self.shrink, 2048 // self.shrink, experts=2, token_counts=[64])
        self.moe_layer(2048 // self.shrink, 768 // self.shrink, experts=128, token_counts=[1, 32, 512])

    def moe_layer(self, hidden: int, intermediate: int, experts: int, token_counts: list[int]) -> None:
        gate_up = self.normal(experts, 2 * intermediate, hidden, dtype=torch.bfloat16, deviation=hidden**-0.5)
        down = self.normal(experts, hidden, intermediate, dtype=torch.bfloat16, deviation=intermediate**-0.5)
        for int8 in (False, True):
            self.bind("make_layer", gate_up, down, int8=int8)()
        for tokens in token_counts:
            self.moe_batches(tokens, gate_up, down)

    def routed_tokens(self, tokens: int, hidden: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        scores, ids = self.normal(tokens, max(experts, 2 * SLOTS), dtype=torch.float32).topk(SLOTS)
        return self.normal(tokens, hidden, dtype=torch.bfloat16), ids % experts, scores.softmax(-1)

    def moe_batches(self, tokens: int, gate_up: Tensor, down: Tensor) -> None:
        experts, hidden, intermediate = down.shape
        batches = [self.routed_tokens(tokens, hidden, experts) for _ in range(BATCHES)]
        want = moe_by_loop(*batches[0], gate_up, down)

        versions = {"a loop": moe_by_loop, "grouped matmul": moe_by_grouped_matmul}
        if experts <= SLOTS:
            versions["batched matmul"] = moe_by_every_expert
        peers = {}
        for name, version in versions.items():
            peers[name] = in_turn([partial(version, *batch, gate_up, down) for batch in batches])
            require_close(name, peers[name](), want, 2e-2)

        out = torch.empty_like(want)
        ours = {}
        for name, int8 in (("bf16", False), ("int8", True)):
            ours[name] = in_turn([self.bind("run_layer", out, *batch, int8=int8) for batch in batches])
            ours[name]()
            require_close(f"the {name} layer", out, want, 6e-2 if int8 else 2e-2)

        times = self.measure(ours | peers)
        best = min(peers, key=times.__getitem__)
        shape = f"{tokens} token{'s' * (tokens > 1)}, {hidden} x {intermediate}, {experts} experts"
        for name in ours:
            report(f"MoE, {name}, {shape}", times[name], f"{best} in bf16", times[best])

    def matmul(self) -> None:
        for full in ((1792, 768, 1280), (5416, 6144, 1408)):
            m, k, n = (size // self.shrink for size in full)
            a, b, out, want = (self.normal(*shape, dtype=torch.float16) for shape in ((m, k), (k, n), (m, n), (m, n)))
            times = self.measure(
                {"ours": self.bind("run_matmul", out, a, b), "peer": partial(torch.mm, a, b, out=want)}
            )
            require_close("the product", out, want, 2e-3)
            report(f"matmul + reduce-scatter, {m} x {k} x {n}", times["ours"], "cuBLAS", times["peer"])

    def topk(self) -> None:
        rows, k = 4800 // self.shrink, 1000
        scores = self.normal(rows, 1280, dtype=torch.float32)[:, :1024]
        values, indices = torch.topk(-scores, k)
        want = torch.topk(scores, k)
        peer = partial(torch.topk, scores, k, out=tuple(want))
        times = self.measure({"ours": self.bind("run_topk", values, indices, scores), "peer": peer})
        require_close("top-k's values", values, want.values, 0)
        require_close("top-k's indices", scores.gather(1, indices), want.values, 0)
        report(f"top-k, {rows} x 1024, k = {k}", times["ours"], "torch.topk", times["peer"])

    def allgather(self) -> None:
        """Two PEs each send their part, so the ceiling is two such copies, between the same GPUs."""
        count = (1 << 24) // self.shrink
        places = [f"cuda:{pe % torch.cuda.device_count()}" if self.device == "cuda" else "cpu" for pe in (0, 1)]
        arrays = [torch.zeros(2, count, dtype=torch.int32, device=place) for place in places]
        pairs = [(arrays[1 - pe][pe], arrays[pe][pe]) for pe in (0, 1)]
        command = [
            str(self.program),
            "allgather",
            f"--device={self.device}",
            f"--count={count}",
            "--repeat=50",
            "--json",
        ]
        ours, peer = [], []
        for _ in range(3):
            ours.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["seconds"])
            peer.append(self.measure({"copy": lambda: [dest.copy_(source) for dest, source in pairs]})["copy"])
        report("all-gather, 2 PEs", statistics.median(ours), "plain copies", statistics.median(peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    bench = Bench(arguments.folder, arguments.rehearse)
    groups = {"moe": bench.moe, "matmul": bench.matmul, "topk": bench.topk, "allgather": bench.allgather}
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"{', '.join(sorted(unknown))} is none of: {', '.join(groups)}")
    for name in arguments.groups or groups:
        groups[name]()


if __name__ == "__main__":
    main()
