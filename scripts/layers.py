"""Fails if a file includes a header of a layer above its own: layers.py FILE...

The layers are those of docs/architecture.md. Paths are relative to the current folder, which is the project's root.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each layer may include beside itself and the public headers.
BELOW = {
    "include": (),
    "src/base": (),
    "src/kernels": ("src/base",),
    "src/runtime": ("src/base", "src/kernels"),
    "src/collectives": ("src/base", "src/kernels", "src/runtime"),
    "src/ops": ("src/base", "src/kernels", "src/runtime", "src/collectives"),
    "src/openshmem": ("src/base", "src/runtime/port.h"),
    "python": (),
    "llama": (),
    "cli": ("llama/job",),
    "examples": (),
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(file: Path) -> str | None:
    return next((layer for layer in BELOW if file.is_relative_to(layer)), None)


def resolve(name: str, file: Path) -> Path | None:
    """None for a header that is not the project's."""
    folders = (file.parent, file.parts[0], "include", "src", "llama", "cli", "tests", "bench", ".")
    candidates = (Path(os.path.normpath(Path(folder, name))) for folder in folders)
    return next((header for header in candidates if header.is_file()), None)


def findings(file: Path) -> Iterator[str]:
    if (layer := layer_of(file)) is None:
        if file.is_relative_to("src"):
            yield f"{file}: its folder is in no layer"
        return
    allowed = (layer, "include", *BELOW[layer])
    for number, line in enumerate(file.read_text().splitlines(), 1):
        header = resolve(match[1], file) if (match := INCLUDE.match(line)) else None
        if header is not None and not any(header.is_relative_to(folder) for folder in allowed):
            yield f"{file}:{number}: {layer} may not include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(finding for name in sys.argv[1:] for finding in findings(Path(name))) or 0)
