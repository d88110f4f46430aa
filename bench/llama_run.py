"""Compares llama.cpp on symfuse with the stock program on two cores, and writes the results and their chart."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from llama_chart import Result, draw_chart
from llama_contexts import entrant_for
from llama_models import FILES, MODEL, USUAL_FILES, need_model
from llama_parts import PARTS, Task
from llama_programs import CORES, ROOT, RunError, check_instructions, machine_info, on_cores, say
from llama_rates import PROMPT_TOKENS
from scaling import positive
from tables import figure
from turns import header, row

CACHES = ["f16", "q8_0"]
CONTEXTS = [0, 4096, 8192, 16384, 32768]


def context(text: str) -> int:
    if int(text) < 0 or int(text) % PROMPT_TOKENS:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of {PROMPT_TOKENS}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench.sh llama", description=__doc__, epilog="SYMFUSE_ISA caps the instructions of both sides."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--files", nargs="+", choices=FILES, default=USUAL_FILES, help=f"the models ({' '.join(USUAL_FILES)})"
    )
    parser.add_argument("--rounds", type=positive, default=3, help="samples of each side (3)")
    parser.add_argument("--chunks", type=positive, default=2, help="of 4,096 tokens, for the divergence (2)")
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES, help="both by default")
    parser.add_argument(
        "--contexts", nargs="+", type=context, default=CONTEXTS, help=f"for the speed ({' '.join(map(str, CONTEXTS))})"
    )
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "LLAMA_BENCH", "FLAGS"),
        help="a further peer for the speed: the path of its llama-bench, and its flags in one word, as in ' -rtr'",
    )
    parser.add_argument(
        "--models",
        type=Path,
        default=ROOT / "build-llama-models",
        help="the folder of the models' files; what is missing is made",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/bench",
        help="the folder for the JSON and the chart; the rows there that this run does not measure are kept",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    if missing := [path for _, path, _ in arguments.peer if not Path(path).is_file()]:
        parser.error(f"{missing[0]} is not a file")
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

    def add(self, result: Result) -> None:
        """It replaces an earlier one of the same case, and is written at once, so that a failure loses nothing."""

        def place(each: Result) -> tuple[object, ...]:
            widest_first = -self.summary["isas"].index(each["isa"])
            group = widest_first, list(PARTS).index(each["part"]), FILES.index(each["file"])
            return *group, each["cache"], each["context"], each["case"], each["ours"]["name"], each["theirs"]["name"]

        self.results = sorted([*(each for each in self.results if place(each) != place(result)), result], key=place)
        self.path.write_text(json.dumps(self.summary | {"results": self.results}, indent=1) + "\n")

    def draw(self) -> None:
        title = f"Tokens per second on two cores of {self.summary['cpu']}"
        draw_chart(self.results, title, self.path.with_suffix(".svg"))


def print_row(result: Result) -> None:
    def cell(side: dict[str, Any]) -> str:
        return f"{side['name']}: {figure(side['median'])}" + (f" (`{side['settings']}`)" if side["settings"] else "")

    low, high = result["range"]
    ratio = f"**{result['ratio']:.2f}**" + (f" ({low:.2f} to {high:.2f})" if low != high else "")
    case = f"{result['case']} after {result['context']} of {result['cache']}, {result['unit']}"
    row(result["part"], result["file"], case, cell(result["ours"]), cell(result["theirs"]), ratio, result["note"])


def measure(arguments: argparse.Namespace) -> None:
    folder = arguments.models.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = machine_info()
    report = Report(arguments.out, machine)
    models = [need_model(folder, name) for name in arguments.files]
    features = check_instructions(models[0], machine["isa"])

    print(f"On 2 cores of {machine['cpu']}. symfuse uses {machine['isa']}, and llama.cpp {features}.")
    header("part", "file", "case", "ours", "theirs", "ours / theirs (range)", "note")
    peers = [entrant_for(name, on_cores(*CORES), Path(path), flags) for name, path, flags in arguments.peer]
    for part in arguments.parts or PARTS:
        for model in models:
            task = Task(model, arguments.rounds, arguments.chunks, arguments.caches, arguments.contexts, peers)
            for comparison in PARTS[part](task):
                result = {"isa": machine["isa"], "part": part, "file": model.stem} | comparison.as_json()
                report.add(result | {"ggml_features": features})
                print_row(result)
    report.draw()
    say(f"\nWrote the results to {arguments.out}")


if __name__ == "__main__":
    try:
        measure(parse())
    except RunError as error:
        sys.exit(str(error))
