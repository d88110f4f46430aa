"""Shares a PE's cores with PyTorch.

Its OpenMP threads spin for milliseconds after each operator, and so do the library's. On the same cores each pool would
hold up the other, so PyTorch gets as many threads as the PE has, and the library runs on those.
"""

import os
import sys
import weakref

from symfuse import _core
from symfuse._team import Team

_waiting: weakref.WeakSet[Team] = weakref.WeakSet()


def share(world: Team) -> None:
    _waiting.add(world)
    if "torch" in sys.modules:
        share_with_torch()


def share_with_torch() -> None:
    """If PyTorch is imported after `init`, the extension module calls this when it meets the first tensor."""
    while _waiting:
        if not (world := _waiting.pop())._closed:
            _share(world)


def _share(world: Team) -> None:
    torch = sys.modules["torch"]
    before = torch.get_num_threads()
    # A lower count is the user's choice, except that torchrun sets 1 for want of a better guess.
    guessed = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    threads = before if before < world.threads and not guessed else world.threads

    def give_back() -> None:
        if torch.get_num_threads() == threads:
            torch.set_num_threads(before)

    if threads == world.threads:
        torch.set_num_threads(threads)
        world._on_close.append(give_back)
    _core.use_openmp(world._native, torch._C.__file__, threads, threads == world.threads > 1)
