"""Attention against PyTorch's in float64, and the cache's types against the gguf package."""

import gguf
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import symfuse

from .jobs import on_pes, run
from .test_compile import backends


def arrays(dtype=torch.float32, queries=5, positions=300):
    random = torch.Generator().manual_seed(0)
    shapes = (2, 6, queries, 64), (2, 2, positions, 64), (2, 2, positions, 32)
    return [torch.randn(shape, generator=random).to(dtype) for shape in shapes]


def distances(q, k):
    return torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])


def expected(q, k, v, mask, **options):
    return scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-6), (torch.float32, 1e-6), (torch.float16, 5e-4), (torch.bfloat16, 4e-3)]
)
@on_pes(3)
def test_each_float_type_matches_and_keeps_its_type(world, dtype, error):
    q, k, v = arrays(dtype)
    result = symfuse.attention(world, q, k, v)
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), expected(q, k, v, distances(q, k) >= 0), rtol=0, atol=error)
    if dtype != torch.bfloat16:
        assert np.array_equal(symfuse.attention(world, q.numpy(), k.numpy(), v.numpy()), result.numpy())


@on_pes(2)
def test_the_options_mean_what_pytorchs_masks_do(world):
    q, k, v = arrays()
    apart = distances(q, k)
    kept = torch.rand(2, 1, 5, 300, generator=torch.Generator().manual_seed(1)) < 0.1
    slopes = 2.0 ** -torch.arange(6.0)
    for options, mask in [
        ({"window": 130}, (apart >= 0) & (apart < 130)),
        ({"window": 3, "causal": False}, apart.abs() < 3),
        ({"mask": kept, "causal": False}, kept),
        ({"mask": apart.double() / 9, "causal": False}, apart.double() / 9),
        ({"slopes": slopes}, torch.where(apart >= 0, -slopes[:, None, None] * apart, -torch.inf).double()),
    ]:
        result = symfuse.attention(world, q, k, v, scale=0.2, **options)
        torch.testing.assert_close(result.double(), expected(q, k, v, mask, scale=0.2), rtol=0, atol=1e-5)

    # A sink is one more position, whose key and value are zero.
    sinks = torch.nn.Parameter(torch.arange(6.0))
    longer = [torch.nn.functional.pad(array, (0, 0, 0, 1)) for array in (k, v)]
    bias = torch.nn.functional.pad(sinks.detach().double()[:, None, None], (300, 0))
    result = symfuse.attention(world, q, k, v, causal=False, sinks=sinks)
    torch.testing.assert_close(result.double(), expected(q, *longer, bias), rtol=0, atol=1e-6)


@on_pes(2)
def test_strides_and_empty_axes_change_nothing(world):
    q, k, _ = arrays()
    latent = symfuse.attention(world, q, k, k[..., :48])
    assert torch.equal(latent, symfuse.attention(world, q.mT.contiguous().mT, k, k[..., :48].contiguous()))
    flipped = np.flip(np.flip(k.numpy(), 2).copy(), 2)
    assert np.array_equal(latent, symfuse.attention(world, q.numpy(), flipped, flipped[..., :48]))
    assert not symfuse.attention(world, q, k[:, :, :0], k[:, :, :0]).any()
    assert symfuse.attention(world, q[:, :, :0], k, k).shape == (2, 6, 0, 64)
    assert symfuse.attention(world, q[:0], k[:0], k[:0]).shape == (0, 6, 5, 64)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "bf16"])
@on_pes(3)
def test_a_cache_holds_ggufs_bytes_and_attends_to_their_values(world, name):
    q, k, v = (array[0].transpose(0, 1).numpy() for array in arrays())
    cache = symfuse.KvCache(world, capacity=1000, kv_heads=2, key_size=64, value_size=32, key_type=name)
    rows = np.random.default_rng(0).permutation(1000)[:300].astype(np.int32)
    cache.write(rows, k, v, positions=range(300))
    kind = gguf.GGMLQuantizationType[name.upper()]
    stored = [gguf.quants.quantize(np.ascontiguousarray(array), kind) for array in (k, v)]
    values = [gguf.quants.dequantize(each, kind) for each in stored]
    assert all(map(np.array_equal, cache.read(rows, dtype=np.uint8), stored))
    assert all(map(np.array_equal, cache.read(rows.tolist(), dtype=torch.float32), values))

    result = cache.attend(q, [(2, rows), (3, rows[:200])])
    q, k, v = (torch.from_numpy(array).transpose(0, 1)[None] for array in (q, *values))
    for queries, count in [(slice(2), 300), (slice(2, 5), 200)]:
        some = q[:, :, queries], k[:, :, :count], v[:, :, :count]
        np.testing.assert_allclose(
            result[queries], expected(*some, distances(*some[:2]) >= 0)[0].transpose(0, 1), atol=3e-4
        )


