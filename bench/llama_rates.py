"""Finds each side's best settings for a test, and then has the sides take turns."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llama_programs import CORES, Output, Side, say, search

PROMPT_TOKENS, NEW_TOKENS = 512, 64
SEQUENCES, SEQUENCE_CONTEXT, SEQUENCE_TOKENS = 8, 2048, 32

# Flags that exclude each other. The first is where the search starts, and an empty one is the program's default.
Choice = Sequence[str]
ATTENTION: Choice = ["-fa on", "-fa off"]
# Weights that are read, and not mapped, may get huge pages.
MAPPING: Choice = ["", "-lm none"]
REPACKING: Choice = ["", "--repack 0"]
PINNING: Choice = ["", f"-C {sum(1 << core for core in CORES):#x} --cpu-strict 1"]


@dataclass(frozen=True)
class Test:
    name: str
    measure: Callable[[Side, Path, list[str]], tuple[float, Output]]  # Tokens per second, given flags.


@dataclass
class Figures:
    """One side's figure in each round."""

    name: str
    rounds: list[float] = field(default_factory=list)
    settings: str = ""
    log: str = ""


def llama_bench(side: Side, model: Path, flags: list[str], prompt: int, new: int) -> tuple[float, Output]:
    """The better of two repetitions. Its own warm-up would take as long as one, and count for nothing."""
    output = side.run("llama-bench", model, "-p", prompt, "-n", new, "-r", 2, "--no-warmup", "-o", "jsonl", *flags)
    return max(json.loads(output.out)["samples_ts"]), output


def batched_bench(side: Side, model: Path, flags: list[str]) -> tuple[float, Output]:
    sizes = ["-npl", SEQUENCES, "-npp", SEQUENCE_CONTEXT, "-ntg", SEQUENCE_TOKENS]
    sizes += ["-c", SEQUENCES * (SEQUENCE_CONTEXT + 256)]
    output = side.run("llama-batched-bench", model, *sizes, "--output-format", "jsonl", *flags)
    return float(search(r'"speed_tg": ([\d.]+)', output.out + output.log)[1]), output


PROMPT = Test(f"prompt of {PROMPT_TOKENS} tokens", partial(llama_bench, prompt=PROMPT_TOKENS, new=0))
GENERATION = Test("generation", partial(llama_bench, prompt=0, new=NEW_TOKENS))
BATCHED = Test(f"generation of {SEQUENCES} sequences", batched_bench)


def best_settings(test: Test, side: Side, model: Path, choices: Sequence[Choice]) -> str:
    """Tries one change at a time, and keeps it if it is faster. Close calls are repeated: the machine drifts."""

    def rate(flags: list[str]) -> float:
        words = " ".join(flags).split()
        found, _ = test.measure(side, model, words)
        say(f"  {model.stem}, {test.name}, {side.name}, {' '.join(words)}: {found:.1f} tokens/s")
        return found

    best = [choice[0] for choice in choices]
    best_rate = rate(best)
    for index, choice in enumerate(choices):
        for flag in choice[1:]:
            changed = [*best[:index], flag, *best[index + 1 :]]
            changed_rate = rate(changed)
            if 0.75 < changed_rate / best_rate < 1 / 0.75:
                best_rate, changed_rate = max(best_rate, rate(best)), max(changed_rate, rate(changed))
            if changed_rate > best_rate:
                best, best_rate = changed, changed_rate
    return " ".join(filter(None, best))


def alternate(test: Test, model: Path, sides: Sequence[tuple[Side, str]], rounds: int) -> list[Figures]:
    """Each side with its settings. The order changes with every round."""
    turns = [(side, Figures(side.name, settings=settings)) for side, settings in sides]
    for number in range(rounds):
        for side, figures in reversed(turns) if number % 2 else turns:
            rate, output = test.measure(side, model, figures.settings.split())
            figures.rounds.append(rate)
            figures.log = output.log
    return [figures for _, figures in turns]


@dataclass(frozen=True)
class Comparison:
    case: str
    unit: str
    ours: Figures
    theirs: Figures
    note: str = ""
    cache: str = "f16"
    context: int = 0

    def ratios(self) -> list[float]:
        return [our / their for our, their in zip(self.ours.rounds, self.theirs.rounds, strict=True)]

    def as_json(self) -> dict[str, object]:
        def side(figures: Figures) -> dict[str, object]:
            median = statistics.median(figures.rounds)
            return {"name": figures.name, "median": median, "rounds": figures.rounds, "settings": figures.settings}

        ratios = self.ratios()
        return {
            "cache": self.cache,
            "context": self.context,
            "case": self.case,
            "unit": self.unit,
            "ours": side(self.ours),
            "theirs": side(self.theirs),
            "ratio": statistics.median(ratios),
            "range": [min(ratios), max(ratios)],
            "note": self.note,
        }
