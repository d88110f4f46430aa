"""Runs every operator beside its peers, prints a table of ratios, and writes the results and their chart."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chart import draw_chart

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build/bin/symfuse"
KT_KERNEL = ROOT / "build-kt-kernel"
SUITES = ["moe", "formats", "slicing", "matmul", "collectives", "dispatch", "topk", "openshmem", "network"]
SELECTIVE_SUITES = ["formats", "slicing"]

Result = dict[str, Any]


def commands(suite: str, only: list[str]) -> list[tuple[int, list[str | Path]]]:
    """Each has its threads per PE, and runs on two cores in all."""
    binary = ROOT / f"build/bin/bench_{suite}"
    if suite == "moe":
        return [(1, [PROGRAM, "run", "-n", "2", binary]), (2, [binary, "reference", "prefill", "decode"])]
    if suite in SELECTIVE_SUITES:
        return [(2, [binary, *only])]
    if suite == "topk":
        return [(2, [sys.executable, ROOT / "bench/topk.py", ROOT / "build/lib/libbench_topk.so"])]
    if suite == "openshmem":
        return [(1, [sys.executable, ROOT / "bench/openshmem.py"])]
    mpirun = ["mpirun", "--allow-run-as-root", "-n", "2", "--bind-to", "core"]
    if suite == "network":
        # In a network namespace of its own, whose loopback it may slow down.
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
        return [(1, [*isolated, *mpirun, *tcp, "-x", "SYMFUSE_TRANSPORT=ucx", binary])]
    # Only Open MPI's shared-memory path: it is its fastest on one host, and opens no port.
    return [(1, [*mpirun, "--mca", "btl", "self,vader", binary])]


def run(suite: str, rounds: int, only: list[str]) -> Iterator[Result]:
    for threads, words in commands(suite, only):
        # OpenBLAS picks its best kernels only if nothing overrides it.
        env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        env |= {"SYMFUSE_THREADS": str(threads), "BENCH_ROUNDS": str(rounds)}
        if KT_KERNEL.exists():
            env["BENCH_KT_KERNEL"] = shlex.join(map(str, [sys.executable, ROOT / "bench/kt_server.py", KT_KERNEL]))
        with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            yield from ({"suite": suite} | json.loads(line) for line in process.stdout)
        if process.returncode != 0:
            sys.exit(f"the {suite} benchmark failed with status {process.returncode}")


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def table_row(result: Result) -> str:
    low, high = result["quartiles"]
    case = result["case"]
    if "round_trip_ns" in result:
        case += f" (cores {result['round_trip_ns']:.0f} ns apart, {result['rounds']} rounds)"
    cells = [
        case,
        f"{result['pes']} x {result['threads']}",
        f"{figure(result['ours'])} {result['unit']}",
        result["peer"],
        figure(result["theirs"]),
        f"**{result['ratio']:.2f}** ({low:.2f} to {high:.2f})",
    ]
    return f"| {' | '.join(cells)} |"


def rows_to_keep(path: Path, machine: dict[str, Any], suites: list[str]) -> list[Result]:
    """The other suites' rows in an earlier file, which must be of the same machine."""
    if not path.exists():
        return []
    earlier = json.loads(path.read_text())
    kept = [result for result in earlier["results"] if result.get("suite") in set(SUITES) - set(suites)]
    if kept and describe(earlier) != describe(machine):
        sys.exit(f"{path} is of {describe(earlier)}, not {describe(machine)}: run every suite, or give another --out")
    return kept


def describe(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, 2 cores, {machine['isa']}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="scripts/bench.sh scaling measures all of this machine's cores, and scripts/bench.sh llama measures "
        "llama.cpp on symfuse. Each has its own --help.",
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--rounds", type=int, default=21, help="samples of each contender (21)")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/bench",
        help="the folder for the JSON and the chart; the rows of other suites there are kept",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="WORD",
        help="run some cases of formats or slicing, as in --only q4_k 1 32, and write no files",
    )
    arguments = parser.parse_args()
    for word in {"scaling", "llama"} & set(arguments.suites):
        parser.error(f"{word} runs by itself, as the first word: scripts/bench.sh {word}")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    if arguments.only and (others := set(arguments.suites or SUITES) - set(SELECTIVE_SUITES)):
        parser.error(f"--only is for {' and '.join(SELECTIVE_SUITES)}, not {', '.join(sorted(others))}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    machine = json.loads(subprocess.check_output([PROGRAM, "info", "--json"]))
    suites = arguments.suites or SUITES
    results = [] if arguments.only else rows_to_keep(arguments.out / "results.json", machine, suites)
    print("| case | PEs x threads | symfuse | peer | theirs | speed ratio (quartiles) |")
    print("| --- " * 6 + "|")
    for suite in suites:
        for result in run(suite, arguments.rounds, arguments.only):
            print(table_row(result), flush=True)
            results.append(result)
    if arguments.only:
        return

    results.sort(key=lambda result: SUITES.index(result["suite"]))
    summary = {key: machine[key] for key in ("version", "cpu", "cores", "isa")}
    (arguments.out / "results.json").write_text(json.dumps(summary | {"results": results}, indent=1) + "\n")
    draw_chart(results, describe(machine), arguments.out / "ratios.svg")
    print(f"\nWrote the results to {arguments.out}")


if __name__ == "__main__":
    main()
