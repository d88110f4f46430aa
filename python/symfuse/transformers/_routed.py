"""Packs an experts module: into a `MoeLayer` if its gate is a known one, and else into products around its own code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from symfuse._calls import on_this_pe_alone
from symfuse._dispatch import Dispatcher
from symfuse._errors import bad_argument
from symfuse._grouped import GroupedMatmul
from symfuse._moe import MoeLayer
from symfuse._placement import Placement, local_experts, local_rows
from symfuse._weight import Weight
from symfuse.transformers._experts import Experts, Projection
from symfuse.transformers._gates import Gate, recognize
from symfuse.transformers._matrices import as_slice
from symfuse.transformers._options import Options

# Layers of one shape share a dispatcher, and so its buffers.
Dispatchers = dict[tuple[Any, ...], Dispatcher]


class RoutedPlan:
    """Making one checks all that can be checked without reading a weight, and changes nothing."""

    @on_this_pe_alone()
    def __init__(self, experts: Experts, stored: Mapping[str, Projection], options: Options) -> None:
        """`stored` has those of the module's weights that are still in a checkpoint."""
        self.experts, self._options, self._world = experts, options, options.world
        if experts.device.type == "meta":
            raise bad_argument(
                f"{experts.name} has no weights in memory; symfuse.transformers.from_pretrained can read them"
            )
        self._projections = {weight: stored.get(weight) or experts.in_memory(weight) for weight in experts.weights}
        self._gate = None if experts.has_norm else recognize(experts)
        self._placement = options.experts_placement
        if self._placement.group_size(self._world.size) > 1 and self._gate is None:
            self._placement = Placement()  # The module's own code needs whole rows.
        self._mine = local_experts(self._world, experts.count, placement=self._placement)
        self._check_support()
        for expert in self._mine:
            for role, weight in experts.roles.items():
                self._projections[weight](expert, role)

    def describe_placement(self) -> str:
        placement, pes = self._placement, self._world.size
        return f"groups of {placement.group_size(pes)} from PEs {placement.owners(self.experts.count, pes)}"

    def pack(self, dispatchers: Dispatchers) -> "MoeLayer | Unfused":
        """Collective."""
        if self.experts.device.type != "cpu":
            return self._on_gpu()
        return self._unfused(dispatchers) if self._gate is None else self._fused(self._gate)

    def release(self) -> None:
        """Lets go of the module's weights."""
        self._projections.clear()

    def _check_support(self) -> None:
        experts, options = self.experts, self._options
        if self._gate is None and experts.weighs_inputs:
            raise bad_argument(f"{experts} weighs its inputs, which needs one of MoeLayer's activations")
        if experts.device.type == "cpu":
            return
        if self._gate != Gate("silu") or experts.has_bias or experts.is_interleaved or experts.weighs_inputs:
            raise bad_argument(f"{experts} is on {experts.device}, where symfuse computes only plain SwiGLU experts")
        is_sliced = self._placement.group_size(self._world.size) > 1
        if is_sliced or options.layers == "all" or options.quantize not in (None, "int8"):
            raise bad_argument(f"{experts} is on {experts.device}, which takes whole experts in floats or 'int8' alone")

    def _read(self, role: str, expert: int) -> Weight:
        experts = self.experts
        rows = local_rows(self._world, experts.shape(role)[0], self._placement)
        weight = self._projections[experts.roles[role]](expert, role).read(rows, experts.dtype)
        return weight if (bias := experts.bias(expert, role)) is None else replace(weight, bias=bias[as_slice(rows)])

    def _fused(self, gate: Gate) -> MoeLayer:
        experts = self.experts

        def load(expert: int) -> tuple[Any, Weight]:
            up = self._read("up", expert)
            return (self._read("gate", expert), up) if experts.is_gated else up, self._read("down", expert)

        return MoeLayer.load(
            self._world,
            load,
            num_experts=experts.count,
            hidden_size=experts.hidden_size,
            intermediate_size=experts.intermediate_size,
            dtype=experts.dtype,
            quantize=self._options.quantize,
            quantize_activations=self._options.quantize_activations,
            arithmetic=self._options.arithmetic,
            activation=gate.activation,
            limit=gate.limit,
            alpha=gate.alpha,
            weighting="input" if experts.weighs_inputs else "output",
            placement=self._placement,
            only_local_rows=True,
            name=experts.name,
        )

    def _on_gpu(self) -> MoeLayer:
        gate_up, down = (self.experts.by_output(weight)[self._mine] for weight in self.experts.weights)
        return MoeLayer(
            self._world,
            gate_up,
            down,
            num_experts=self.experts.count,
            quantize=self._options.quantize,
            arithmetic=self._options.arithmetic,
            placement=self._placement,
            name=self.experts.name,
        )

    def _unfused(self, dispatchers: Dispatchers) -> "Unfused":
        experts = self.experts
        # As in a MoeLayer, an expert's values may be far beyond the range of float16.
        widens = experts.dtype == torch.float16 and self._options.arithmetic != "narrow"
        dtype = torch.float32 if widens else experts.dtype
        shape = {"num_experts": experts.count, "hidden_size": experts.hidden_size, "dtype": dtype}
        if (key := tuple(shape.values())) not in dispatchers:
            dispatchers[key] = Dispatcher(self._world, **shape, placement=self._placement)
        products = {role: self._grouped(role) for role in experts.roles if self._mine}
        return Unfused(experts, dispatchers[key], products, torch.tensor(self._mine), dtype)

    @on_this_pe_alone()
    def _grouped(self, role: str) -> GroupedMatmul:
        return GroupedMatmul.load(
            self._world,
            lambda index: self._read(role, self._mine[index]),
            experts=len(self._mine),
            quantize=self._options.quantize,
            quantize_activations=self._options.quantize_activations,
            arithmetic=self._options.arithmetic,
        )


class Unfused:
    """Experts whose gate, or norm, runs in PyTorch on the PE that holds them. It is called as a `MoeLayer` is."""

    def __init__(
        self,
        experts: Experts,
        dispatcher: Dispatcher,
        products: dict[str, GroupedMatmul],
        mine: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._experts, self._dispatcher, self._products, self._mine = experts, dispatcher, products, mine
        self._dtype = dtype

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, *, out: Tensor | None = None) -> Tensor:
        rows, offsets = self._dispatcher.dispatch(x.to(self._dtype), ids)
        y: Tensor = self._dispatcher.combine(self._compute(rows, offsets) if len(rows) else rows, weights)
        return y.to(x.dtype) if out is None else out.copy_(y)

    @on_this_pe_alone()
    def _compute(self, rows: Tensor, offsets: Tensor) -> Tensor:
        experts, products = self._experts, self._products
        gate = products["gate"](rows, offsets) if experts.is_gated else None
        results = products["down"](experts.activate(gate, products["up"](rows, offsets)).to(rows.dtype), offsets)
        if experts.has_norm:
            results = experts.module._apply_post_expert_norm(results, self._mine.repeat_interleave(offsets.diff()))
        return results.to(rows.dtype)
