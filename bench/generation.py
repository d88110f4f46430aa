"""Transformers on symfuse, in turns with stock llama.cpp's Q8_0: tokens per second on two cores.

Each way of running the model is a job of its own, which loads once and then sleeps until its turn comes.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from llama_models import MODEL, need_model
from llama_programs import CAP, CORES, ROOT, STOCK, SYMFUSE, RunError, check_instructions, machine_info, on_cores
from llama_rates import (
    ATTENTION,
    GENERATION,
    MAPPING,
    NEW_TOKENS,
    PINNING,
    PROMPT,
    PROMPT_TOKENS,
    REPACKING,
    Test,
    best_settings,
)
from turns import header, row, speedup

Options = dict[str, object]
Rate = Callable[[Test], float]

# PyTorch is held to the same instructions as symfuse and llama.cpp.
TORCH_CAPS = {"avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}}
TORCH_CAPS["avxvnni"] = TORCH_CAPS["avx2"] | {"ONEDNN_MAX_CPU_ISA": "AVX2_VNNI", "MKL_ENABLE_INSTRUCTIONS": "AVX2_E1"}

Q8_0: Options = {"quantize": "q8_0", "layers": "all"}
ROUNDED: Options = Q8_0 | {"quantize_activations": True}


@dataclass(frozen=True)
class Way:
    name: str
    options: Options
    pes: int = 1
    is_compiled: bool = False


WAYS = [
    Way("int8 experts", {"quantize": "int8", "arithmetic": "narrow"}),
    Way("q8_0", Q8_0),
    Way("q8_0, compiled", Q8_0, is_compiled=True),
    Way("q8_0 and activations", ROUNDED),
    Way("q8_0 and activations, compiled", ROUNDED, is_compiled=True),
    Way("q8_0 and activations, 2 PEs", ROUNDED, pes=2),
    Way("q8_0 and activations, compiled, 2 PEs", ROUNDED, pes=2, is_compiled=True),
]


@contextlib.contextmanager
def job(way: Way, dtype: str) -> Iterator[Rate]:
    request = json.dumps({"name": MODEL, "compiled": way.is_compiled, "options": way.options | {"dtype": dtype}})
    worker = [sys.executable, Path(__file__).with_name("generation_worker.py"), request]
    words = [str(word) for word in (*on_cores(*CORES), SYMFUSE, "run", "-n", way.pes, *worker)]
    with subprocess.Popen(
        words, env=os.environ | TORCH_CAPS.get(CAP, {}), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def rate(test: Test) -> float:
            assert process.stdin and process.stdout
            print(*((PROMPT_TOKENS, 0) if test is PROMPT else (0, NEW_TOKENS)), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RunError(f"the job for {way.name} has ended")
            return float(answer)

        rate(GENERATION)  # It loads and compiles before the next job starts.
        yield rate


def stock(folder: Path) -> Rate:
    model = need_model(folder, "Q8_0")
    machine = machine_info()
    features = check_instructions(model, machine["isa"])
    print(f"{MODEL} on 2 cores of {machine['cpu']}. symfuse uses {machine['isa']}, and llama.cpp {features}.")
    choices = [ATTENTION, REPACKING, MAPPING, PINNING]
    flags = {test.name: best_settings(test, STOCK, model, choices) for test in (PROMPT, GENERATION)}
    print(f"llama.cpp's best settings: {flags}")
    return lambda test: test.measure(STOCK, model, flags[test.name].split())[0]


def compare(sides: dict[str, Rate], rounds: int) -> None:
    rates: dict[tuple[str, str], list[float]] = {
        (name, test.name): [] for name in sides for test in (PROMPT, GENERATION)
    }
    for number in range(rounds):
        for test in (PROMPT, GENERATION):
            for name in reversed(sides) if number % 2 else sides:
                if test is GENERATION or "compiled" not in name:
                    rates[name, test.name].append(sides[name](test))

    def ratio(name: str, other: str, test: Test) -> str:
        """Rates stand where `speedup` takes times, so the two change places."""
        return speedup(rates[other, test.name], ours) if (ours := rates[name, test.name]) else ""

    header("way", "prompt, tokens/s", "over llama.cpp", "generation, tokens/s", "over llama.cpp")
    for name in sides:
        medians = [
            f"{statistics.median(each):.1f}" if (each := rates[name, test.name]) else ""
            for test in (PROMPT, GENERATION)
        ]
        row(name, medians[0], ratio(name, "llama.cpp", PROMPT), medians[1], ratio(name, "llama.cpp", GENERATION))
    header("way", "over", "prompt", "generation")
    pairs = [(name, "int8 experts") for name in sides if name in ("q8_0", "q8_0 and activations")]
    for name, other in pairs + [(name, name.removesuffix(", 2 PEs")) for name in sides if name.endswith("2 PEs")]:
        row(name, other, ratio(name, other, PROMPT), ratio(name, other, GENERATION))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build-llama-models", help="where the GGUF files are kept"
    )
    parser.add_argument("--dtype", default="float32", help="the model's type in PyTorch (float32)")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each side (5)")
    arguments = parser.parse_args()
    arguments.models.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as jobs:
        sides = {"llama.cpp": stock(arguments.models.resolve())}
        compare(sides | {way.name: jobs.enter_context(job(way, arguments.dtype)) for way in WAYS}, arguments.rounds)


if __name__ == "__main__":
    try:
        main()
    except RunError as error:
        sys.exit(str(error))
