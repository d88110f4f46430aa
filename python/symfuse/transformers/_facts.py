"""Puts a PE's inputs and weights into words, and finds where the PEs' words differ."""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symfuse._team import Team

Facts = dict[str, str]


class Difference(NamedTuple):
    words: str
    pe: int


def checksum(tensor: Tensor) -> int:
    """Summing each 4 KiB first makes it as fast as memory, which matters for a model's weights."""
    data = tensor.detach().cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    pages = data[: 0 if len(data) < 1 << 24 else len(data) // 4096 * 4096]
    return zlib.crc32(data[len(pages) :], zlib.crc32(pages.view(np.uint64).reshape(-1, 512).sum(1).tobytes()))


def described(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The data in `value`. Objects such as a streamer may well be on one PE alone."""
    if isinstance(value, Tensor):
        yield name, f"{value.dtype} {list(value.shape)} with checksum {checksum(value):08x}"
    elif isinstance(value, bool | int | float | str):
        yield name, repr(value)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from described(f"{name}[{index}]", item)
    elif isinstance(value, dict) or hasattr(value, "to_diff_dict"):
        for key, item in (value if isinstance(value, dict) else value.to_diff_dict()).items():
            yield from described(f"{name}[{key!r}]" if name else key, item)


def first_difference(team: Team, facts: Facts, *, partial: bool = False) -> Difference | None:
    """Collective. With `partial`, a PE may lack some of the others' facts."""
    text = json.dumps(facts).encode()
    sums = team.all_gather(np.array([[zlib.crc32(text), len(text)]]))
    if (sums == sums[0]).all():
        return None
    lengths = sums[:, 1].tolist()
    texts = np.split(team.all_gather(np.frombuffer(text, np.uint8), counts=lengths), np.cumsum(lengths)[:-1])
    everyone = [json.loads(bytes(each)) for each in texts]
    for name in {name: None for each in everyone for name in each}:
        values = [(team.job_pe(pe), each.get(name, "absent")) for pe, each in enumerate(everyone)]
        (first, value), *others = [known for known in values if not partial or known[1] != "absent"]
        for pe, other in others:
            if other != value:
                return Difference(f"{name} is {value} on PE {first}, and {other} on PE {pe}", pe)
    return None
