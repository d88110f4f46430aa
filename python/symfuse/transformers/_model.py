"""Puts a model's experts on `MoeLayer`."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from symfuse._arrays import reject
from symfuse._calls import collective
from symfuse._errors import MismatchError, bad_argument
from symfuse._moe import MoeLayer
from symfuse._placement import local_experts
from symfuse._team import Team, check_team
from symfuse.transformers._batches import FORWARD, GENERATE, Batches, OwnBatch, SameBatch
from symfuse.transformers._experts import WEIGHTS, by_output, find_experts, is_experts

Model = TypeVar("Model")
Batch = Literal["same", "own"]
# Gives one of a module's weights for a run of its experts, in the module's own layout: (name, weight, experts).
Reader = Callable[[str, str, range], Tensor]


def _experts_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(module, "_symfuse"):
        raise bad_argument("to run experts on symfuse, call symfuse.transformers.parallelize(model, world)")
    return module._symfuse(*args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register("symfuse", _experts_forward)


@collective("parallelize")
def parallelize(model: Model, world: Team, *, quantize: Literal["int8"] | None = None, batch: Batch = "same") -> Model:
    """Collective. Spreads a loaded model's experts over the PEs, frees the originals, and returns the model.

    The parameters are frozen, and calls of the model become collective. It can no longer be saved.

    Args:
        model: The same model on every PE.
        world: The PEs.
        quantize: "int8" quantizes the experts' weights, with a scale for each output.
        batch: With "same", every PE passes the same inputs, follows PE 0's random state, and gets the same outputs.
            With "own", each passes its own, and serves its experts to the others until they have finished too.
    """
    check_options(world, quantize, batch)
    experts = find_experts(model)
    for name, module in experts.items():
        if module.gate_up_proj.is_meta:
            raise bad_argument(f"{name} has no weights in memory; symfuse.transformers.from_pretrained can read them")

    def read(name: str, weight: str, mine: range) -> Tensor:
        return getattr(experts[name], weight).detach()[mine.start : mine.stop]

    convert(model, experts, read, world, quantize, batch)
    return model


def serve(model: Any) -> None:
    """Collective. With `batch="own"`, serves this PE's experts until every PE has called this.

    Call it after the last call of the model, if the PEs may have made different numbers of them.
    """
    batches = getattr(model, "_symfuse_batches", None)
    if not isinstance(batches, OwnBatch):
        raise bad_argument("serve takes a model that was parallelized with batch='own'")
    batches.serve_until(OwnBatch.END_OF_ALL_CALLS)


def check_options(world: Team, quantize: str | None, batch: str) -> None:
    check_team(world)
    if quantize not in (None, "int8"):
        reject("quantize", quantize, "None or 'int8'")
    if batch not in ("same", "own"):
        reject("batch", batch, "'same' or 'own'")


def convert(
    model: Any, experts: dict[str, Any], read: Reader, world: Team, quantize: Literal["int8"] | None, batch: Batch
) -> None:
    """Goes layer by layer, so that no more than one is in memory twice."""
    _agree(world, batch, len(experts))
    batches = SameBatch(world) if batch == "same" else OwnBatch(world)
    model.requires_grad_(False)
    model._symfuse_batches = batches
    _bracket_calls(model, batches)
    for name, module in experts.items():
        total = len(module.gate_up_proj)
        ids = local_experts(world, total)
        mine = range(ids[0], ids[-1] + 1) if ids else range(0)
        gate_up, down = (by_output(module, read(name, weight, mine)) for weight in WEIGHTS)
        layer = MoeLayer(world, gate_up, down, num_experts=total, quantize=quantize)
        module._symfuse = batches.add(layer, down.new_empty(0, down.shape[1]))
        # The configuration is shared with the rest of the model, and perhaps with other models.
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = "symfuse"
        module.gate_up_proj = module.down_proj = None
        del gate_up, down


def _agree(world: Team, batch: str, layers: int) -> None:
    """No PE frees a weight before all have passed their checks."""
    wishes = world.all_gather(np.array([[batch == "own", layers]]))
    for pe, wish in enumerate(wishes):
        if (wish != wishes[0]).any():
            first, other = (
                f"batch='{'own' if own else 'same'}' and {count} layers" for own, count in (wishes[0], wish)
            )
            at_fault = world.job_pe(pe)
            raise MismatchError(f"PEs disagree: PE {world.job_pe(0)} has {first}, PE {at_fault} has {other}", at_fault)


def _bracket_calls(model: Any, batches: Batches) -> None:
    """Callers may enter at the model, or at a part of it such as `model.model`."""
    for part in model.modules():
        if not isinstance(part, PreTrainedModel) or not any(map(is_experts, part.modules())):
            continue
        part.forward = batches.bracket(part.forward, FORWARD)
        if hasattr(part, "generate"):
            part.generate = batches.bracket(part.generate, GENERATE)
        part.save_pretrained = _refuse_to_save


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise bad_argument("save_pretrained would lose the experts, which symfuse has packed and spread over the PEs")
