"""The program's raw files, with ml_dtypes as the judge of bf16."""

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


def rounded(values, kind):
    return np.asarray(values, np.float32).astype(DTYPES[kind]).astype(np.float32)


def load(path, kind):
    return np.fromfile(path, DTYPES[kind]).astype(np.float32)
