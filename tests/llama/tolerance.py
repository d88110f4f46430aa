"""How close our logits must be.

llama.cpp and symfuse both round the activations before a product, though not in the same way. So each is compared with
a model that has the same values in F32, where nothing is rounded.
"""

import numpy as np

# Two roundings of the same width give errors of about the same size.
MOST_TIMES_STOCK = 2


def errors_by_token(logits, exact):
    """The root mean square error, as a fraction of the logits' size."""
    return np.sqrt(np.mean((logits - exact) ** 2, axis=1) / np.mean(exact**2))


def error_of(logits, exact):
    return errors_by_token(logits, exact).max()


def times_stock_error(logits, stock, model, *flags):
    exact = stock.exact(model, *flags)
    stock_error = error_of(stock.logits(model, *flags), exact)
    assert 0 < stock_error < 0.1  # Beyond that, rounding has changed a token's experts, and anything would pass.
    return error_of(logits, exact) / stock_error


def assert_within_rounding(logits, stock, model, *flags):
    assert times_stock_error(logits, stock, model, *flags) <= MOST_TIMES_STOCK


def assert_same_bits(logits, expected):
    np.testing.assert_array_equal(logits.view(np.uint32), expected.view(np.uint32))
