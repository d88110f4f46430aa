"""The chart that the README shows: the few speed ratios by which a user would choose."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from tables import Result

AHEAD, BEHIND = "#2166ac", "#999999"


class Headline(NamedTuple):
    label: str
    case: str
    peer: str  # How its name begins.


HEADLINES = [
    Headline("MoE layer, Q8_0, 1 token", "MoE, q8_0, int8 activations, 1 token", "ggml"),
    Headline("MoE layer, Q8_0, 512 tokens", "MoE, q8_0, int8 activations, 512 tokens", "ggml"),
    Headline("MoE layer, Q4_K, 1 token", "MoE, q4_k, int8 activations, 1 token", "ggml"),
    Headline("MoE layer, Q4_K, 512 tokens", "MoE, q4_k, int8 activations, 512 tokens", "ggml"),
    Headline("MoE layer, Q4_K, 512 tokens", "MoE, q4_k, int8 activations, 512 tokens", "kt-kernel"),
    Headline("matmul + reduce-scatter, bf16", "matmul_reduce_scatter, bf16, 1792 x 768 x 1280", "oneDNN and Open MPI"),
    Headline("all-reduce, 16 KiB", "all_reduce, rewritten, 16 KiB", "Open MPI"),
    Headline("all-reduce, 1 MiB", "all_reduce, rewritten, 1 MiB", "Open MPI"),
    Headline("all-reduce, 1 MiB", "all_reduce, rewritten, 1 MiB", "Intel MPI"),
    Headline("all-reduce over TCP, 1 MiB", "all_reduce over TCP, rewritten, 1 MiB", "Open MPI"),
    Headline("top 1000 of 1024", "top-k, 4800 x 1024, k = 1000, normal", "Highway"),
    Headline("top 8 of 256", "top-k, 4096 x 256, k = 8, normal", "torch.topk"),
]


def ratios_of(results: list[Result]) -> dict[str, float]:
    """By label. Of a case that was measured with near and with distant cores, the lower ratio counts."""
    ratios = {}
    for label, case, peer in HEADLINES:
        if found := [each["ratio"] for each in results if each["case"] == case and each["peer"].startswith(peer)]:
            ratios[f"{label}  vs  {peer}"] = min(found)
    return ratios


def draw_chart(results: list[Result], machine: str, path: Path) -> None:
    ratios = ratios_of(results)
    if not ratios:
        return
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(ratios)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    colors = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios.values()]
    axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, height=0.65, color=colors)
    for row, ratio in enumerate(ratios.values()):
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.2f}x", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    right = 1.6 * max(1, *ratios.values())
    axes.set(xscale="log", xlim=(0.9 * min(1, *ratios.values()), right), ylim=(len(ratios) - 0.4, -0.6))
    ticks = [tick for tick in (1, 2, 4, 8, 16) if tick <= right]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"The speed of symfuse over that of each peer ({machine})", fontsize=11)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """The same figure gives the same bytes."""
    with matplotlib.rc_context({"svg.hashsalt": "symfuse", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
