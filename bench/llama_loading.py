"""Times the loading of a model's weights, and the least that it could take."""

import mmap
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from llama_programs import CORES, Side, log_of_short_run, search

PIECE = 8 << 20


def seconds_to_load(side: Side, model: Path) -> float:
    """By llama.cpp's log: from when the buffers have been made until the context is begun."""
    stamp = r"(\d+)\.(\d\d)\.(\d{3})\.(\d{3}) [A-Z] "
    rest = search(rf"(?s).*\n({stamp}[^\n]*model buffer size.*)", log_of_short_run(side, model))[1]
    start, end, *_ = (60 * int(m) + float(f"{s}.{ms}{us}") for m, s, ms, us in re.findall(stamp, rest))
    return end - start


def seconds_to_copy(model: Path) -> float:
    """From the mapped file to new huge pages, with a thread for each core."""
    size = model.stat().st_size
    with (
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as source,
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as fresh,
        ThreadPoolExecutor(len(CORES)) as threads,
    ):

        def copy(first: int) -> None:
            part = slice(first, first + PIECE)
            np.frombuffer(fresh, np.uint8)[part] = np.frombuffer(source, np.uint8)[part]

        for mapping in (source, fresh):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        start = time.perf_counter()
        list(threads.map(copy, range(0, size, PIECE)))
        return time.perf_counter() - start
