"""Puts a model's dense linear layers on `Linear`."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse._linear import Linear
from symfuse._placement import Placement, local_rows
from symfuse._team import Team
from symfuse.transformers._experts import Experts
from symfuse.transformers._matrices import FLOATS, Matrix, as_slice
from symfuse.transformers._options import Options

# Rounding a router's weights would change which experts run, and it has too few to matter for speed.
_ROUTERS = ("gate", "router", "shared_expert_gate")
# Mamba multiplies by this one's weight itself.
_READ_DIRECTLY = "dt_proj"
# The layers that usually get the same input as an earlier one of their parent's.
_FOLLOWERS = {
    "q_proj": ("k_proj", "v_proj", "kv_a_proj_with_mqa"),
    "q_a_proj": ("kv_a_proj_with_mqa",),
    "gate_proj": ("up_proj",),
    "in_proj_qkv": ("in_proj_z", "in_proj_b", "in_proj_a"),
    "in_proj_qkvz": ("in_proj_ba",),
}


def packable_layers(model: Any, experts: Sequence[Experts]) -> dict[str, Any]:
    """By name. A subclass of `torch.nn.Linear` computes something else."""
    blocks = (each.name.removesuffix(each.name.rpartition(".")[2]) for each in experts)
    left = (*(f"{block}{router}." for block in blocks for router in _ROUTERS), *(f"{each.name}." for each in experts))
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and type(module.weight) is torch.nn.Parameter
        and module.weight.dtype in FLOATS
        and not (f"{name}.".startswith(left) or name.endswith(_READ_DIRECTLY) or ".lora_" in name)
    }


def siblings(layers: dict[str, Any]) -> list[list[str]]:
    """The names, in groups that can run as one call."""
    kinds = {name: (module.in_features, module.weight.dtype) for name, module in layers.items()}
    groups = {name: [name] for name in layers}
    for name in layers:
        parent, _, own = name.rpartition(".")
        for other in (f"{parent}.{follower}" for follower in _FOLLOWERS.get(own, ())):
            if other in groups and kinds[other] == kinds[name]:
                groups[name] += groups.pop(other)
    return list(groups.values())


@dataclass(frozen=True)
class PackedWeight:
    """Stands in for a layer's `weight`, of which models often ask the type."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        names = [each.name for each in (*args, *(kwargs or {}).values()) if isinstance(each, cls)]
        raise bad_argument(f"{function.__name__} needs the values of {', '.join(names)}, which symfuse has packed")

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(
            f"symfuse has packed this weight, so it has no {attribute}; change a model before it is parallelized"
        )


class PackedLinear(torch.nn.Linear):  # type: ignore[misc]
    """What a `torch.nn.Linear` turns into. It stays the same object, with its hooks."""

    _symfuse: Callable[[Tensor], Tensor]
    _symfuse_source: weakref.ref[Tensor]
    """The parameter that was packed. It lives on if it is tied to another, as an output head's may be."""

    def forward(self, input: Tensor) -> Tensor:
        # A hook may write to the input. Under another name, it shares no result with this layer's siblings.
        return self._symfuse(input[...] if self._forward_pre_hooks or self._forward_hooks else input)

    def __setattr__(self, name: str, value: Any) -> None:
        source = self._symfuse_source() if name == "weight" else None
        if source is not None and value is source and value.shape == self.weight.shape:
            return  # `tie_weights` finds the two as it left them.
        if name in ("weight", "bias"):
            raise bad_argument(f"symfuse has packed {self.weight.name}, so the layer cannot take a new {name}")
        super().__setattr__(name, value)


def pack(name: str, module: Any, matrices: Sequence[Matrix], team: Team, options: Options, dtype: Any) -> list[Linear]:
    """Collective. A layer for each of the `matrices`, whose rows together are the module's. `dtype` is the model's."""
    is_ordinary = module.weight.dtype == dtype  # A model keeps a layer in fp32 for the sake of its precision.
    sizes = [matrix.shape[0] for matrix in matrices]
    biases = [None] * len(sizes) if module.bias is None else module.bias.detach().split(sizes)
    layers = []
    for matrix, outputs, bias in zip(matrices, sizes, biases, strict=True):
        rows = local_rows(team, outputs, Placement.sliced())
        layers.append(
            Linear(
                team,
                matrix.read(rows, module.weight.dtype),
                bias=None if bias is None else bias[as_slice(rows)],
                quantize=options.quantize if is_ordinary else None,
                quantize_activations=options.quantize_activations,
                arithmetic=options.arithmetic,
                outputs=outputs,
                name=name,
            )
        )
    return layers


def replace_weight(name: str, module: Any, forward: Callable[[Tensor], Tensor]) -> None:
    weight = module.weight
    del module.weight
    module.weight = PackedWeight(f"{name}.weight", weight.shape, weight.dtype, weight.device)
    module._symfuse, module._symfuse_source = forward, weakref.ref(weight)
    module.__class__ = PackedLinear
