"""Times a MoE block beside a stand-in for a GPU: on stock llama.cpp, on the PEs alone, and shared between the two.

The stand-in sleeps where a GPU would work. Its link is set so that the first two break even at each of some batch
sizes. It times a block from the router's choice to the next layer's norm, so all transfers count.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gguf import GGUFReader

from llama_models import need_model
from llama_programs import CORES, OURS, ROOT, STOCK, SYMFUSE, RunError, Side, on_cores
from llama_wide import LAYERS
from scaling import positive
from tables import figure
from turns import header, row

STAND_IN = ROOT / "build/lib/libggml-paced.so"
FASTEST_LINK = 1e15
PCIE_4 = 25e9
STOCK_LAYOUTS = [
    f"{packing} -lm {mode}" for packing in ("--repack 0", "--no-host 1 --repack 1") for mode in ("auto", "none")
]


@dataclass(frozen=True)
class Gpu:
    link: float
    speed: float
    skew: float

    def beside(self, side: Side, log: Path, share: str) -> Side:
        settings = {"LINK": self.link, "SPEED": self.speed, "SKEW": self.skew, "LOG": log}
        variables = [f"PACED_GPU_{name}={value}" for name, value in settings.items()]
        variables += [f"GGML_BACKEND_PATH={STAND_IN}", f"SYMFUSE_GPU_SHARE={share}"]
        return replace(side, launcher=["env", *variables, *side.launcher], flags=["-ncmoe", LAYERS, "-fa", "on"])


@dataclass(frozen=True)
class Block:
    """The sizes of the model's MoE block."""

    weight_bytes: int
    token_bytes: int
    token_operations: int

    @staticmethod
    def of(model: Path) -> "Block":
        file = GGUFReader(model)
        stacks = [tensor for tensor in file.tensors if tensor.name.startswith("blk.0.") and "_exps" in tensor.name]
        slots, hidden = (
            next(field.contents() for name, field in file.fields.items() if name.endswith(key))
            for key in (".expert_used_count", ".embedding_length")
        )
        products = sum(2 * slots * int(stack.shape[0] * stack.shape[1]) for stack in stacks)
        return Block(sum(stack.n_bytes for stack in stacks), 4 * hidden, products)


def time_blocks(side: Side, share: str, gpu: Gpu, model: Path, sizes: list[int]) -> dict[int, float]:
    """The median seconds for each size, after llama-bench's warm-up."""
    seconds: dict[int, list[float]] = defaultdict(list)
    longest = max(sizes)
    prompts = ",".join(str(size) for size in sizes if size > 1) or 0
    with tempfile.NamedTemporaryFile("r") as log:
        flags = ["-p", prompts, "-n", 32 * (1 in sizes), "-b", longest, "-ub", longest, "-r", 2]
        gpu.beside(side, Path(log.name), share).run("llama-bench", model, *flags)
        for line in map(json.loads, log):
            if "seconds" in line:
                seconds[line["tokens"]].append(line["seconds"])
    return {size: statistics.median(seconds[size][len(seconds[size]) // 3 :]) for size in sizes}


def generation_rate(side: Side, gpu: Gpu, model: Path, flags: str = "") -> float:
    words = ["-p", 0, "-n", 128, "-r", 3, "-o", "jsonl", *flags.split()]
    output = gpu.beside(side, Path("/dev/null"), "auto").run("llama-bench", model, *words)
    return float(max(json.loads(output.out)["samples_ts"]))


def compare_generation(ours: Side, gpu: Gpu, model: Path, rounds: int) -> None:
    """The stock program has the fastest of its ways to hold the experts."""
    best = max(STOCK_LAYOUTS, key=partial(generation_rate, STOCK, gpu, model))
    rates = [(generation_rate(ours, gpu, model), generation_rate(STOCK, gpu, model, best)) for _ in range(rounds)]
    ratio = statistics.median(our / their for our, their in rates)
    rate = statistics.median(our for our, _ in rates)
    print(f"\nGeneration: {rate:.0f} tokens/s, {ratio:.2f} times stock's (`{best}`).")


def measure(arguments: argparse.Namespace) -> None:
    model = need_model(arguments.models.resolve(), "grouped")
    block = Block.of(model)
    threads = len(CORES) // arguments.pes
    ours = Side(OURS.name, [*on_cores(*CORES), SYMFUSE, "llama", "--pes", arguments.pes, "--"], threads)
    ideal = Gpu(FASTEST_LINK, FASTEST_LINK, arguments.skew)
    alone = time_blocks(ours, "0", ideal, model, arguments.even)
    longest = max(arguments.even)
    speed = arguments.lead * longest * block.token_operations / alone[longest]

    print(f"Experts of {block.weight_bytes / 1e6:.0f} MB, and a GPU of {speed / 1e12:.0f} TOP/s.")
    print(
        "A cell has the milliseconds when shared, and the speed over the faster of stock llama.cpp and the PEs alone."
    )
    header("break-even", "link, GB/s", *map(str, arguments.sizes))
    for even in arguments.even:
        on_link = alone[even] - even * block.token_operations / speed
        gpu = Gpu((block.weight_bytes - 2 * even * block.token_bytes) / on_link, speed, arguments.skew)
        sides = [(ours, "auto"), (ours, "0"), (STOCK, "0")]
        rounds = [[time_blocks(*side, gpu, model, arguments.sizes) for side in sides] for _ in range(arguments.rounds)]
        shared, pes, stock = (
            {size: statistics.median(each[size] for each in side) for size in arguments.sizes}
            for side in zip(*rounds, strict=True)
        )
        cells = [f"{figure(1e3 * shared[n])}, **{min(pes[n], stock[n]) / shared[n]:.2f}**" for n in arguments.sizes]
        row(even, figure(gpu.link / 1e9), *cells)
        for name, seconds in (("PEs alone", pes), ("stock", stock)):
            row("", name, *(figure(1e3 * seconds[size]) for size in arguments.sizes))

    compare_generation(ours, Gpu(PCIE_4, speed, arguments.skew), model, 3 * arguments.rounds)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh gpu", description=__doc__)
    parser.add_argument("--even", nargs="+", type=positive, default=[256, 1024, 4096], help="tokens at the break-even")
    parser.add_argument("--sizes", nargs="+", type=positive, default=[1, 32, 256, 1024, 4096, 8192], help="of a batch")
    parser.add_argument("--lead", type=float, default=20, help="the GPU's speed over the PEs' (20)")
    parser.add_argument("--skew", type=float, default=0, help="of the logarithms of the experts' popularity (0)")
    parser.add_argument("--pes", type=int, choices=[1, 2], default=1)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--models", type=Path, default=ROOT / "build-llama-models", help="what is missing is made")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        measure(parse())
    except RunError as error:
        sys.exit(str(error))
