"""Rates after a context of some length. Filling that takes longer than the tests, so one run takes all of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llama_programs import Output, Side, run, say
from llama_rates import GENERATION, NEW_TOKENS, PROMPT, PROMPT_TOKENS, Figures

DRAFTED = 4
CHECKING = f"checking {DRAFTED} drafted tokens"
CASES = {PROMPT_TOKENS: PROMPT.name, DRAFTED + 1: CHECKING, 0: GENERATION.name}  # By the length of the batch.


@dataclass(frozen=True)
class Context:
    model: Path
    cache: str
    tokens: int

    def cache_flags(self) -> list[str]:
        return ["-ctk", self.cache, "-ctv", self.cache]


@dataclass(frozen=True)
class Sample:
    case: str
    rate: float
    settings: str
    log: str


@dataclass(frozen=True)
class Entrant:
    """A side, and the flags of each run that it gets. llama-bench tries all values of a list after one filling."""

    side: Side
    runs: Sequence[str] = ("-fa on -r 2",)

    def samples(self, context: Context, batches: Sequence[int]) -> list[Sample]:
        prompts = ",".join(str(batch) for batch in batches if batch > 0) or 0
        sizes = ["-d", context.tokens, "-p", prompts, "-n", NEW_TOKENS, *context.cache_flags(), "-o", "json"]
        runs = [flags for flags in self.runs if context.cache == "f16" or "-fa off" not in flags]
        outputs = [self.side.run("llama-bench", context.model, *sizes, *flags.split()) for flags in runs]
        return [sample for output in outputs for sample in read_samples(output)]


def read_samples(output: Output) -> list[Sample]:
    def settings(test: dict[str, object]) -> str:
        return " ".join(f"{name}={test[name]}" for name in ("flash_attn", "repack", "load_mode") if name in test)

    tests = json.loads(output.out)
    return [Sample(CASES[test["n_prompt"]], max(test["samples_ts"]), settings(test), output.log) for test in tests]


@dataclass(frozen=True)
class Sweeper(Entrant):
    """A fork whose llama-bench cannot fill a context. Its llama-sweep-bench times the end of a long prompt instead."""

    def samples(self, context: Context, _batches: Sequence[int]) -> list[Sample]:
        stride = context.tokens // PROMPT_TOKENS
        sizes = ["-c", context.tokens + PROMPT_TOKENS, "--sweep-stride", max(stride, 1), "-n", NEW_TOKENS]
        sizes += ["--no-warmup", "--warmup-batch"]  # One batch, in the place of one token.
        samples = []
        for flags in self.runs:
            words = [*sizes, *context.cache_flags(), "--output-format", "jsonl", *flags.split()]
            output = self.side.run("llama-sweep-bench", context.model, *words)
            *_, last = (line for line in (output.out + output.log).splitlines() if line.startswith('{"n_kv_max"'))
            rates = json.loads(last)
            samples += [
                Sample(PROMPT.name, rates["speed_pp"], flags, ""),
                Sample(GENERATION.name, rates["speed_tg"], flags, ""),
            ]
        return samples


def entrant_for(name: str, launcher: Sequence[object], llama_bench: Path, flags: str) -> Entrant:
    side = Side(name, launcher, programs=llama_bench.parent)
    if "--n-depth" in run([llama_bench, "--help"]).out:
        return Entrant(side, [f"-r 2 {flags}"])
    return Sweeper(side, [flags])


def race(
    context: Context, entrants: Sequence[Entrant], rounds: int, batches: Sequence[int] = tuple(CASES)
) -> dict[tuple[str, str], Figures]:
    """By case and side. A round counts a side's fastest settings for each case. The order changes with every round."""
    results: dict[tuple[str, str], Figures] = {}
    for number in range(rounds):
        for entrant in reversed(entrants) if number % 2 else entrants:
            name = entrant.side.name
            best = {each.case: each for each in sorted(entrant.samples(context, batches), key=lambda each: each.rate)}
            for case, sample in best.items():
                say(f"  {context.model.stem}, {context.tokens} of {context.cache}, {case}, {name}: {sample.rate:.1f}")
                figures = results.setdefault((case, name), Figures(name))
                figures.rounds.append(sample.rate)
                figures.settings, figures.log = sample.settings, sample.log
    return results
