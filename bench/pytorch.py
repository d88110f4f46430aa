"""The Python package against what PyTorch and Transformers offer, in the same processes and on the same cores."""

import argparse
import contextlib
import ctypes
import itertools
import mmap
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import symfuse
import symfuse.transformers
from turns import Call, header, pause, row, speedup, take_turns

Communicate = Callable[[torch.Tensor, Any], None]

FLOOR = Path(__file__).resolve().parents[1] / "build/lib/libbench_python_floor.so"
HIDDEN, INTERMEDIATE, EXPERTS, SLOTS = 2048, 768, 128, 8
# Dense layers take turns with copies of a 32 MiB weight, so that none is still in the cache when its turn comes.
WIDTH, COPIES = 4096, 16


def experts_module(implementation: str, weights: dict[str, torch.Tensor]) -> Any:
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INTERMEDIATE,
        num_experts=EXPERTS,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.load_state_dict(weights, assign=True)
    return module


def on_new_routes(module: Any, tokens: int) -> Callable[[], torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.randn(64, tokens, EXPERTS, generator=generator).softmax(-1).bfloat16().topk(SLOTS)
    routes = itertools.cycle(zip(ids, weights, strict=True))
    return lambda: module(x, *next(routes))


def layer(rounds: int) -> None:
    shapes = {"gate_up_proj": (EXPERTS, 2 * INTERMEDIATE, HIDDEN), "down_proj": (EXPERTS, HIDDEN, INTERMEDIATE)}
    weights = {name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03) for name, shape in shapes.items()}
    modules = {name: experts_module(name, weights) for name in ("eager", "grouped_mm")}
    header("tokens", "symfuse", "`eager`", "`grouped_mm`", "over the faster (quartiles)")
    with symfuse.init() as world, torch.inference_mode():
        modules["symfuse"] = symfuse.transformers.parallelize(experts_module("eager", weights), world)
        for tokens, calls in ((512, 1), (1, 16)):
            contenders = {name: on_new_routes(module, tokens) for name, module in modules.items()}
            ours, theirs = contenders["symfuse"]().float(), contenders["grouped_mm"]().float()
            if not (ours - theirs).norm() < 0.02 * theirs.norm():
                raise SystemExit("the results differ")
            samples = take_turns(contenders, rounds, calls)
            peer = min(samples["eager"], samples["grouped_mm"], key=statistics.median)
            times = (f"{1e3 * statistics.median(samples[name]):.4g} ms" for name in ("symfuse", "eager", "grouped_mm"))
            row(tokens, *times, speedup(samples["symfuse"], peer))


def torch_linear(weight: torch.Tensor, dtype: torch.dtype) -> torch.nn.Linear:
    """With its weight on huge pages, as ours is."""
    memory = mmap.mmap(-1, weight.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have none, and then neither contender gets them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    module = torch.nn.Linear(WIDTH, WIDTH, bias=False, device="meta")
    module.weight = torch.nn.Parameter(torch.frombuffer(memory, dtype=dtype).view_as(weight).copy_(weight))
    return module


def on_new_weights(layers: Sequence[Any], x: torch.Tensor) -> Callable[[], torch.Tensor]:
    turns = itertools.cycle(layers)
    return lambda: next(turns)(x)


def linear(rounds: int) -> None:
    """PyTorch also runs in fp32, which is its faster way with many rows on a CPU without bf16 instructions."""
    weight = torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
    with symfuse.init() as world, torch.inference_mode():
        layers = {
            "symfuse": [symfuse.Linear(world, weight) for _ in range(COPIES)],
            "bf16": [torch_linear(weight, torch.bfloat16) for _ in range(COPIES)],
            "fp32": [torch_linear(weight, torch.float32) for _ in range(COPIES)],
        }
        onednn = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        print(
            f"\nsymfuse: {world.threads} threads, {world.isa}. PyTorch: {torch.get_num_threads()} threads, "
            f"{torch.backends.cpu.get_cpu_capability()}, {'with' if onednn else 'without'} oneDNN for bf16."
        )
        header("rows", "symfuse", "PyTorch, bf16", "PyTorch, fp32", "over bf16 (quartiles)", "over fp32 (quartiles)")
        for rows, calls in ((1, 4 * COPIES), (16, COPIES), (512, 1)):
            x = torch.randn(rows, WIDTH).bfloat16()
            contenders = {name: on_new_weights(layers[name], x.float() if name == "fp32" else x) for name in layers}
            ours, theirs = contenders["symfuse"]().float(), contenders["fp32"]()
            if not (ours - theirs).norm() < 2**-8 * theirs.norm():
                raise SystemExit("the results differ")
            samples = take_turns(contenders, rounds, calls)
            times = (f"{1e3 * statistics.median(seconds):.3g} ms" for seconds in samples.values())
            row(rows, *times, *(speedup(samples["symfuse"], samples[peer]) for peer in ("bf16", "fp32")))


def tune_for_gloo(rank: int) -> None:
    """With one core for each rank, gloo is several times faster if its threads do not preempt each other."""
    cpu = sorted(os.sched_getaffinity(0))[rank]
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cpu})
        os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def reduce_once(x: torch.Tensor, group: Any) -> None:
    dist.all_reduce(x, group=group)


