"""Runs the two builds of openshmem.c in turn, ours and Open MPI's, and prints a line of JSON for each case."""

import json
import os
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

BIN = Path(__file__).resolve().parents[1] / "build/bin"
OURS = [f"{BIN}/symfuse", "run", "-n", "2", f"{BIN}/bench_openshmem"]


def open_mpi(*options: str) -> list[str]:
    """On shared memory alone, with the heap that UCX maps. Its memory hooks crash in shmem_finalize."""
    common = "--allow-run-as-root -n 2 --bind-to core -x UCX_TLS=sm,self"
    settings = ["sshmem ucx", "btl self,vader", "pml ob1", "oob_tcp_if_include lo", "memory ^patcher"]
    settings += ["pml_ucx_tls any", "pml_ucx_devices any", *options]
    words = f"oshrun {common} {' '.join(f'--mca {setting}' for setting in settings)}".split()
    return [*words, f"{BIN}/bench_openshmem_peer"]


# Its collectives can be its own or MPI's, and each case counts the faster.
PEERS = {"Open MPI OSHMEM (MPI's collectives)": open_mpi(), "Open MPI OSHMEM (own collectives)": open_mpi("scoll ^mpi")}


def report(case: str, ours: list[float], peer: str, theirs: list[float]) -> None:
    """A virtual machine's cores move between runs, so the times shown are one round's: that with the median ratio."""
    rounds = sorted((their / our, our, their) for our, their in zip(ours, theirs, strict=True))
    low, (ratio, our, their), high = (rounds[(len(rounds) - 1) * quarters // 4] for quarters in (1, 2, 3))
    result = {
        "case": f"OpenSHMEM {case}",
        "pes": 2,
        "threads": 1,
        "unit": "us",
        "ours": 1e6 * our,
        "peer": peer,
        "theirs": 1e6 * their,
        "ratio": ratio,
        "quartiles": [low[0], high[0]],
    }
    print(json.dumps(result))


def main() -> None:
    contenders = [("ours", OURS), *PEERS.items()]
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(int(os.environ.get("BENCH_ROUNDS", "21"))):
        for name, words in contenders[:: -1 if turn % 2 else 1]:
            for line in subprocess.check_output(words, text=True).splitlines():
                time, case = line.split(" ", 1)
                seconds[case][name].append(float(time))

    ceiling = seconds.pop("memcpy")["ours"]
    for case, times in seconds.items():
        _, peer = min((statistics.median(times[name]), name) for name in PEERS)
        report(case, times["ours"], peer, times[peer])
    report("put, 1 MiB", seconds["put, 1 MiB"]["ours"], "memcpy", ceiling)


if __name__ == "__main__":
    main()
