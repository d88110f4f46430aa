"""The releases of PyTorch and Transformers whose private names this package relies on."""

import contextlib
import sys
from collections.abc import Iterator

SUPPORTED = {"torch": "2.11 to 2.16", "transformers": "5.17 to 5.27"}


@contextlib.contextmanager
def private_names_of(package: str) -> Iterator[None]:
    """Surrounds the lines that fetch private names from a package which is already imported."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"symfuse supports {package} {SUPPORTED[package]}, and {package} {sys.modules[package].__version__} lacks "
            f"something that it needs: {error}"
        ) from error
