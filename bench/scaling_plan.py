"""Which jobs the scaling benchmark runs on a machine, and with how many layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GIB = 1 << 30
MAX_PES = 512
LAYER_WEIGHTS = 128 * 3 * 2048 * 768
LAYER_BYTES = {"q4_k": LAYER_WEIGHTS * 144 // 256, "int8": LAYER_WEIGHTS}
PE_BYTES = 192 << 20  # The default workspace, the tokens, and the rows that the weights are packed from.

Info = Callable[[int], "dict[str, Any]"]  # What `symfuse info --json --pes N` prints.


@dataclass(frozen=True)
class Job:
    pes: int
    placement: str  # "whole" or "sliced".
    cpus: frozenset[int]  # The library shares these out, and pins a thread to each core.


def parse_cpus(text: str) -> frozenset[int]:
    """From a list such as "0-7,16"."""
    runs = [[int(end) for end in run.split("-")] for run in text.split(",")]
    return frozenset(cpu for run in runs for cpu in range(run[0], run[-1] + 1))


def powers_of_two(limit: int) -> set[int]:
    return {1 << exponent for exponent in range(limit.bit_length())}


def usable_cores(machine: dict[str, Any]) -> int:
    return max(1, int(min(machine["cores"], machine["cpu_quota"] or math.inf)))


def jobs_by_threads(info: Info) -> list[Job]:
    """One PE on the first 1, 2, 4 ... cores, so it fills a cache and then a NUMA node before it takes another."""
    machine = info(1)
    shares = info(min(machine["cores"], MAX_PES))["pes"]
    counts = {*powers_of_two(usable_cores(machine)), usable_cores(machine)}
    counts.add(max(1, min(machine["cores"] // machine["numa_nodes"], usable_cores(machine))))
    prefixes = (shares[: math.ceil(count * len(shares) / machine["cores"])] for count in sorted(counts))
    masks = (parse_cpus(",".join(share["cpus"] for share in prefix)) for prefix in prefixes)
    return [Job(1, "whole", cpus) for cpus in dict.fromkeys(masks)]


def jobs_by_pes(info: Info, weight_bytes: int) -> list[Job]:
    """2, 4 ... PEs on all cores, and one for each NUMA node and each L3 cache, as far as the memory goes."""
    machine = info(1)
    most = min(usable_cores(machine), MAX_PES, max(0, machine["available_bytes"] - weight_bytes) // PE_BYTES)
    counts = {*powers_of_two(most), machine["numa_nodes"], machine["l3_caches"]}
    cpus = parse_cpus(machine["pes"][0]["cpus"])
    return [Job(pes, kind, cpus) for kind in ("sliced", "whole") for pes in sorted(counts) if 1 < pes <= most]


def cache_bytes(cpus: Path = Path("/sys/devices/system/cpu")) -> int:
    """Of all the machine's caches, or 1 GiB if Linux does not say."""
    sizes = {}
    for size in cpus.glob("cpu[0-9]*/cache/index*/size"):
        cache = size.parent.name, (size.parent / "shared_cpu_list").read_text()
        sizes[cache] = int(size.read_text().strip().removesuffix("K")) << 10
    return sum(sizes.values()) or GIB


def count_layers(weights: str, caches: int, available: int) -> int:
    """An expert is used again after at least half of the others, so the weights must be twice the caches.

    They are four times as large, and at least 1 GiB since a virtual machine may understate its caches, as far as half
    of the available memory goes.
    """
    layer = LAYER_BYTES[weights]
    layers = min(math.ceil(max(4 * caches, GIB) / layer), available // 2 // layer)
    if layers * layer < 2 * caches:
        needed = 2 * math.ceil(2 * caches / layer) * layer
        raise MemoryError(
            f"weights that exceed {caches / GIB:.2f} GiB of caches need {needed / GIB:.1f} GiB of memory, "
            f"and {available / GIB:.1f} GiB is available"
        )
    return layers
