"""Other machines than this one: described to hwloc, or this one with less, in a control group."""

import contextlib
import itertools
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

BINDINGS = [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}, {"GOMP_CPU_AFFINITY": "{0} {1}"}]


def two_cores():
    """A logical CPU of each of two cores."""
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(), cpu)
    if len(cores) < 2:
        pytest.skip("needs two cores")
    return list(cores.values())[:2]


def on_cpus(cpus, binding):
    """The options of a process that starts on `cpus`, with one of `BINDINGS`."""
    env = {name: value.format(*two_cores()) for name, value in binding.items()}
    return {"env": env, "preexec_fn": lambda: os.sched_setaffinity(0, cpus)}


def cpus_in(text):
    """Reads a list such as "0-2,5"."""
    runs = [run.split("-") for run in text.split(",")]
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]


def described(folder, packages):
    """The environment for a machine whose packages are lists of NUMA nodes, and those lists of L3 caches' cores."""
    cpus, nodes = itertools.count(), itertools.count()

    def element(kind, parts, attributes=""):
        cpu_set, node_set = (sum({part[field] for part in parts}) for field in (0, 1))
        sets = [f'{name}cpuset="{bitmap(cpu_set)}" {name}nodeset="{bitmap(node_set)}"' for name in ("", "complete_")]
        inner = "".join(part[2] for part in parts)
        return cpu_set, node_set, f'<object type="{kind}" {" ".join(sets)} {attributes}>{inner}</object>'

    def bitmap(bits):
        return ",".join(f"0x{bits >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, bits.bit_length(), 32)))

    def core(node):
        cpu = next(cpus)
        return element("Core", [element("PU", [(1 << cpu, 1 << node, "")], f'os_index="{cpu}"')])

    def group(caches):
        node = next(nodes)
        parts = [element("L3Cache", [core(node) for _ in range(count)], 'depth="3"') for count in caches]
        memory = element("NUMANode", [(*part[:2], "") for part in parts], f'os_index="{node}"')
        return element("Group", [(memory[0], memory[1], memory[2] + "".join(part[2] for part in parts))])

    machine = element("Machine", [element("Package", [group(node) for node in package]) for package in packages])
    (path := folder / "machine.xml").write_text(f'<topology version="2.0">{machine[2]}</topology>')
    return {"HWLOC_XMLFILE": str(path)}


@contextlib.contextmanager
def control_group(*, memory=None, cores=None):
    """Makes a control group inside this process's own, and yields the words that run a command in it."""
    controller = "cpu" if memory is None else "memory"
    groups = Path("/proc/self/cgroup").read_text()
    if own := re.search(rf"^\d+:(?:\w+,)*{controller}(?:,\w+)*:/(.*)$", groups, re.MULTILINE):
        parent = Path("/sys/fs/cgroup", controller, own[1])
        limits = {"memory": ("memory.limit_in_bytes", memory), "cpu": ("cpu.cfs_quota_us", int((cores or 0) * 1e5))}
    else:
        parent = Path("/sys/fs/cgroup", groups.rpartition("0::/")[2].strip())
        limits = {"memory": ("memory.max", memory), "cpu": ("cpu.max", int((cores or 0) * 1e5))}
    folder = parent / f"symfuse-test-{os.getpid()}"
    enter = ["sh", "-c", f'echo $$ > "{folder}/cgroup.procs" && exec "$@"', "sh"]
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(remove_when_empty, folder)
            name, limit = limits[controller]
            with (folder / name).open("r+") as file:
                file.write(str(limit))
            subprocess.run([*enter, "true"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make a control group: {error}")
        yield enter


def remove_when_empty(folder):
    deadline = time.monotonic() + 20
    while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
    folder.rmdir()
