"""What users do with a model that is in memory."""

from typing import Any, TypeVar

from torch import Tensor

from symfuse._calls import collective
from symfuse._errors import bad_argument
from symfuse._placement import Placement
from symfuse._team import Team
from symfuse._weight import Arithmetic, Quantization
from symfuse.transformers._batches import OwnBatch
from symfuse.transformers._conversion import Conversion, Unread
from symfuse.transformers._entries import Entries
from symfuse.transformers._options import Batch, Layers, Options
from symfuse.transformers._private import ALL_EXPERTS_FUNCTIONS

Model = TypeVar("Model")


def _not_parallel_yet(*_: object, **__: object) -> None:
    raise bad_argument("to run experts on symfuse, call symfuse.transformers.parallelize(model, world)")


ALL_EXPERTS_FUNCTIONS.register("symfuse", _not_parallel_yet)


@collective("parallelize")
def parallelize(
    model: Model,
    world: Team,
    *,
    quantize: Quantization | None = None,
    quantize_activations: bool = False,
    arithmetic: Arithmetic = "standard",
    layers: Layers = "experts",
    placement: Placement | None = None,
    batch: Batch = "same",
) -> Model:
    """Collective. Spreads a loaded model's layers over the PEs, frees the originals, and returns the model.

    The parameters are frozen, and calls of the model become collective. It can no longer be saved or copied.

    Args:
        model: The same model on every PE.
        world: The PEs.
        quantize: What the float weights of symfuse's layers become: "q8_0", "q4_0", "fp8" or "int8".
        quantize_activations: Round those layers' inputs to int8, with a scale for each 32, as `MoeLayer` does.
        arithmetic: As for `MoeLayer`. On a GPU, "int8" and float16 need "narrow".
        layers: "experts", or "all" for the dense linear layers and the output head too, and for attention where
            symfuse's is faster. With `batch="same"` those are then sliced over the PEs.
        placement: Of each layer's experts. By default they are sliced if the dense layers are, and else whole.
        batch: With "same", every PE passes the same inputs, follows PE 0's random state, and gets the same outputs.
            With "own", each passes its own, and serves its experts to the others until they have finished too.
    """
    options = Options(world, quantize, quantize_activations, arithmetic, layers, placement, batch)
    Conversion(model, options, Unread()).run()
    return model


def serve(model: Any) -> None:
    """Collective. With `batch="own"`, serves this PE's experts until every PE has called this.

    Call it after the last call of the model, if the PEs may have made different numbers of them. Between the others'
    calls it waits for as long as they live.
    """
    entries = getattr(model, "_symfuse_entries", None)
    if entries is None or not isinstance(entries.batches, OwnBatch):
        raise bad_argument("serve takes a model that was parallelized with batch='own'")
    entries.serve(entries.batches)


def expert_load(model: Any, *, reset: bool = False) -> dict[str, Tensor]:
    """How many of this PE's tokens have gone to each expert: int64 [experts], by the name of the experts' module.

    It is not collective. With `batch="same"` every PE has the whole load; with "own", the sum over the PEs is that.

    Args:
        model: From `parallelize` or `from_pretrained`.
        reset: Start counting from zero again.
    """
    entries: Entries | None = getattr(model, "_symfuse_entries", None)
    if entries is None:
        raise bad_argument("expert_load takes a model from symfuse.transformers.parallelize or from_pretrained")
    return {load.name: load.read(reset) for load in entries.loads}
