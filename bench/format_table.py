"""Times the GGUF types beside ggml on this CPU's instruction sets, and rewrites the table in docs/formats.md."""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs/bench/formats.json"
MANUAL = ROOT / "docs/formats.md"
MARKED = re.compile(r"(?s)(?<=<!-- begin: scripts/bench.sh types -->\n).*(?=<!-- end -->)")

# fmt: off
TIMED = [
    "q8_0", "q6_k", "q5_1", "q5_0", "q5_k", "q4_1", "q4_0", "q4_k", "iq4_nl", "iq4_xs", "nvfp4", "mxfp4", "q3_k",
    "iq3_s", "iq3_xxs", "q2_k", "iq2_s", "iq2_xs", "q2_0", "iq2_xxs", "tq2_0", "iq1_m", "tq1_0", "iq1_s", "q1_0",
    "f8_e4m3",
]
# fmt: on
UNTIMED = ["f32", "f16", "bf16", "int4", "int8_groups", "fp8", "mxfp8"]
TOKENS = [1, 8, 32, 512]

# With the build of ggml for each. AVX-512 stands for avx512bf16 too, whose kernels differ only for rows in bf16.
TUNED = {"avx2": "avx2", "avxvnni": "avxvnni", "avx512": "native"}
OTHERS = {"portable": "run", "amx": "emulated", "neon": "emulated"}

Figures = dict[str, Any]


def bench(isa: str, threads: int, rounds: int, *words: str) -> list[dict[str, Any]]:
    settings = {"SYMFUSE_ISA": isa, "SYMFUSE_THREADS": str(threads), "BENCH_ROUNDS": str(rounds)}
    settings["LD_LIBRARY_PATH"] = str(ROOT / "build-ggml" / TUNED[isa] / "bin")
    output = subprocess.check_output([ROOT / "build/bin/bench_formats", *words], env=os.environ | settings, text=True)
    return [json.loads(line) for line in output.splitlines()]


def measure(isa: str, name: str, rounds: int) -> Figures:
    layers = bench(isa, 2, rounds, name, "quantized", "ggml", *map(str, TOKENS))
    (unpacking,) = bench(isa, 1, rounds, name, "unpack")
    return {
        "microseconds": [round(layer["ours"]) for layer in layers],
        "over_ggml": [round(layer["ratio"], 2) for layer in layers],
        "unpacked_gb_per_s": round(unpacking["ours"], 1),
    }


def table(figures: Figures) -> str:
    def cell(isa: str, name: str) -> str:
        timed = figures.get(f"{name}, {isa}")
        return " / ".join(f"{ratio:.1f}" for ratio in timed["over_ggml"]) if timed else "tuned"

    def unpacking(name: str) -> str:
        timed = (figures.get(f"{name}, {isa}") for isa in ("avx2", "avx512"))
        return "; ".join(f"{each['unpacked_gb_per_s']:.1f}" for each in timed if each)

    head = ["format", *(f"`{isa}`" for isa in [*TUNED, *OTHERS]), "unpacking"]
    rows = [head, ["---"] * len(head)]
    rows += [
        [f"`{name}`", *(cell(isa, name) for isa in TUNED), *OTHERS.values(), unpacking(name)]
        for name in TIMED + UNTIMED
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh types", description=__doc__)
    parser.add_argument("--types", nargs="*", choices=TIMED, default=TIMED, help="all by default; the others are kept")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each side (3)")
    arguments = parser.parse_args()
    machine = json.loads(subprocess.check_output([ROOT / "build/bin/symfuse", "info", "--json"]))
    figures: Figures = json.loads(FIGURES.read_text()) if FIGURES.exists() else {}
    for isa in (isa for isa in TUNED if isa in machine["isas"]):
        for name in arguments.types:
            case = f"{name}, {isa}"
            figures[case] = measure(isa, name, arguments.rounds) | {"cpu": machine["cpu"]}
            print(case, figures[case], flush=True)
            lines = (f"{json.dumps(each)}: {json.dumps(values)}" for each, values in figures.items())
            FIGURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    MANUAL.write_text(MARKED.sub(table(figures), MANUAL.read_text()))


if __name__ == "__main__":
    main()
