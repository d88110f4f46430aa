"""Times Python contenders in turns, and prints the comparisons as rows of a table."""

import json
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

Call = Callable[[], object]


def pause() -> None:
    """Long enough for the last contender's threads to stop spinning."""
    time.sleep(0.03)


def take_turns(
    contenders: Mapping[str, Call], rounds: int, calls: int = 1, before: Call = pause
) -> dict[str, list[float]]:
    """Each contender's seconds per call in each round, after one for warming up. `before` is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(1 + rounds):
        for name in contenders if number % 2 else reversed(list(contenders)):
            call = contenders[name]
            before()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: seconds[1:] for name, seconds in samples.items()}


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median over rounds of our speed over theirs, and its quartiles."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"**{middle:.2f}** ({low:.2f} to {high:.2f})"


def json_rounds() -> int:
    """As many as harness.cpp takes."""
    return max(1, int(os.environ.get("BENCH_ROUNDS", "21")))


def print_comparison(
    case: str, threads: int, isa: str, ours: Sequence[float], peer: str, theirs: Sequence[float]
) -> None:
    """One PE's seconds and a peer's in the same rounds, as the line of JSON that harness.cpp would print."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    line = {"case": case, "pes": 1, "threads": threads, "isa": isa, "unit": "us", "ours": 1e6 * statistics.median(ours)}
    rest = {"peer": peer, "theirs": 1e6 * statistics.median(theirs), "ratio": middle, "quartiles": [low, high]}
    print(json.dumps(line | rest, separators=(",", ":")), flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
