"""Recognizes what an experts module computes between its products, by trying it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from symfuse._errors import bad_argument
from symfuse._experts import Activation
from symfuse.transformers._experts import Experts

_OF_THE_GATE: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
# Any limit that a model could have lies between these. Powers of two survive a module's own casts.
_SMALL, _LARGE = 2.0**-10, 2.0**24


@dataclass(frozen=True)
class Gate:
    """`MoeLayer`'s arguments of the same names."""

    activation: Activation
    limit: float | None = None
    alpha: float | None = None

    def __call__(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """The values, and the sizes that their rounding errors are relative to."""
        if self.activation == "relu_squared":
            return up.relu().square(), up.square()
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.alpha is not None:
            return gate * (self.alpha * gate).sigmoid() * (up + 1), gate.abs() * (up.abs() + 1)
        return _OF_THE_GATE[self.activation](gate) * up, (gate * up).abs()


def recognize(experts: Experts) -> Gate | None:
    """The fused gate that agrees with the module's own on values of every size, if there is one."""
    width = experts.intermediate_size
    random = torch.Generator().manual_seed(0)
    shape = 2, -(-8192 // width), width
    sizes = _SMALL * (_LARGE / _SMALL) ** torch.rand(shape, generator=random, dtype=torch.float64)
    gate, up = (sizes * torch.randn(shape, generator=random).sign()).float().double()

    def tried(gate: Tensor, up: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        gate, up = (values.to(experts.device, dtype) for values in (gate, up))
        with torch.no_grad():
            return experts.activate(gate if experts.is_gated else None, up).double().cpu()

    if (result := tried(gate, up, experts.dtype)).shape != up.shape:
        raise bad_argument(f"{experts} has an overridden _apply_gate that gives {result.shape[-1]} values for {width}")
    try:
        values = tried(gate, up)
        candidates = _candidates(tried, width) if experts.is_gated else [Gate("relu_squared")]
    except RuntimeError:  # It has weights of its own, in the model's type.
        return None
    for candidate in candidates:
        expected, size = candidate(gate, up)
        if ((values - expected).abs() <= 1e-6 * size).all():
            return candidate
    return None


def _candidates(tried: Callable[[Tensor, Tensor], Tensor], width: int) -> list[Gate]:
    """Each fused gate is linear in `up` as far as its limit, so a few points give the limit, and gpt-oss's alpha."""
    ups = torch.tensor([-_LARGE, -_SMALL, 0, _SMALL, _LARGE], dtype=torch.float64)[:, None].expand(-1, width)
    gate = 2.0**-4
    lowest, below, middle, above, highest = tried(torch.full_like(ups, gate), ups)[:, 0].tolist()
    if not above > below:
        return []
    reach = _SMALL * (highest - lowest) / (above - below)
    limit = float(f"{reach:.7g}") if 0 < reach < _LARGE / 2 else None
    if not 0 < middle < gate:
        return [Gate(activation, limit) for activation in _OF_THE_GATE]
    alpha = float(f"{math.log(middle / (gate - middle)) / gate:.7g}")
    return [Gate("gpt_oss", limit or math.inf, alpha)]
