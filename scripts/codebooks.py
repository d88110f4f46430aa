"""Writes src/kernels/formats/codebook_entries.h, from the constants of the `gguf` package."""

import textwrap
from pathlib import Path
from typing import Any

import gguf
import numpy as np

TARGET = Path(__file__).resolve().parents[1] / "src/kernels/formats/codebook_entries.h"
TYPES = {
    "kIq1Entries": gguf.quants.IQ1_S,
    "kIq2XxsEntries": gguf.quants.IQ2_XXS,
    "kIq2XsEntries": gguf.quants.IQ2_XS,
    "kIq2SEntries": gguf.quants.IQ2_S,
    "kIq3XxsEntries": gguf.quants.IQ3_XXS,
    "kIq3SEntries": gguf.quants.IQ3_S,
}
HEAD = """\
#pragma once

// Written by scripts/codebooks.py. The entries are constants of GGUF's types, which the ggml authors designed.
//
// An entry has the ranks of its 8 or 4 values among its type's, in 2 or 4 bits each, from the lowest bits up.

#include <cstdint>

namespace symfuse::detail {

// clang-format off
"""


def entries_of(kind: Any) -> list[int]:
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    return [int(entry) for entry in (ranks << np.arange(0, 16, 16 // ranks.shape[1])).sum(axis=1)]


def header() -> str:
    def array(name: str, entries: list[int]) -> str:
        words = " ".join(f"{entry:#06x}," for entry in entries)
        lines = textwrap.fill(words, 120, initial_indent="    ", subsequent_indent="    ")
        return f"inline constexpr std::uint16_t {name}[{len(entries)}] = {{\n{lines}\n}};\n"

    arrays = "\n".join(array(name, entries_of(kind)) for name, kind in TYPES.items())
    return f"{HEAD}{arrays}// clang-format on\n\n}}  // namespace symfuse::detail\n"


if __name__ == "__main__":
    TARGET.write_text(header())
