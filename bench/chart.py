"""The chart of speed ratios that the README shows."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Comparisons with ourselves check for cliffs, and say nothing about a choice of library.
OWN_PEERS = ("symfuse", "our ", "the compute alone", "the transfer alone")
AHEAD, BEHIND = "#2166ac", "#999999"
ROW_INCHES = 0.27

Ratios = dict[tuple[str, str], float]  # By case and peer.


def ratios_of(results: list[dict[str, Any]]) -> Ratios:
    ratios: Ratios = {}
    for result in results:
        if not result["peer"].startswith(OWN_PEERS):
            ratios.setdefault((result["case"], result["peer"].partition(" (")[0]), result["ratio"])
    return ratios


def draw_bars(panel: Any, ratios: Ratios) -> None:
    axes = panel.subplots()
    labels = [f"{case}  vs  {peer}" for case, peer in ratios]
    colors = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios.values()]
    axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1, height=0.65, color=colors)
    for row, ratio in enumerate(ratios.values()):
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.2f}x", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    right = 1.6 * max(1, *ratios.values())
    axes.set(xscale="log", xlim=(0.7, right), ylim=(len(ratios) - 0.4, -0.6))
    ticks = [tick for tick in (1, 2, 4, 8, 16) if tick <= right]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


def layer_of(case: str) -> str:
    return case.rpartition(", ")[0]


def draw_grid(panel: Any, ratios: Ratios) -> None:
    """For cases that end in a number of tokens: a row for each layer, and a column for each peer and number."""
    cells = {(layer_of(case), (peer, int(case.split()[-2]))): ratio for (case, peer), ratio in ratios.items()}
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = sorted({column for _, column in cells})
    axes = panel.subplots()
    for (row, column), ratio in cells.items():
        x, y = columns.index(column), rows.index(row)
        axes.barh(y, 0.94, left=x - 0.47, height=0.86, color=AHEAD if ratio >= 1 else BEHIND)
        axes.text(x, y, f"{ratio:.2f}x", ha="center", va="center", fontsize=9, color="white" if ratio >= 1 else "black")
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks(range(len(columns)), [f"{peer}\n{count} token{'s' * (count != 1)}" for peer, count in columns])
    axes.set_yticks(range(len(rows)), rows)
    axes.xaxis.tick_top()
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def draw_chart(results: list[dict[str, Any]], machine: str, path: Path) -> None:
    formats = ratios_of([result for result in results if result["suite"] == "formats"])
    others = ratios_of([result for result in results if result["suite"] != "formats"])
    parts = [(draw_grid, formats, len({layer_of(case) for case, _ in formats})), (draw_bars, others, len(others))]
    parts = [part for part in parts if part[1]]
    if not parts:
        return
    heights = [0.6 + ROW_INCHES * rows for _, _, rows in parts]

    figure = Figure(figsize=(10, 0.4 + sum(heights)), layout="constrained", facecolor="white")
    panels = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
    for panel, (draw, ratios, _) in zip(panels.flat, parts, strict=True):
        draw(panel, ratios)
    figure.suptitle(f"The speed of symfuse over that of each peer or ceiling ({machine})", fontsize=11)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """The same figure gives the same bytes."""
    with matplotlib.rc_context({"svg.hashsalt": "symfuse", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
