"""The parts of the benchmark. Each compares two sides on one of the model's files."""

import hashlib
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llama_hosts import rpc_on, symfuse_on, two_hosts
from llama_models import making, need_model, need_text
from llama_programs import CORES, OURS, STOCK, SYMFUSE, Side, on_cores, search
from llama_rates import (
    ATTENTION,
    BATCHED,
    GENERATION,
    PROMPT,
    PROMPT_TOKENS,
    Choice,
    Comparison,
    Figures,
    Test,
    alternate,
    best_settings,
)
from turns import take_turns

CHUNK_TOKENS = 512
# Weights that are read, and not mapped, may get huge pages.
MAPPING: Choice = ["", "-lm none"]
REPACKING: Choice = ["", "--repack 0"]
PINNING: Choice = ["", f"-C {sum(1 << core for core in CORES):#x} --cpu-strict 1"]

Contender = tuple[Side, Sequence[Choice]]


@dataclass(frozen=True)
class Task:
    model: Path
    rounds: int
    chunks: int
    known_settings: Mapping[tuple[str, str], str]  # By case and side. These are not searched for again.

    def compare(self, test: Test, ours: Contender, *peers: Contender) -> list[Comparison]:
        sides = [
            (side, self.known_settings.get((test.name, side.name)) or best_settings(test, side, self.model, choices))
            for side, choices in (ours, *peers)
        ]
        our, *theirs = alternate(test, self.model, sides, self.rounds)
        return [Comparison(test.name, "tokens/s", our, their) for their in theirs]


def speed(task: Task) -> Iterator[Comparison]:
    yield from task.compare(PROMPT, (OURS, [ATTENTION]), (STOCK, [ATTENTION, REPACKING]))
    yield from task.compare(GENERATION, (OURS, [ATTENTION, PINNING]), (STOCK, [ATTENTION, REPACKING, MAPPING, PINNING]))


def batched(task: Task) -> Iterator[Comparison]:
    both = [ATTENTION, ["", "--kv-unified"]]
    yield from task.compare(BATCHED, (OURS, both), (STOCK, [*both, ["", "--no-repack"], MAPPING]))


def loading(task: Task) -> Iterator[Comparison]:
    """With default settings. The time is that of a whole run for one token, so no work can hide in the first call."""
    once = ["-r", 1, "--no-warmup", "-p", 0]
    runs = {side.name: partial(side.run, "llama-bench", task.model, *once, "-n", 1) for side in (OURS, STOCK)}
    ours, stock = (Figures(name, seconds) for name, seconds in take_turns(runs, task.rounds).items())
    longer = statistics.median(our - their for our, their in zip(ours.rounds, stock.rounds, strict=True))
    yield Comparison("loading and one token", "s", ours, stock, f"{longer:+.2f} s")

    flags = [*once, "-n", 0, "-pg", f"{PROMPT_TOKENS},16", "-v"]
    our_run, stock_run = (side.run("llama-bench", task.model, *flags) for side in (OURS, STOCK))
    peak = Figures(OURS.name, [our_run.peak_mib])
    yield Comparison("peak memory", "MiB", peak, Figures(STOCK.name, [stock_run.peak_mib]))

    # A buffer that is reserved again is logged again, and the last size stands.
    buffers = dict(re.findall(r"(\S+ +(?:KV|compute|output)) buffer size = *([\d.]+) MiB", stock_run.log))
    sizes = {"file": task.model.stat().st_size / 2**20}
    sizes |= {" ".join(name.split()): float(mib) for name, mib in buffers.items()}
    floor = Figures("the file and stock's buffers", [sum(sizes.values())])
    yield Comparison("peak memory", "MiB", peak, floor, " + ".join(f"{name} {mib:.1f}" for name, mib in sizes.items()))


def divergence(task: Task) -> Iterator[Comparison]:
    """llama-perplexity scores the second half of each chunk. Its results do not vary, so one round is enough."""
    folder = task.model.parent
    text = need_text(folder)
    base = folder / f"bf16-{task.chunks}x{CHUNK_TOKENS}-{hashlib.sha256(text.read_bytes()).hexdigest()[:8]}.logits"
    flags = ["-f", text, "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--chunks", task.chunks, "--kl-divergence-base"]
    if not base.exists():
        with making(base) as unfinished:
            STOCK.run("llama-perplexity", need_model(folder, "bf16"), *flags, unfinished)

    figures, errors = [], []
    for side in (OURS, STOCK):
        output = side.run("llama-perplexity", task.model, *flags, base, "--kl-divergence")
        mean, error = search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", output.out + output.log).groups()
        figures.append(Figures(side.name, [float(mean)]))
        errors.append(error)
    note = f"{task.chunks} chunks of {CHUNK_TOKENS}; standard errors {' and '.join(errors)}"
    yield Comparison("KL divergence from bf16", "nats", figures[0], figures[1], note)


def with_shares(comparison: Comparison) -> Comparison:
    return replace(comparison, note=search(r"2 PEs that hold [\d.]+ MiB \+ [\d.]+ MiB", comparison.ours.log)[0])


def pes(task: Task) -> Iterator[Comparison]:
    two = Side("2 PEs of 1 thread", [*on_cores(*CORES), SYMFUSE, "llama", "--pes", 2, "--"], threads=1)
    one = replace(OURS, name="1 PE of 2 threads")
    for test in (PROMPT, GENERATION):
        yield from map(with_shares, task.compare(test, (two, [ATTENTION]), (one, [ATTENTION])))


def hosts(task: Task) -> Iterator[Comparison]:
    """llama.cpp shares a model in two ways: by layers, which take turns, or by tensors, with a server on each host."""
    # The server takes a half, a third or two thirds of the 24 layers. The count includes the output, which it gets too.
    splits = [f"-ngl {layers + 1}" for layers in (12, 8, 16)]
    with two_hosts() as (first, second):
        comparisons = task.compare(
            GENERATION,
            (symfuse_on(first, second), [ATTENTION]),
            (rpc_on("RPC by layers", first, [second]), [splits, ATTENTION]),
            (rpc_on("RPC by tensors", first, [first, second]), [["-sm tensor"], ["-fa on"]]),
        )
    yield from map(with_shares, comparisons)


PARTS: dict[str, Callable[[Task], Iterator[Comparison]]] = {
    part.__name__: part for part in (speed, batched, loading, divergence, pes, hosts)
}