def round_trip(x: torch.Tensor, group: Any) -> None:
    rank = group.rank()
    for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
        call(x, 1 - rank, group)


def against_gloo_on(world: symfuse.Team, folder: str, call: Communicate, steps: int, rounds: int) -> None:
    """Prints the time of one of the `steps` in `call`."""
    import symfuse.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("symfuse", init_method=f"file://{folder}/store", rank=world.pe, world_size=world.size)
    groups = {"symfuse": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}

    def settle() -> None:
        pause()
        world.barrier()

    if world.pe == 0:
        header("size", "threads", "symfuse", "gloo", "speed ratio (quartiles)")
    for threads in ("as they come", "tuned for gloo"):
        if threads == "tuned for gloo":
            tune_for_gloo(world.pe)
        for kibibytes, calls in ((16, 100), (1024, 30), (16384, 3)):
            x = torch.zeros(256 * kibibytes)
            contenders = {name: partial(call, x, group) for name, group in groups.items()}
            mine = take_turns(contenders, rounds, calls, settle)
            ours, theirs = world.all_reduce(np.array(list(mine.values())) / steps, op="max").tolist()
            if world.pe == 0:
                times = (f"{1e6 * statistics.median(seconds):.0f} us" for seconds in (ours, theirs))
                row(f"{kibibytes} KiB", threads, *times, speedup(ours, theirs))
    dist.destroy_process_group()


def against_gloo(call: Communicate, steps: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Unbound, so that gloo's threads may use both cores.
        symfuse.spawn(against_gloo_on, pes=2, args=(folder, call, steps, rounds), bind=False)


def all_reduce(rounds: int) -> None:
    against_gloo(reduce_once, 1, rounds)


def send(rounds: int) -> None:
    """Half of a round trip, so that the time runs until the data has arrived."""
    against_gloo(round_trip, 2, rounds)


def smallest_calls(world: symfuse.Team, library: Any) -> dict[str, Call]:
    """Mirrored in python_floor.cpp."""
    ones = partial(library.ones, dtype=library.float32)
    x, ids, weights = ones((1, 8)), library.zeros((1, 1), dtype=library.int64), ones((1, 1))
    moe = symfuse.MoeLayer(world, ones((1, 16, 8)), ones((1, 8, 8)), num_experts=1)
    return {
        "all_reduce": partial(world.all_reduce, x),
        "all_gather": partial(world.all_gather, x),
        "moe": partial(moe, x, ids, weights),
        "matmul_reduce_scatter": partial(
            symfuse.matmul_reduce_scatter, world, x, symfuse.PackedMatrix(world, ones((8, 8)))
        ),
        "topk": partial(symfuse.topk, x, 2),
        "route": partial(symfuse.route, x, 2),
    }


def overhead(rounds: int) -> None:
    calls = 1000
    repeat = ctypes.CDLL(str(FLOOR)).repeat

    def loop(call: Call) -> None:
        for _ in range(calls):
            call()

    header("call", "from C++, us", "NumPy adds, us (at best)", "PyTorch adds, us (at best)", "`torch.add`, us")
    with symfuse.init(threads=1) as world:
        arrays, tensors = smallest_calls(world, np), smallest_calls(world, torch)
        for name in arrays:
            contenders: dict[str, Call] = {
                "C++": partial(repeat, name.encode(), calls),
                "NumPy": partial(loop, arrays[name]),
                "PyTorch": partial(loop, tensors[name]),
                "torch.add": partial(loop, partial(torch.add, torch.ones(8), torch.ones(8))),
            }
            samples = take_turns(contenders, 10 * rounds, before=lambda: None)  # One thread does all, so none spins.
            floor, *others, yardstick = 1e6 / calls * np.array(list(samples.values()))
            added = (f"**{np.median(times - floor):.1f}** ({times.min() - floor.min():.1f})" for times in others)
            row(f"`{name}`", f"{np.median(floor):.1f}", *added, f"{np.median(yardstick):.1f} ({yardstick.min():.1f})")


def main() -> None:
    suites = {"layer": layer, "linear": linear, "all_reduce": all_reduce, "send": send, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}; all by default")
    parser.add_argument("--rounds", type=int, default=15, help="samples of each contender (15)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    if arguments.rounds < 2:
        parser.error(f"--rounds is {arguments.rounds}, expected 2 or more")
    for name in arguments.suites or suites:
        suites[name](arguments.rounds)


if __name__ == "__main__":
    main()
