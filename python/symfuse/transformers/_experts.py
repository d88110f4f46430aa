"""Finds a model's experts modules, and describes each in the same terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse.transformers._matrices import FLOATS, Floats, Matrix, Rows
from symfuse.transformers._schemes import method_of

# One of a module's two weights, wherever it is. It gives an expert's "gate", "up" or "down" matrix.
Projection = Callable[[int, str], Rows]


@dataclass(frozen=True)
class Stack:
    """A projection whose experts are one array [experts, outputs, inputs]."""

    stack: Matrix
    is_gated: bool
    is_interleaved: bool

    def __call__(self, expert: int, role: str) -> Rows:
        rows = range(self.stack.shape[1])
        matrix = self.stack.expert(expert).for_role(role)
        return Rows(matrix, rows[rows_of(role, len(rows), self.is_gated, self.is_interleaved)])


def rows_of(role: str, outputs: int, is_gated: bool, is_interleaved: bool) -> slice:
    if role == "down" or not is_gated:
        return slice(None)
    if is_interleaved:
        return slice(role == "up", None, 2)
    return slice(outputs // 2) if role == "gate" else slice(outputs // 2, None)


class Experts:
    """An experts module, as it was before symfuse took its weights."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        # Llama 4 bypasses the interface, and its routing weights scale the experts' inputs.
        self.weighs_inputs = _is_llama4(module)
        self.is_gated = self.weighs_inputs or module.has_gate
        self.is_transposed = self.weighs_inputs or module.is_transposed
        self.is_interleaved = not getattr(module, "is_concatenated", True)
        self.has_bias = getattr(module, "has_bias", False)
        self.has_norm = getattr(module, "has_post_expert_norm", False)
        first = "gate_up_proj" if self.is_gated else "up_proj"
        self.weights = first, "down_proj"
        self.roles = ({"gate": first} if self.is_gated else {}) | {"up": first, "down": "down_proj"}
        if problem := self._state_problem() or self._weights_problem():
            raise bad_argument(f"{self} {problem}")
        down = self.by_output("down_proj")
        self.count, self.hidden_size, self.intermediate_size = down.shape
        self.dtype, self.device = down.dtype, down.device

    def __str__(self) -> str:
        return f"{self.name or 'the module'} ({type(self.module).__name__})"

    def shape(self, role: str) -> tuple[int, int]:
        """Of one expert's matrix: [outputs, inputs]."""
        sizes = self.intermediate_size, self.hidden_size
        return sizes[::-1] if role == "down" else sizes

    def stack_shape(self, weight: str) -> tuple[int, int, int]:
        outputs, inputs = self.shape("down" if weight == "down_proj" else "up")
        return self.count, outputs * (2 if weight == "gate_up_proj" else 1), inputs

    def by_output(self, weight: str) -> Tensor:
        """One of the module's weights as [experts, outputs, inputs]."""
        values = getattr(self.module, weight).detach()
        return values.mT if self.is_transposed else values

    def in_memory(self, weight: str) -> Projection:
        stack = Floats(f"{self.name}.{weight}", self.by_output(weight)).check(self.stack_shape(weight))
        return Stack(stack, self.is_gated, self.is_interleaved)

    def bias(self, expert: int, role: str) -> Tensor | None:
        if not self.has_bias:
            return None
        bias = getattr(self.module, f"{self.roles[role]}_bias").detach()[expert]
        return bias[rows_of(role, len(bias), self.is_gated, self.is_interleaved)]

    def activate(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """What the module computes between its two products."""
        if gate is None:
            return self.module.act_fn(up)
        if self.weighs_inputs:
            return self.module.act_fn(gate) * up
        joined = torch.stack((gate, up), -1).flatten(-2) if self.is_interleaved else torch.cat((gate, up), -1)
        return self.module._apply_gate(joined)

    def _state_problem(self) -> str | None:
        if hasattr(self.module, "_symfuse"):
            return "is already sharded by symfuse"
        if "base_layer" in self.name.split(".") or torch.nn.utils.parametrize.is_parametrized(self.module):
            return f"has an adapter; {MERGE_IT_FIRST}"
        placed = any(hasattr(weight, "device_mesh") for weight in self.module.parameters())
        return "is already sharded" if placed or getattr(self.module, "_is_expert_parallel", False) else None

    def _weights_problem(self) -> str | None:
        """A parameter of the module's own that nothing here reads would be left out of the result."""
        weights = dict(self.module.named_parameters(recurse=False))
        expected = [*self.weights, *(f"{name}_bias" for name in self.weights if self.has_bias)]
        if set(weights) != set(expected):
            kind = "gated" if self.is_gated else "ungated"
            return f"has the weights {', '.join(weights)}, expected {' and '.join(expected)} for {kind} experts"
        for name, weight in weights.items():
            if type(weight) is not torch.nn.Parameter or weight.dtype.itemsize == 1:
                return f"is already quantized: {name} is a {type(weight).__name__} of {weight.dtype}; {LOAD_IT}"
            if weight.dtype not in FLOATS:
                return f"has {name} in {weight.dtype}, expected float32, float16 or bfloat16"
        return None


MERGE_IT_FIRST = "merge it first, with PEFT's merge_and_unload, and give symfuse the merged model"
LOAD_IT = "symfuse.transformers.from_pretrained reads quantized checkpoints"


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: Any) -> bool:
    """`use_experts_implementation` leaves these on each module that it dispatches. A wrapper may only forward them."""
    return _is_llama4(module) or all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def find_experts(model: Any) -> list[Experts]:
    if not isinstance(model, torch.nn.Module):
        raise bad_argument(f"model is a {type(model).__name__}, expected a model of Transformers")
    config: Any = getattr(model, "config", None)
    if (settings := quantization_of(config)) is not None:
        raise bad_argument(f"the model is already quantized ({method_of(settings)}); {LOAD_IT}")
    if getattr(model, "_device_mesh", None) is not None:
        raise bad_argument("the model is already sharded over a device mesh; load it whole")
    if found := [Experts(name, module) for name, module in model.named_modules() if is_experts(module)]:
        return found
    family = f", so symfuse cannot run this {config.model_type} model" if hasattr(config, "model_type") else ""
    raise bad_argument(f"{type(model).__name__} has no module that uses the experts interface of Transformers{family}")


def settings_of(quantization_config: Any) -> Any:
    return quantization_config.to_dict() if hasattr(quantization_config, "to_dict") else quantization_config


def quantization_of(config: Any) -> Any:
    for part in (config, getattr(config, "text_config", None)):
        if (settings := getattr(part, "quantization_config", None)) is not None:
            return settings_of(settings)
    return None
