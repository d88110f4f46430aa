"""`symfuse.attention` against PyTorch's `scaled_dot_product_attention`, on the same tensors and threads.

    python bench/sdpa.py [QUERIES...]

Prints a line of JSON for each comparison, as harness.cpp does.
"""

import itertools
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import symfuse
from turns import json_rounds, print_comparison, take_turns

CONTEXT = 8192
# Heads, KV heads, and the sizes of a key and of a value.
SHAPES = {
    "32 heads on 4 of 128": (32, 4, 128, 128),
    "64 heads on 8 of 64": (64, 8, 64, 64),
    "16 heads on 2 of 256": (16, 2, 256, 256),
    "16 latent heads": (16, 1, 576, 512),
    "128 latent heads": (128, 1, 576, 512),
}

Attention = Callable[[Tensor, Tensor], Tensor]


def pytorch_ways(q: Tensor, kv_heads: int, value_size: int) -> dict[str, Attention]:
    """Its fused kernel needs values as wide as the keys, so latent ones are cut afterwards."""
    _, heads, queries, size = q.shape
    mask = torch.ones(queries, CONTEXT, dtype=torch.bool).tril(CONTEXT - queries) if queries > 1 else None
    grouped = q.view(1, kv_heads, heads // kv_heads * queries, size)
    grouped_mask = None if mask is None else mask.repeat(heads // kv_heads, 1)
    return {
        "SDPA": lambda k, v: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[..., :value_size],
        "SDPA, a group's heads as queries": lambda k, v: scaled_dot_product_attention(grouped, k, v, grouped_mask)[
            ..., :value_size
        ],
    }


def compare(world: symfuse.Team, name: str, dtype: torch.dtype, queries: int) -> None:
    heads, kv_heads, size, value_size = SHAPES[name]
    q = torch.randn(1, heads, queries, size).to(dtype)
    first = torch.randn(1 if value_size < size else 2, 1, kv_heads, CONTEXT, size).to(dtype)
    # Enough layers to leave every cache of the CPU before their next turn.
    layers = itertools.cycle(
        [(each[0], each[-1]) for each in (first.clone() for _ in range(1 + 2**28 // first.nbytes))]
    )
    ways: dict[str, Attention] = {"symfuse": lambda k, v: symfuse.attention(world, q, k, v[..., :value_size])}
    ways |= pytorch_ways(q, kv_heads, value_size)

    ours, *others = (way(first[0], first[-1]).flatten().float() for way in ways.values())
    assert all((other - ours).norm() < 0.02 * ours.norm() for other in others), f"{name}: the results differ"

    def on_next_layer(way: Attention) -> Callable[[], Tensor]:
        return lambda: way(*next(layers))

    calls = max(1, 32 // queries)
    seconds = take_turns({label: on_next_layer(way) for label, way in ways.items()}, json_rounds(), calls)
    mine = seconds.pop("symfuse")
    fastest = min(seconds, key=lambda label: sorted(seconds[label])[len(mine) // 2])
    case = f"{name}, {str(dtype).removeprefix('torch.')}, {queries} on {CONTEXT}"
    print_comparison(case, world.threads, world.isa, mine, fastest, seconds[fastest])


def main() -> None:
    world = symfuse.init()
    torch.set_num_threads(world.threads)
    counts = [int(word) for word in sys.argv[1:]] or [512, 1]
    for name, dtype, queries in itertools.product(SHAPES, (torch.float16, torch.bfloat16, torch.float32), counts):
        compare(world, name, dtype, queries)


if __name__ == "__main__":
    main()
