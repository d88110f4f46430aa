"""Turns a model over to symfuse: checks it, agrees on it with the other PEs, and packs it a layer at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from symfuse._calls import on_this_pe_alone
from symfuse._errors import InvalidArgumentError, MismatchError
from symfuse._linear import Linear
from symfuse.transformers import _attention, _dense
from symfuse.transformers._batches import Alone, Batches, OwnBatch, SameBatch
from symfuse.transformers._entries import FORWARD, GENERATE, Entries
from symfuse.transformers._experts import Experts, Projection, find_experts, is_experts
from symfuse.transformers._facts import Facts, described, first_difference
from symfuse.transformers._guards import guard, guard_methods, guard_twins, placeholder
from symfuse.transformers._matrices import Floats, Matrix
from symfuse.transformers._options import Options
from symfuse.transformers._private import get_stopping_criteria
from symfuse.transformers._routed import Dispatchers, RoutedPlan
from symfuse.transformers._schemes import Scheme


@dataclass(frozen=True)
class Unread:
    """The weights that are still in a checkpoint, by the names of the parameters that stand in for them."""

    experts: Mapping[str, Projection] = field(default_factory=dict)
    dense: Mapping[str, Sequence[Matrix]] = field(default_factory=dict)
    samples: Callable[[Collection[str]], Facts] = lambda _: {}
    scheme: Scheme | None = None


class Conversion:
    """Making one is collective. No PE frees a weight before all have passed their checks."""

    def __init__(self, model: Any, options: Options, unread: Unread, *, keeps_attention: bool = False) -> None:
        self._model, self._options, self._unread, self._keeps_attention = model, options, unread, keeps_attention
        self._plans = [RoutedPlan(each, self._unread_of(each), options) for each in find_experts(model)]
        self._dense = {
            name: module
            for name, module in _dense.packable_layers(model, [plan.experts for plan in self._plans]).items()
            if options.layers == "all" or f"{name}.weight" in unread.dense
        }
        if options.world.size > 1:
            self._agree()

    def __len__(self) -> int:
        return len(self._plans)

    def run(self, on_layer: Callable[[], object] = lambda: None) -> None:
        """Collective. Goes layer by layer, so that no more than one is in memory twice."""
        model, world = self._model, self._options.world
        batches: Batches = (OwnBatch if self._options.batch == "own" else SameBatch if world.size > 1 else Alone)(world)
        entries = Entries(batches)
        model.requires_grad_(False)
        self._pack_dense(entries)
        self._pack_experts(entries, on_layer)
        world.barrier()  # Packing is not all collective, and the last layer's error must find the others here.
        entries.adopt(model)
        if self._options.layers == "all" and not self._keeps_attention and _attention.is_faster(model, world):
            model.set_attn_implementation(_attention.NAME)
        _bracket_calls(model, entries)
        guard_methods(model)
        model._symfuse_batches, model._symfuse_entries = batches, entries

    def _unread_of(self, experts: Experts) -> dict[str, Projection]:
        found = {weight: self._unread.experts.get(f"{experts.name}.{weight}") for weight in experts.weights}
        return {weight: projection for weight, projection in found.items() if projection is not None}

    def _agree(self) -> None:
        options, world = self._options, self._options.world
        count = f"{len(self._plans)} MoE layers, and {len(self._dense)} dense ones on symfuse"
        request = {"the request": f"({options.describe()}) for {count}"}
        request |= {f"the placement of {plan.experts.name}": plan.describe_placement() for plan in self._plans}
        if difference := first_difference(world, request):
            raise MismatchError(f"PEs disagree: {difference.words}", difference.pe)
        if difference := first_difference(world, dict(self._identity()), partial=True):
            raise MismatchError(f"the PEs hold different models: {difference.words}", difference.pe)

    def _identity(self) -> Iterator[tuple[str, str]]:
        """With a batch on each PE they share only the experts, and the rest may be each PE's own."""
        is_same = self._options.batch == "same"
        experts = tuple(f"{plan.experts.name}." for plan in self._plans)
        unread = {*self._unread.experts, *self._unread.dense}
        for name, weight in self._model.state_dict().items():
            if (is_same or name.startswith(experts)) and name not in unread:
                yield from described(name, weight)
        for name, sample in self._unread.samples(unread if is_same else self._unread.experts).items():
            yield f"{name} in the checkpoint", sample
        yield "the checkpoint's quantization", repr(self._unread.scheme)
        if is_same and hasattr(self._model, "config"):
            for name, value in described("config", self._model.config):
                if not any(f"[{field!r}]" in name for field in ("transformers_version", "_name_or_path")):
                    yield name, value

    def _pack_dense(self, entries: Entries) -> None:
        options, dtype = self._options, self._plans[0].experts.dtype
        team = options.world if options.slices_dense_layers else entries.batches.own_team

        def pack(name: str) -> list[Linear]:
            module = self._dense[name]
            matrices = self._unread.dense.get(f"{name}.weight") or [Floats(name, module.weight.detach())]
            with _packing(f"{name}.weight"), contextlib.nullcontext() if team is options.world else on_this_pe_alone():
                return _dense.pack(name, module, matrices, team, options, dtype)

        guard_twins(self._model, self._dense.values())
        for names in _dense.siblings(self._dense):
            forwards = entries.dense([pack(name) for name in names], self._dense[names[0]].weight.dtype)
            for name, forward in zip(names, forwards, strict=True):
                guard(self._dense[name], ["weight"])
                _dense.replace_weight(name, self._dense[name], forward)

    def _pack_experts(self, entries: Entries, on_layer: Callable[[], object]) -> None:
        dispatchers: Dispatchers = {}
        # Modules whose parameters are tied, such as an encoder's and a decoder's, share one packed layer.
        owners = [tuple(map(id, plan.experts.module.parameters())) for plan in self._plans]
        packed = {}
        for plan, owner in zip(self._plans, owners, strict=True):
            experts, module = plan.experts, plan.experts.module
            if owner not in packed:
                with _packing(experts.name):
                    packed[owner] = plan.pack(dispatchers)
            plan.release()
            guard(module, experts.weights)
            module._symfuse = entries.experts(experts, packed[owner])
            if experts.weighs_inputs:
                block = self._model.get_submodule(experts.name.rpartition(".")[0])
                block.forward = _llama4_forward(block, module._symfuse)
            else:
                module.forward = module._symfuse
            for weight in experts.weights:  # PEFT would pass over a missing parameter in silence.
                setattr(module, weight, placeholder(getattr(module, weight)))
            on_layer()


