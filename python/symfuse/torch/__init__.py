"""Importing this makes "symfuse" a backend of `torch.distributed`, in place of gloo.

The operators of `symfuse` take tensors, and work under `torch.compile`, with or without it.
"""

import torch.distributed

if torch.distributed.is_available():
    from symfuse.torch import _backend

    _backend.register()

__all__: list[str] = []
