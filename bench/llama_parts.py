"""The parts of the benchmark. Each compares two sides on one model's file."""

import hashlib
import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llama_contexts import CASES, Context, Entrant, race
from llama_hosts import rpc_on, symfuse_on, two_hosts
from llama_loading import seconds_to_copy, seconds_to_load
from llama_models import making, need_model, need_text
from llama_programs import CORES, OURS, STOCK, SYMFUSE, Side, on_cores, search
from llama_rates import (
    ATTENTION,
    BATCHED,
    GENERATION,
    PROMPT_TOKENS,
    SEQUENCE_CONTEXT,
    Comparison,
    Figures,
    alternate,
)
from llama_wide import LAYERS, WIDE_MODELS
from turns import take_turns

CHUNK_TOKENS = 4096
CONTEXT_ON_HOSTS = 8192
GRANITE_LAYERS = 24

TWO_PES = Side("2 PEs of 1 thread", [*on_cores(*CORES), SYMFUSE, "llama", "--pes", 2, "--"], threads=1)
STOCK_RUNS = [f"{attention} --repack 0,1 -lm auto,none -r 1" for attention in ATTENTION]


@dataclass(frozen=True)
class Task:
    model: Path
    rounds: int
    chunks: int
    caches: Sequence[str]
    contexts: Sequence[int]
    peers: Sequence[Entrant]

    def side_for(self, side: Side, cache: str) -> Side:
        """The stock program aborts as it loads Granite, if it is to rotate a quantized cache."""
        if cache == "f16" or self.model.stem in WIDE_MODELS:
            return side
        return replace(side, launcher=["env", "LLAMA_ATTN_ROT_DISABLE=1", *side.launcher])


def with_shares(comparison: Comparison) -> Comparison:
    return replace(comparison, note=search(r"2 PEs that hold [\d.]+ MiB \+ [\d.]+ MiB", comparison.ours.log)[0])


def speed(task: Task) -> Iterator[Comparison]:
    entrants = [Entrant(OURS), Entrant(TWO_PES), Entrant(STOCK, STOCK_RUNS), *task.peers]
    for cache, tokens in itertools.product(task.caches, task.contexts):
        sides = [replace(entrant, side=task.side_for(entrant.side, cache)) for entrant in entrants]
        figures = race(Context(task.model, cache, tokens), sides, task.rounds)
        for case in CASES.values():
            compare = partial(Comparison, case, "tokens/s", cache=cache, context=tokens)
            ours, two, *theirs = (figures[key] for key in figures if key[0] == case)
            yield from (compare(ours, their) for their in theirs)
            yield with_shares(compare(two, ours))


def batched(task: Task) -> Iterator[Comparison]:
    """A unified cache is the server's default. Without flash attention, it has each token read every sequence."""
    ways = itertools.product(["-fa on --kv-unified", "-fa off"], ["--repack", "--no-repack"])
    sides = [(OURS, "--kv-unified"), *((STOCK, " ".join(way)) for way in ways)]
    ours, *theirs = alternate(BATCHED, task.model, sides, task.rounds)
    stock = max(theirs, key=lambda figures: statistics.median(figures.rounds))
    yield Comparison(BATCHED.name, "tokens/s", ours, stock, context=SEQUENCE_CONTEXT)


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


def weights(task: Task) -> Iterator[Comparison]:
    """From the page cache, which a first round fills."""
    timers = {side.name: partial(seconds_to_load, side, task.model) for side in (OURS, TWO_PES)}
    timers["a copy to fresh memory"] = partial(seconds_to_copy, task.model)
    _, *rounds = ([timer() for timer in timers.values()] for _ in range(1 + task.rounds))
    *ours, copy = (Figures(name, list(each)) for name, each in zip(timers, zip(*rounds, strict=True), strict=True))
    yield from (Comparison("loading the weights", "s", side, copy) for side in ours)


def divergence(task: Task) -> Iterator[Comparison]:
    """llama-perplexity scores the second half of each chunk. Its results do not vary, so one round is enough."""
    if task.model.stem in WIDE_MODELS:
        return
    folder = task.model.parent
    text = need_text(folder)
    base = folder / f"bf16-{task.chunks}x{CHUNK_TOKENS}-{hashlib.sha256(text.read_bytes()).hexdigest()[:8]}.logits"
    flags = ["-f", text, "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--chunks", task.chunks, "--kl-divergence-base"]
    if not base.exists():
        with making(base) as unfinished:
            STOCK.run("llama-perplexity", need_model(folder, "bf16"), *flags, unfinished)

    for cache in task.caches:
        figures, errors = [], []
        for side in (OURS, STOCK):
            words = [*flags, base, "--kl-divergence", *Context(task.model, cache, 0).cache_flags()]
            output = task.side_for(side, cache).run("llama-perplexity", task.model, *words)
            mean, error = search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", output.out + output.log).groups()
            figures.append(Figures(side.name, [float(mean)]))
            errors.append(error)
        note = f"{task.chunks} chunks; standard errors {' and '.join(errors)}"
        yield Comparison("KL divergence from bf16", "nats", figures[0], figures[1], note, cache, CHUNK_TOKENS)


def hosts(task: Task) -> Iterator[Comparison]:
    """llama.cpp shares a model in two ways: by layers, which take turns, or by tensors, with a server on each host."""
    layers = LAYERS if task.model.stem in WIDE_MODELS else GRANITE_LAYERS
    half = f"-ngl {layers // 2 + 1}"  # The count includes the output, which the server gets too.
    with two_hosts() as (first, second):
        entrants = [
            Entrant(symfuse_on("symfuse", first, second, "auto")),
            Entrant(symfuse_on("symfuse over UCX", first, second, "ucx")),
            Entrant(rpc_on("RPC by layers", first, [second]), [f"{half} {attention} -r 2" for attention in ATTENTION]),
            Entrant(rpc_on("RPC by tensors", first, [first, second]), ["-sm tensor -fa on -r 2"]),
        ]
        ours, *theirs = race(Context(task.model, "f16", CONTEXT_ON_HOSTS), entrants, task.rounds, batches=[0]).values()
    for their in theirs:
        yield with_shares(Comparison(GENERATION.name, "tokens/s", ours, their, context=CONTEXT_ON_HOSTS))


PARTS: dict[str, Callable[[Task], Iterator[Comparison]]] = {
    part.__name__: part for part in (speed, batched, loading, weights, divergence, hosts)
}
