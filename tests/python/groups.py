"""Process groups for the tests of the torch.distributed backend."""

import os
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symfuse.torch  # noqa: F401

from .jobs import forked

transports = pytest.mark.parametrize("transport", ["shm", "delayed", pytest.param("tls", marks=pytest.mark.full)])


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


def assert_same_as_on_gloo(body):
    ours = ranks(2, body)
    torch.testing.assert_close(ours, ranks(2, body, "gloo"), rtol=0, atol=0)
    return ours


def single(module, collective):
    """The form of a collective that takes one tensor, under the name that this release of PyTorch gives it."""
    names = (f"{collective}_{form}" for form in ("single", "into_tensor", "tensor"))
    return next(getattr(module, name) for name in names if hasattr(module, name))


def eventually(condition):
    """Waits for `condition` without a call that could help the backend along."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen within a minute"
        time.sleep(0.005)


def values(seed, *shape, dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
