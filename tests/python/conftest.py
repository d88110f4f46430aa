"""Tests the package in build/python."""

import os
import sys
from pathlib import Path

PACKAGE_PARENT = str(Path(__file__).resolve().parents[2] / "build/python")
sys.path.insert(0, PACKAGE_PARENT)
os.environ["PYTHONPATH"] = PACKAGE_PARENT
os.environ["SYMFUSE_TIMEOUT"] = "120"
os.environ.pop("PYTHONUNBUFFERED", None)  # Or the PEs would mix their lines.

import torch  # noqa: E402

torch.set_num_threads(1)  # PEs are forked from this process, and OpenMP's threads would not come along.

# After a fork, PyTorch replaces a thread pool at its next use, without a lock. Transformers' loading threads would race
# for that, and one could fail with "Invalid thread pool!".
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