@contextlib.contextmanager
def _packing(name: str) -> Iterator[None]:
    """The library's errors give an expert's number and a matrix's role, and know nothing of the model."""
    try:
        yield
    except (InvalidArgumentError, MismatchError) as error:
        if name not in str(error):
            error.args = (f"{error} (in {name})",)
        raise


def _llama4_forward(block: Any, experts: Callable[..., Tensor]) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """The block's own code sends every token to every expert, most with a weight of zero."""

    def forward(hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = block.router(x)
        weights, ids = scores.topk(block.top_k)
        return block.shared_expert(x) + experts(x, ids, weights), logits

    return forward


def _bracket_calls(model: Any, entries: Entries) -> None:
    """Callers may enter at the model, or at a part of it such as `model.model`."""

    def stopping(part: Any) -> Callable[..., Any]:
        own = getattr(part, get_stopping_criteria.__name__)
        return lambda *args, **kwargs: entries.batches.stopping(own(*args, **kwargs))

    for part in model.modules():
        if not isinstance(part, PreTrainedModel) or not any(map(is_experts, part.modules())):
            continue
        part.forward = entries.bracket(part.forward, FORWARD)
        if hasattr(part, "generate"):
            part.generate = entries.bracket(part.generate, GENERATE)
        if hasattr(part, "init_continuous_batching"):
            _attention.give_way_to_continuous_batching(part)
        if hasattr(part, get_stopping_criteria.__name__):
            part._get_stopping_criteria = stopping(part)
