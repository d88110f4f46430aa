"""Tells from their names which of a checkpoint's tensors make up one quantized matrix."""

import re
from collections.abc import Callable, Collection, Iterator

from symfuse._errors import bad_argument

# How the name of a quantized matrix's tensor ends, what stands there in the name of its floats, and its role.
_ENDINGS = [
    (".qweight", ".weight", "codes"),
    ("_packed", "", "codes"),
    ("_blocks", "", "codes"),
    (".scales", ".weight", "scales"),
    (".qzeros", ".weight", "zero_points"),
    (".g_idx", ".weight", "group_index"),
    (".scale", ".weight", "scales"),
    (".qscale_weight", ".weight", "scales"),
    ("_global_scale", "", "divisor"),
    ("_weight_scale_2", "", "factor"),
    ("_weight_scale_inv", "", "scales"),
    ("_weight_scale", "", "scales"),
    ("_scale_2", "", "factor"),
    ("_scale_inv", "", "scales"),
    ("_scales", "", "scales"),
    ("_scale", "", "scales"),
    ("_zero_point", "", "zero_points"),
    ("_g_idx", "", "group_index"),
    ("_shape", "", "shape"),
]
# A table too large for one tensor is saved in shards, which share the table's one scale.
_SHARD = re.compile(r"\.shard_\d+(?=\.weight$)")
# Tensors for rounding activations and the KV cache, and what calibration left behind. No weight depends on them.
_NOT_OF_WEIGHTS = re.compile(
    r"[._]((input|output|activation|act|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_inv|_ub)?"
    r"|[kv]_proj\.[kv]_bias|qscale_act|amax)$"
)

Tensors = dict[str, str]
"""A matrix's, by role."""


def gather(names: Collection[str], is_parameter: Callable[[str], bool]) -> dict[str, Tensors]:
    """Every tensor, with those of a quantized matrix together under the name that its floats would have."""
    matrices = {name: {"codes": name} for name in names}
    for ending, stem, role in _ENDINGS:
        for name in [name for name in names if name.endswith(ending) and name in matrices]:
            owner = name.removesuffix(ending) + stem
            if (role == "codes" or owner in matrices) and not is_parameter(name):
                del matrices[name]
                if (other := matrices.setdefault(owner, {}).setdefault(role, name)) != name:
                    raise bad_argument(f"the checkpoint has both {other} and {name} for one matrix")
    shared = {name: _SHARD.sub("", name) + "_scale" for name in matrices if _SHARD.search(name)}
    shared = {name: scale for name, scale in shared.items() if scale in matrices and "scales" not in matrices[name]}
    for name, scale in shared.items():
        matrices[name]["scales"] = scale
        matrices.pop(scale, None)
    return matrices


def possible_owners(name: str) -> Iterator[str]:
    """The matrices whose values a tensor of this name would change."""
    for ending, stem, _ in (*_ENDINGS, (".pre_quant_scale", ".weight", None)):
        if name.endswith(ending):
            yield name.removesuffix(ending) + stem


def bears_on_no_weight(name: str) -> bool:
    return _NOT_OF_WEIGHTS.search(name) is not None


def modules_around(name: str) -> Iterator[str]:
    """From the innermost outwards."""
    while name := name.rpartition(".")[0]:
        yield name
