"""Arrays of both kinds, and references in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch

both_kinds = pytest.mark.parametrize("kind", ["numpy", "torch"])


def make(kind, values, dtype=None):
    values = np.array(values)
    if kind == "numpy":
        return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype or values.dtype)
    return torch.from_numpy(values).to(dtype and getattr(torch, dtype))


def plain(array):
    return array.detach().double().numpy() if isinstance(array, torch.Tensor) else array.astype(np.float64)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(plain(actual), plain(expected), strict=True)


def assert_near(actual, expected, tolerance):
    """By the relative L2 error."""
    assert actual.shape == expected.shape
    assert np.linalg.norm(plain(actual) - expected) <= tolerance * np.linalg.norm(expected)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def experts(count=5, hidden=24, intermediate=10):
    return normal(1, count, 2 * intermediate, hidden) / 4, normal(2, count, hidden, intermediate) / 3


def batch(seed, *tokens, count=5, hidden=24):
    ids = np.random.default_rng(seed).integers(-1, count, (*tokens, 3))
    return normal(seed, *tokens, hidden), ids, normal(seed + 1, *tokens, 3)


def moe_reference(gate_up, down, x, ids, weights):
    gate_up, down, x, weights = map(plain, (gate_up, down, x, weights))
    ids = np.asarray(ids)
    gate, up = np.split(np.einsum("...soh,...h->...so", gate_up[ids], x), 2, axis=-1)
    results = np.einsum("...shi,...si->...sh", down[ids], gate / (1 + np.exp(-gate)) * up)
    return np.einsum("...sh,...s->...h", results, weights * (ids >= 0))


# The largest relative error of one rounding.
ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def layer_tolerance(dtype: str, depth: int) -> float:
    """For `assert_near`, where independent errors add as squares.

    A token meets at most 8 roundings to the layer's type and 3 sums in fp32, each of which errs by sqrt(depth)
    roundings. The activation doubles what the gate's two roundings and one sum contribute, so neither kind comes to
    more than sqrt(14) times one.
    """
    return 4 * (ROUNDOFF[dtype] + depth**0.5 * ROUNDOFF["float32"])
