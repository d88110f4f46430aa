"""What `parallelize` and `from_pretrained` are asked for."""

from dataclasses import dataclass
from typing import Literal, get_args

from symfuse._arrays import reject
from symfuse._placement import Placement, check_placement
from symfuse._team import Team, check_team
from symfuse._weight import Arithmetic, Quantization

Batch = Literal["same", "own"]
Layers = Literal["experts", "all"]


@dataclass(frozen=True)
class Options:
    world: Team
    quantize: Quantization | None
    quantize_activations: bool
    arithmetic: Arithmetic
    layers: Layers
    placement: Placement | None
    batch: Batch

    def __post_init__(self) -> None:
        check_team(self.world)
        check_placement(self.placement)
        for name, values in [
            ("quantize", (None, *get_args(Quantization))),
            ("quantize_activations", (False, True)),
            ("arithmetic", get_args(Arithmetic)),
            ("layers", get_args(Layers)),
            ("batch", get_args(Batch)),
        ]:
            if getattr(self, name) not in values:
                reject(name, getattr(self, name), " or ".join(map(repr, values)))

    @property
    def slices_dense_layers(self) -> bool:
        return self.layers == "all" and self.batch == "same"

    @property
    def experts_placement(self) -> Placement:
        return self.placement or (Placement.sliced() if self.slices_dense_layers else Placement())

    def describe(self) -> str:
        names = ("batch", "layers", "quantize", "quantize_activations", "arithmetic")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
