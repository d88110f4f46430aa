"""Runs llama.cpp's programs, stock or on symfuse, and checks which instructions they use."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SYMFUSE = ROOT / "build/bin/symfuse"
PROGRAMS = ROOT / "build-llama/bin"
CORES = sorted(os.sched_getaffinity(0))[:2]
LONGEST_RUN_SECONDS = 4 * 3600  # The stock program takes hours to fill the longest context of q8_0.

# What llama.cpp calls the features that matter to its kernels, by their names in /proc/cpuinfo.
FEATURES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
# What `build_ggml` in scripts/setup.sh leaves of them, for each value of SYMFUSE_ISA that caps it.
CAPS = {
    "portable": set[str](),
    "avx2": {"AVX2"},
    "avxvnni": {"AVX2", "AVX_VNNI"},
    "avx512": {"AVX2", "AVX512", "AVX512_VNNI"},
    "avx512bf16": {"AVX2", "AVX512", "AVX512_VNNI", "AVX512_BF16"},
}
CAP = os.environ.get("SYMFUSE_ISA", "")
# The programs' own ggml is built without AMX, which the stock side must have.
CPU_LIBRARY_FOLDER = ROOT / "build-ggml" / (CAP if CAP in CAPS else "native") / "bin"

Words = Sequence[object]


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Output:
    out: str
    log: str
    seconds: float
    peak_mib: float


def environment() -> dict[str, str]:
    """Without the variables that would change a side's flags or threads, or load a back end into the stock program."""
    unwanted = ("LLAMA_ARG_", "GGML_", "OMP_", "GOMP_", "SYMFUSE_THREADS", "SYMFUSE_BIND")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    folders = [str(CPU_LIBRARY_FOLDER), os.environ.get("LD_LIBRARY_PATH", "")]
    return variables | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def run(words: Words) -> Output:
    command = [str(word) for word in words]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment(), stdin=subprocess.DEVNULL, stdout=out, stderr=log)
        deadline = threading.Timer(LONGEST_RUN_SECONDS, os.kill, (process.pid, signal.SIGKILL))
        deadline.daemon = True
        deadline.start()
        _, status, usage = os.wait4(process.pid, 0)  # Popen.wait does not give the peak of memory.
        seconds = time.perf_counter() - start
        deadline.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        texts = out.read().decode(errors="replace"), log.read().decode(errors="replace")
    if process.returncode != 0:
        raise RunError(f"{shlex.join(command)} failed with status {process.returncode}:\n{texts[1][-2000:]}")
    return Output(*texts, seconds, usage.ru_maxrss / 1024)


def on_cores(*cores: int) -> Words:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


@dataclass(frozen=True)
class Side:
    """A way to run llama.cpp's programs."""

    name: str
    launcher: Words
    threads: int = 2
    beside: Callable[[], AbstractContextManager[object]] = nullcontext  # What runs elsewhere meanwhile.
    flags: Words = ()
    programs: Path = PROGRAMS

    def run(self, program: str, model: Path, *flags: object) -> Output:
        with self.beside():
            output = run(
                [*self.launcher, self.programs / program, "-m", model, "-t", self.threads, *self.flags, *flags]
            )
        on_symfuse = any(float(mib) > 0 for mib in re.findall(r"([\d.]+) MiB of weights run on symfuse", output.log))
        if on_symfuse != (SYMFUSE in self.launcher):
            raise RunError(f"{program} ran {'on' if on_symfuse else 'without'} symfuse as {self.name}:\n{output.log}")
        return output


STOCK = Side("stock llama.cpp", on_cores(*CORES))
OURS = Side("symfuse", [*on_cores(*CORES), SYMFUSE, "llama", "--pes", 1, "--"])


def search(pattern: str, text: str) -> re.Match[str]:
    if match := re.search(pattern, text):
        return match
    raise RunError(f"nothing matches {pattern} in:\n{text[-2000:]}")


def machine_info() -> dict[str, Any]:
    machine: dict[str, Any] = json.loads(run([SYMFUSE, "info", "--json"]).out)
    return machine


def log_of_short_run(side: Side, model: Path) -> str:
    flags = ["-p", "Any few words will do. " * 20, "-c", 16, "-b", 16, "--chunks", 1, "-fit", "off", "-lv", 4]
    return side.run("llama-perplexity", model, *flags).log


def check_instructions(model: Path, isa: str) -> str:
    """Returns the features that llama.cpp reports. On both sides they must be this CPU's, or those of the cap."""
    for program in ("llama-bench", "llama-batched-bench", "llama-perplexity", "ggml-rpc-server"):
        library = Path(search(r"libggml-cpu\S* => (.+) \(", run(["ldd", PROGRAMS / program]).out)[1])
        if library.parent != CPU_LIBRARY_FOLDER:
            raise RunError(f"{program} would load {library}, and not the one in {CPU_LIBRARY_FOLDER}")
    native = {FEATURES[flag] for flag in Path("/proc/cpuinfo").read_text().split() if flag in FEATURES}
    expected = CAPS.get(CAP, native)
    for side in (STOCK, OURS):
        log = log_of_short_run(side, model)
        reported = re.findall(r"(\w+) = 1 ", search(r"system_info:.*CPU : (.*)", log)[1])
        if set(reported) & set(FEATURES.values()) != expected:
            raise RunError(f"as {side.name}, llama.cpp uses {reported}, where it should use {sorted(expected)}")
        if side is OURS:
            search(rf"run on symfuse with {isa}\b", log)
    return " ".join(reported)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
