"""The chart of llama.cpp's rates, stock and on symfuse."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from chart import AHEAD, BEHIND, save

ISA_NAMES = {"avx2": "AVX2", "avx512": "AVX-512 VNNI", "avx512bf16": "AVX-512", "amx": "AMX", "neon": "NEON"}
BAR = 0.38

Result = dict[str, Any]


def draw_bars(axes: Any, results: list[Result], files: list[str], longest: float) -> None:
    for result in results:
        place = files.index(result["file"])
        theirs, ours = result["theirs"]["median"], result["ours"]["median"]
        stock_bar = axes.barh(place - BAR / 2, theirs, height=0.92 * BAR, color=BEHIND, label="stock llama.cpp")
        our_bar = axes.barh(place + BAR / 2, ours, height=0.92 * BAR, color=AHEAD, label="on symfuse")
        axes.bar_label(stock_bar, [f"{theirs:.0f}"], padding=4, fontsize=9, color="#555555")
        axes.bar_label(our_bar, [f"{ours:.0f} ({result['ratio']:.2f}x)"], padding=4, fontsize=9, fontweight="bold")
    axes.set_visible(bool(results))
    axes.set(xlim=(0, 1.5 * longest), ylim=(len(files) - 0.45, -0.55), xticks=[])
    axes.set_yticks(range(len(files)), files)
    axes.tick_params(length=0, pad=6, labelsize=10)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_chart(results: list[Result], title: str, path: Path) -> None:
    """A row for each instruction set, and a column, with its own scale, for each case."""
    rates = [result for result in results if result["part"] in ("speed", "batched")]
    if not rates:
        return
    isas, cases, files = (list(dict.fromkeys(rate[key] for rate in rates)) for key in ("isa", "case", "file"))

    figure = Figure(figsize=(10, 1.3 + 0.75 * len(isas) * len(files)), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.08)
    grid = figure.subplots(len(isas), len(cases), squeeze=False, sharey=True, gridspec_kw={"hspace": 0.1})
    for column, case in enumerate(cases):
        of_case = [rate for rate in rates if rate["case"] == case]
        longest = max(rate[side]["median"] for rate in of_case for side in ("ours", "theirs"))
        grid[0, column].set_title(case.capitalize(), loc="left", fontsize=10, fontweight="bold")
        for row, isa in enumerate(isas):
            draw_bars(grid[row, column], [rate for rate in of_case if rate["isa"] == isa], files, longest)
    for row, isa in enumerate(isas):
        grid[row, 0].set_ylabel(ISA_NAMES.get(isa, isa), fontsize=10, fontweight="bold", labelpad=10)
    bars = {bar.get_label(): bar for axes in grid.flat for bar in axes.containers}
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, fontsize=11)
    save(figure, path)
