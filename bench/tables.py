"""The benchmarks' results as Markdown tables."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Result = dict[str, Any]

SWEPT = re.compile(r".+, (rewritten|unchanged), \d+ \w*B")


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_case(result: Result) -> None:
    low, high = result["quartiles"]
    distance = " ({cores} cores, {round_trip_ns:.0f} ns, {rounds} rounds)".format(**result) if "cores" in result else ""
    print_row(
        result["case"] + distance,
        f"{result['pes']} x {result['threads']}",
        f"{figure(result['ours'])} {result['unit']}",
        result["peer"],
        figure(result["theirs"]),
        f"**{result['ratio']:.2f}** ({low:.2f} to {high:.2f})",
    )


def print_sweep(peer: str, results: list[Result]) -> None:
    """A row for each collective, kind of input and distance, and a column for each size."""
    rows: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    sizes: dict[str, None] = {}
    for result in results:
        row, _, size = result["case"].rpartition(", ")
        sizes[size] = None
        rows[row, result.get("cores", "")][size] = f"{result['ratio']:.2f}"
    print()
    print_head(f"speed over {peer}'s", *sizes)
    for row, cells in rows.items():
        print_row(", ".join(filter(None, row)), *(cells.get(size, "") for size in sizes))


def print_tables(arriving: Iterable[Result]) -> list[Result]:
    """Prints single cases as they arrive and then the sweeps, and returns them all."""
    results = []
    sweeps = defaultdict(list)
    print_head("case", "PEs x threads", "symfuse", "peer", "theirs", "speed ratio (quartiles)")
    for result in arriving:
        results.append(result)
        if SWEPT.fullmatch(result["case"]):
            sweeps[result["peer"]].append(result)
        else:
            print_case(result)
    for peer, swept in sweeps.items():
        print_sweep(peer, swept)
    return results
