"""Process groups for the tests of the torch.distributed backend."""

import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

import symfuse.torch  # noqa: F401

from .jobs import forked


def ranks(size, body, backend="symfuse", dying=()):
    """Returns `body(rank)` of each rank of a process group, and None for those that are meant to be `dying`."""

    def member(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, timeout = f"file://{folder}/store", timedelta(seconds=120)
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timeout)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return (result,)

    with tempfile.TemporaryDirectory() as folder:
        results = forked(size, member)
    assert [rank for rank, result in enumerate(results) if result is None] == list(dying), "the wrong ranks died"
    return [result and result[0] for result in results]


def values(seed, *shape, dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
