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
from tables import Result, print_tables

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build/bin/symfuse"
KT_KERNEL = ROOT / "build-kt-kernel"
CURRENT_PEERS = ROOT / "build-peers"
INTEL = ROOT / "build-intel"
USUAL_SUITES = [
    "moe",
    "formats",
    "attention",
    "sdpa",
    "slicing",
    "matmul",
    "collectives",
    "dispatch",
    "topk",
    "openshmem",
    "network",
]
SUITES = [*USUAL_SUITES, "intel"]
SELECTIVE_SUITES = ["formats", "attention", "slicing", "matmul", "collectives", "network", "intel"]

# A network namespace, in which no port is open to anyone else, and whose loopback a benchmark may slow down.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def commands(suite: str, only: list[str]) -> list[tuple[int, list[str | Path]]]:
    """Each has its threads per PE, and runs on two cores in all."""
    binary = ROOT / f"build/bin/bench_{suite}"
    if suite == "moe":
        return [(1, [PROGRAM, "run", "-n", "2", binary]), (2, [binary, "reference", "prefill", "decode"])]
    if suite in ("formats", "attention", "slicing"):
        return [(2, [binary, *only])]
    if suite == "topk":
        return [(2, [sys.executable, ROOT / "bench/topk.py", ROOT / "build/lib/libbench_topk.so"])]
    if suite == "sdpa":
        return [(2, ["env", f"PYTHONPATH={ROOT}/build/python", sys.executable, ROOT / "bench/sdpa.py"])]
    if suite == "openshmem":
        return [(1, [sys.executable, ROOT / "bench/openshmem.py"])]
    if suite == "intel":
        settings = [f"PATH={INTEL}/bin:{os.environ['PATH']}", f"LD_LIBRARY_PATH={INTEL}/lib", f"I_MPI_ROOT={INTEL}"]
        settings += [f"CCL_ROOT={INTEL}", "CCL_KVS_IFACE=lo", "CCL_LOG_LEVEL=error", "I_MPI_FABRICS=shm"]
        return [(1, [*ISOLATED, "env", *settings, "mpiexec.hydra", "-hosts", "127.0.0.1", "-n", "2", binary, *only])]
    is_current = (CURRENT_PEERS / "installed").exists()
    mpirun: list[str | Path] = [CURRENT_PEERS / "bin/mpirun" if is_current else "mpirun", "--allow-run-as-root"]
    mpirun += ["-n", "2", "--bind-to", "core", "--mca", "pml", "ob1"]
    if suite == "network":
        mpirun += ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo", "-x", "SYMFUSE_TRANSPORT=tls"]
        return [(1, [*ISOLATED, *mpirun, binary, *only])]
    # Only Open MPI's shared-memory path: it is its fastest on one host.
    return [(1, [*mpirun, "--mca", "btl", "self,sm" if is_current else "self,vader", binary, *only])]


def run(suite: str, rounds: int, only: list[str]) -> Iterator[Result]:
    for threads, words in commands(suite, only):
        # OpenBLAS picks its best kernels only if nothing overrides it.
        env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        env |= {"SYMFUSE_THREADS": str(threads), "BENCH_ROUNDS": str(rounds)}
        if KT_KERNEL.exists():
            env["BENCH_KT_KERNEL"] = shlex.join(map(str, [sys.executable, ROOT / "bench/kt_server.py", KT_KERNEL]))
        with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            for line in process.stdout:
                if line.startswith("{"):
                    yield {"suite": suite} | json.loads(line)
                else:
                    print(line, end="", file=sys.stderr)  # A peer's own message.
        if process.returncode != 0:
            sys.exit(f"the {suite} benchmark failed with status {process.returncode}")


def rows_to_keep(path: Path, machine: dict[str, Any], suites: list[str]) -> list[Result]:
    """The other suites' rows in an earlier file, which must be of the same machine."""
    if not path.exists():
        return []
    earlier = json.loads(path.read_text())
    kept = [result for result in earlier["results"] if result.get("suite") in set(SUITES) - set(suites)]
    if kept and describe(earlier) != describe(machine):
        sys.exit(f"{path} is of {describe(earlier)}, not {describe(machine)}: run every suite, or give another --out")
    return kept


def write_results(summary: dict[str, Any], results: list[Result], path: Path) -> None:
    """A line for each result, with four digits to a number."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    lines = ",\n".join(json.dumps(result) for result in rounded)
    path.write_text(f'{json.dumps(summary)[:-1]}, "results": [\n{lines}\n]}}\n')


def describe(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, 2 cores, {machine['isa']}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="scripts/bench.sh scaling measures all of this machine's cores, and scripts/bench.sh llama measures "
        "llama.cpp on symfuse. Each has its own --help.",
    )
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)}; by default all but intel, which installs 2 GB",
    )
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
        help="run some cases, as in formats --only q4_k 1 32, matmul --only bf16-large, or collectives --only "
        "broadcast 4096, and write no files",
    )
    arguments = parser.parse_args()
    for word in {"scaling", "llama", "types"} & set(arguments.suites):
        parser.error(f"{word} runs by itself, as the first word: scripts/bench.sh {word}")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    if arguments.only and (others := set(arguments.suites or USUAL_SUITES) - set(SELECTIVE_SUITES)):
        parser.error(f"--only is for {', '.join(SELECTIVE_SUITES)}, not {', '.join(sorted(others))}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    machine = json.loads(subprocess.check_output([PROGRAM, "info", "--json"]))
    suites = arguments.suites or USUAL_SUITES
    results = [] if arguments.only else rows_to_keep(arguments.out / "results.json", machine, suites)
    for suite in suites:
        print(f"\n## {suite}\n", flush=True)
        results += print_tables(run(suite, arguments.rounds, arguments.only))
    if arguments.only:
        return

    results.sort(key=lambda result: SUITES.index(result["suite"]))
    summary = {key: machine[key] for key in ("version", "cpu", "cores", "isa")}
    write_results(summary, results, arguments.out / "results.json")
    draw_chart(results, describe(machine), arguments.out / "ratios.svg")
    print(f"\nWrote the results to {arguments.out}")


if __name__ == "__main__":
    main()