def test_each_pe_holds_a_share_of_the_rows_that_are_filled():
    def body(world):
        cache = symfuse.KvCache(world, capacity=2**30, kv_heads=1, key_size=576, value_size=512, latent=True)
        cache.write(range(512), np.ones((512, 1, 576)))
        cache.copy(range(256), to=range(2000, 2256))
        cache.drop(range(512))
        k, v = cache.read([2255], dtype="float16")
        assert (k.shape, k.min(), v) == ((1, 1, 576), 1, None)
        return cache.held_bytes

    assert run(2, body) == [128 * (2 * 576 + 8)] * 2


@on_pes(2)
def test_a_bad_argument_on_one_pe_is_an_error_on_both(world):
    q, k, v = arrays()
    cache = symfuse.KvCache(world, capacity=9, kv_heads=2, key_size=64)
    row = torch.ones(1, 2, 64)
    for message, call, good, bad in [
        ("window is 1.5", lambda x: symfuse.attention(world, q, k, v, window=x), 1, 1.5),
        ("k is a list", lambda x: symfuse.attention(world, q, x, v), k, [1]),
        ("k is int32", lambda x: symfuse.attention(world, q, x, v), k, k.int()),
        (r"q has shape \[6, 5, 64\]: expected 4 axes", lambda x: symfuse.attention(world, x, k, v), q, q[0]),
        ("q requires a gradient", lambda x: symfuse.attention(world, x, k, v), q, q.clone().requires_grad_()),
        (
            "key_type is 'q5_0'",
            lambda x: symfuse.KvCache(world, capacity=1, kv_heads=1, key_size=32, key_type=x),
            "f16",
            "q5_0",
        ),
        (r"rows is \[0.5\]", lambda x: cache.write(x, row, row), [0], [0.5]),
        (r"rows\[0\] is 9, expected 0 to 8", lambda x: cache.write(x, row, row), [0], [9]),
        ("v is missing", lambda x: cache.write([0], row, x), row, None),
        ("expected a list of pairs", lambda x: cache.attend(row, x), [(1, [0])], [range(1)]),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            call(bad if world.pe else good)
        call(good)


@backends
@on_pes(2)
def test_a_compiled_graph_keeps_the_order_of_writes_and_the_bits(world, backend):
    sinks = torch.nn.Parameter(torch.ones(6))

    def step(cache, q, k, v, rows):
        tokens = [array[0].transpose(0, 1) for array in (q, k, v)]
        cache.write(rows, *tokens[1:])
        first = cache.attend(tokens[0], [(len(tokens[0]), rows)], window=9, mask=rows % 3 > 0)
        cache.write(rows, -tokens[1], tokens[2], positions=range(5, len(rows) + 5))
        second = cache.attend(tokens[0], [(1, [0, 2]), (len(tokens[0]) - 1, rows)], soft_cap=3.0)
        return first, second, symfuse.attention(world, q, k, v, sinks=sinks, mask=k[:, :1, None, :, 0] > 0) + 1

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for queries, positions in [(3, 200), (7, 40)]:
        inputs = *arrays(torch.bfloat16, queries, positions), torch.arange(positions)
        caches = [symfuse.KvCache(world, capacity=200, kv_heads=2, key_size=64, value_size=32) for _ in range(2)]
        assert all(map(torch.equal, compiled(caches[0], *inputs), step(caches[1], *inputs)))
    with pytest.raises(symfuse.InvalidArgumentError, match="rows"):
        torch.compile(lambda k, v: caches[0].write([1.7], k, v), backend=backend)(
            torch.ones(1, 2, 64), torch.ones(1, 2, 32)
        )
