"""A symmetric-memory runtime with fused compute and communication operators, on NumPy arrays and PyTorch tensors.

`symfuse.torch` adds a backend to `torch.distributed`, and `symfuse.transformers` spreads a model's experts over PEs.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from symfuse import _core
from symfuse._arrays import Array
from symfuse._attention import attention
from symfuse._dispatch import Dispatched, Dispatcher
from symfuse._errors import (
    AbortedError,
    ClosedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    OutOfMemoryError,
    PeerLostError,
    TimeoutError,
)
from symfuse._grouped import GroupedMatmul
from symfuse._info import CoreShare, MachineInfo, Setting, machine_info, settings
from symfuse._init import init
from symfuse._kv_cache import KvCache
from symfuse._linear import Linear
from symfuse._matmul import PackedMatrix, all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter, scattered_rows
from symfuse._moe import MoeLayer, MoeStats
from symfuse._placement import Placement, local_experts, local_rows
from symfuse._spawn import spawn
from symfuse._team import Team
from symfuse._topk import route, topk
from symfuse._weight import FormatInfo, Weight, weight_formats

__version__: str = _core.version

__all__ = [
    "AbortedError",
    "Array",
    "ClosedError",
    "CoreShare",
    "Dispatched",
    "Dispatcher",
    "Error",
    "FormatInfo",
    "GroupedMatmul",
    "InvalidArgumentError",
    "KvCache",
    "Linear",
    "MachineInfo",
    "MismatchError",
    "MoeLayer",
    "MoeStats",
    "OutOfMemoryError",
    "PackedMatrix",
    "PeerLostError",
    "Placement",
    "Setting",
    "Team",
    "TimeoutError",
    "Weight",
    "all_gather_matmul",
    "attention",
    "init",
    "local_experts",
    "local_rows",
    "machine_info",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "route",
    "scattered_rows",
    "settings",
    "spawn",
    "topk",
    "weight_formats",
]

# Tracebacks and pickles name a class by its module, and only this one is here to stay.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """The subpackages load on first use, since each imports a large library."""
        if name not in ("torch", "transformers"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
