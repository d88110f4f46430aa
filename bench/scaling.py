"""Prints the MoE layer's rate on this machine: by threads in one PE, and by PEs that share all the cores."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from scaling_plan import GIB, LAYER_BYTES, Job, cache_bytes, count_layers, jobs_by_pes, jobs_by_threads
from turns import header, row

PROGRAMS = Path(__file__).resolve().parents[1] / "build/bin"
# Each job takes the threads and the pinning that the library gives it by default.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("SYMFUSE_THREADS", "SYMFUSE_BIND")}


def info(pes: int) -> dict[str, Any]:
    words = [str(PROGRAMS / "symfuse"), "info", "--json", "--pes", str(pes)]
    machine: dict[str, Any] = json.loads(subprocess.check_output(words, env=ENVIRONMENT))
    return machine


def measure(job: Job, layers: int, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """A result for each number of tokens."""
    launcher = [PROGRAMS / "symfuse", "run", "-n", job.pes]
    words = [*launcher, PROGRAMS / "bench_scaling", arguments.weights, job.placement, layers, *arguments.tokens]
    process = subprocess.run(
        [str(word) for word in words],
        env=ENVIRONMENT | {"BENCH_ROUNDS": str(arguments.rounds)},
        preexec_fn=lambda: os.sched_setaffinity(0, job.cpus),
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        sys.exit(f"the job of {job.pes} PEs on {len(job.cpus)} CPUs failed with status {process.returncode}")
    return [json.loads(line) for line in process.stdout.splitlines()]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive whole number')
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh scaling", description=__doc__)
    parser.add_argument("--weights", choices=LAYER_BYTES, default="q4_k", help="their format (q4_k)")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1, 32, 512], help="in a call (1 32 512)")
    parser.add_argument("--rounds", type=positive, default=11, help="samples of each rate; the median counts (11)")
    arguments = parser.parse_args()

    machine, caches = info(1), cache_bytes()
    try:
        layers = count_layers(arguments.weights, caches, machine["available_bytes"])
    except MemoryError as error:
        sys.exit(str(error))
    weight_bytes = layers * LAYER_BYTES[arguments.weights]
    print(
        f"{machine['cpu']}, {machine['isa']}. NUMA nodes: {machine['numa_nodes']}, L3 caches: {machine['l3_caches']}, "
        f"cores: {machine['cores']}, all caches: {caches >> 20} MiB.\n"
        f"Layers of width 2048 and intermediate size 768, top 8 of 128, in {arguments.weights}: {layers} in turn, "
        f"{weight_bytes / GIB:.1f} GiB in all.\n"
        "All PEs have the same tokens. GB/s counts the weights that they read."
    )
    columns = [
        f"{count} token{'s' * (count != 1)}: {unit}" for count in arguments.tokens for unit in ("tokens/s", "GB/s")
    ]
    header("PEs", "threads in all", "experts", *columns)
    for job in jobs_by_threads(info) + jobs_by_pes(info, weight_bytes):
        results = measure(job, layers, arguments)
        rates = [
            (f"{result['tokens_per_second']:.0f}", f"{result['bytes_per_second'] / 1e9:.1f}") for result in results
        ]
        row(job.pes, results[0]["threads"], job.placement, *(rate for pair in rates for rate in pair))


if __name__ == "__main__":
    main()
