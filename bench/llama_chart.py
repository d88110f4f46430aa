"""The chart of llama.cpp's speed against the context: stock, on symfuse, and of any further peer."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from chart import AHEAD, BEHIND, save
from llama_programs import OURS, STOCK
from llama_rates import GENERATION, PROMPT

TITLES = {"grouped": "Grouped attention", "latent": "Latent attention", "delta": "Gated delta"}
COLORS = {OURS.name: AHEAD, STOCK.name: BEHIND}
PEER_COLOR = "#d6804d"

Result = dict[str, Any]


def draw_lines(axes: Any, results: list[Result]) -> None:
    lines: dict[tuple[str, str], dict[int, float]] = {}
    for result in results:
        for side in (result["ours"], result["theirs"]):
            lines.setdefault((side["name"], result["cache"]), {})[result["context"]] = side["median"]
    for (name, cache), rates in lines.items():
        contexts, values = zip(*sorted(rates.items()), strict=True)
        style = {"color": COLORS.get(name, PEER_COLOR), "linestyle": "-" if cache == "f16" else ":", "markersize": 4}
        axes.plot(contexts, values, marker="o" if cache == "f16" else "x", label=f"{name}, {cache} cache", **style)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)


def draw_chart(results: list[Result], title: str, path: Path) -> None:
    """A column for each model that has several contexts, and a row for each instruction set and case."""
    rates = [result for result in results if result["part"] == "speed" and result["ours"]["name"] == OURS.name]
    contexts = {rate["file"]: {each["context"] for each in rates if each["file"] == rate["file"]} for rate in rates}
    files = [file for file in contexts if len(contexts[file]) > 1]
    rows = [(isa, test.name) for isa in dict.fromkeys(rate["isa"] for rate in rates) for test in (PROMPT, GENERATION)]
    if not files:
        return

    figure = Figure(figsize=(10, 1.2 + 2.2 * len(rows)), layout="constrained", facecolor="white")
    grid = figure.subplots(len(rows), len(files), squeeze=False, sharex="col")
    for column, file in enumerate(files):
        grid[0, column].set_title(TITLES.get(file, f"Granite {file}"), loc="left", fontsize=10, fontweight="bold")
        grid[-1, column].set_xlabel("tokens of context", fontsize=9)
        for row, (isa, case) in enumerate(rows):
            grid[row, 0].set_ylabel(f"{case}, {isa}", fontsize=9, fontweight="bold")
            draw_lines(
                grid[row, column],
                [each for each in rates if (each["file"], each["isa"], each["case"]) == (file, isa, case)],
            )
    lines = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle(title, fontsize=11)
    save(figure, path)
