"""The models' files, and the text that Granite reads. llama.cpp's own tools convert that model."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

from llama_programs import PROGRAMS, ROOT, run, say
from llama_wide import WIDE_MODELS, write_wide_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
USUAL_FILES = ["grouped", "latent", "delta", "Q4_K_M", "Q8_0"]
FILES = list(dict.fromkeys([*USUAL_FILES, *WIDE_MODELS, "IQ2_S", "IQ3_XXS"]))


@contextmanager
def making(path: Path) -> Iterator[Path]:
    """Gives a name to write to, so that an interrupted run leaves nothing that looks complete."""
    say(f"Making {path}")
    unfinished = path.with_name(f"unfinished-{path.name}")
    yield unfinished
    unfinished.rename(path)


def need_model(folder: Path, name: str) -> Path:
    """`name` is a wide model, or for Granite bf16, imatrix or a type of llama-quantize."""
    path = folder / f"{name}.gguf"
    if path.exists():
        return path
    with making(path) as unfinished:
        if name in WIDE_MODELS:
            write_wide_model(name, unfinished)
        elif name == "bf16":
            snapshot = importlib.import_module("huggingface_hub").snapshot_download(MODEL)
            converter = ROOT / "build-ggml-source/convert_hf_to_gguf.py"
            run([sys.executable, converter, snapshot, "--outtype", "bf16", "--outfile", unfinished])
        elif name == "imatrix":
            text = ["-f", need_text(folder), "-c", 512, "--from-chunk", 32, "--chunks", 8]  # Past the test's text.
            run([PROGRAMS / "llama-imatrix", "-m", need_model(folder, "bf16"), *text, "-o", unfinished])
        else:
            importance = ["--imatrix", need_model(folder, "imatrix")] if name.startswith("IQ") else []
            run([PROGRAMS / "llama-quantize", *importance, need_model(folder, "bf16"), unfinished, name])
    return path


def need_text(folder: Path) -> Path:
    """The Python language reference, as the standard library holds it for `help()`."""
    path = folder / "text.txt"
    if not path.exists():
        with making(path) as unfinished:
            unfinished.write_text("\n".join(topics.values()))
    return path
