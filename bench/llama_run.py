"""Compares llama.cpp on symfuse with the stock program on two cores, and writes the results and their chart."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from llama_chart import Result, draw_chart
from llama_models import FILES, MODEL, need_model, need_text
from llama_parts import PARTS, Task
from llama_programs import CORES, ROOT, RunError, check_instructions, machine_info, say
from scaling import positive
from tables import figure
from turns import header, row


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh llama", description=__doc__, epilog="SYMFUSE_ISA caps the instructions of both sides."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES, help="the model's files; both by default")
    parser.add_argument("--rounds", type=positive, default=3, help="samples of each side (3)")
    parser.add_argument("--chunks", type=positive, default=8, help="of 512 tokens, for the divergence (8)")
    parser.add_argument(
        "--same-settings", action="store_true", help="take the best settings from the JSON, where it has them"
    )
    parser.add_argument(
        "--models",
        type=Path,
        default=ROOT / "build-llama-models",
        help="the folder of bf16.gguf, Q8_0.gguf and Q4_K_M.gguf; what is missing is made",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/bench",
        help="the folder for the JSON and the chart; the rows of other parts and instruction sets there are kept",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    if len(CORES) < 2:
        parser.error("the benchmark needs two cores")
    return arguments


class Report:
    """The files in a folder, with the results of earlier runs on the same CPU."""

    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        self.path = folder / "llama.json"
        self.summary = {key: machine[key] for key in ("version", "cpu", "isas")} | {"model": MODEL}
        self.results: list[Result] = []
        if self.path.exists():
            earlier = json.loads(self.path.read_text())
            if (earlier["cpu"], earlier["isas"]) != (machine["cpu"], machine["isas"]):
                sys.exit(f"{self.path} is of another CPU ({earlier['cpu']}): remove it, or give another --out")
            self.results = earlier["results"]

    def matching(self, key: dict[str, str]) -> list[Result]:
        return [result for result in self.results if key.items() <= result.items()]

    def settings(self, key: dict[str, str]) -> dict[tuple[str, str], str]:
        sides = [(result["case"], result[side]) for result in self.matching(key) for side in ("ours", "theirs")]
        return {(case, side["name"]): side["settings"] for case, side in sides}

    def replace(self, key: dict[str, str], results: list[Result]) -> None:
        def place(result: Result) -> tuple[int, int, int]:
            widest_first = -self.summary["isas"].index(result["isa"])
            return widest_first, list(PARTS).index(result["part"]), FILES.index(result["file"])

        outdated = self.matching(key)
        self.results = sorted([result for result in self.results if result not in outdated] + results, key=place)
        self.path.write_text(json.dumps(self.summary | {"results": self.results}, indent=1) + "\n")
        title = f"Tokens per second of Granite 3.1 1B-A400M ({self.summary['cpu']}, 2 cores)"
        draw_chart(self.results, title, self.path.with_suffix(".svg"))


def print_row(result: Result) -> None:
    def cell(side: dict[str, Any]) -> str:
        return f"{side['name']}: {figure(side['median'])}" + (f" (`{side['settings']}`)" if side["settings"] else "")

    low, high = result["range"]
    ratio = f"**{result['ratio']:.2f}**" + (f" ({low:.2f} to {high:.2f})" if low != high else "")
    case = f"{result['case']}, {result['unit']}"
    row(result["part"], result["file"], case, cell(result["ours"]), cell(result["theirs"]), ratio, result["note"])


def measure(arguments: argparse.Namespace) -> None:
    folder = arguments.models.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = machine_info()
    report = Report(arguments.out, machine)
    models = [need_model(folder, name) for name in arguments.files]
    features = check_instructions(models[0], need_text(folder), machine["isa"])

    print(f"{MODEL} on 2 cores of {machine['cpu']}. symfuse uses {machine['isa']}, and llama.cpp {features}.")
    header("part", "file", "case", "ours", "theirs", "ours / theirs (range)", "note")
    for part in arguments.parts or PARTS:
        for model in models:
            key = {"isa": machine["isa"], "part": part, "file": model.stem}
            known = report.settings(key) if arguments.same_settings else {}
            results: list[Result] = []
            for comparison in PARTS[part](Task(model, arguments.rounds, arguments.chunks, known)):
                results.append({**key, **comparison.as_json(), "ggml_features": features})
                print_row(results[-1])
            report.replace(key, results)  # At once, so that a later failure loses nothing.
    say(f"\nWrote the results to {arguments.out}")


if __name__ == "__main__":
    try:
        measure(parse())
    except RunError as error:
        sys.exit(str(error))
