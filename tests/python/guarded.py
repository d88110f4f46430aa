"""Matrices of which only some rows can be read: touching another kills the process."""

import ctypes
import mmap
from collections.abc import Container
from pathlib import Path

import numpy as np

BAND = 64
_PROT_NONE = 0


def guarded(path: Path, values: np.ndarray, readable: Container[int]) -> np.memmap:
    """`values` [..., rows, inputs] in a memory map. Rows are guarded in bands of 64, which must fill whole pages."""
    values.tofile(path)
    mapped = np.memmap(path, values.dtype, "r", shape=values.shape)
    mprotect = ctypes.CDLL(None).mprotect
    for matrix in mapped.reshape(-1, *values.shape[-2:]):
        for first in range(0, len(matrix), BAND):
            band = matrix[first : first + BAND]
            assert band.nbytes % mmap.PAGESIZE == 0
            if first not in readable:
                assert mprotect(ctypes.c_void_p(band.ctypes.data), ctypes.c_size_t(band.nbytes), _PROT_NONE) == 0
    return mapped
