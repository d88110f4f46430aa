"""The expert-parallel MoE layer, and where its experts live."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, dtype_name, integers, reject
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._experts import Activation, ExpertLoader, GateUp, Matrix, by_role, sizes_of, tokens_dtype
from symfuse._team import Team, check_team
from symfuse._weight import Quantization, with_scales


class Placement:
    """Which PE holds each expert. By default consecutive runs whose lengths differ by at most one, the longer first."""

    def __init__(self) -> None:
        self._owners: list[int] | None = None

    @classmethod
    def from_owners(cls, owners: Iterable[int]) -> Self:
        """Expert `e` lives on PE `owners[e]`. A PE may hold none."""
        placement = cls()
        placement._owners = integers("owners", owners)
        return placement

    def owners(self, num_experts: int, pes: int) -> list[int]:
        """The PE of each of `num_experts` experts in a team of `pes`."""
        return _core.owners(self._owners, num_experts, pes)


def given_owners(placement: Placement | None) -> list[int] | None:
    if not isinstance(placement, Placement | None):
        reject("placement", placement, "a symfuse.Placement, such as Placement.from_owners(...)")
    return None if placement is None else placement._owners


def local_experts(team: Team, num_experts: int, *, placement: Placement | None = None) -> list[int]:
    """The experts that this PE holds, in rising order: the order of the matrices that `MoeLayer` takes."""
    owners = _core.owners(given_owners(placement), num_experts, check_team(team).size)
    return [expert for expert, owner in enumerate(owners) if owner == team.pe]


@dataclass(frozen=True, kw_only=True)
class MoeStats:
    """What this PE did in one call."""

    rows_per_expert: list[int]
    """Rows computed, by expert id. Other PEs' experts show 0, so the sum over PEs is the load of the whole layer."""
    dropped_slots: int
    """Slots of this PE's tokens that a capacity turned away."""
    rounds: int
    """How many parts the workspace cut the batch into."""


class MoeLayer:
    """An expert-parallel mixture-of-experts layer. With the default activation and weighting, and without biases:

        y[t] = sum over slots s of expert_weights[t, s] * down[e] @ (silu(gate[e] @ x[t]) * (up[e] @ x[t])),
        where e = expert_ids[t, s]

    With one release and instruction set, a token's output depends on that token and the weights alone: not on the
    number of PEs or threads, the placement, or the rest of the batch.
    """

    @collective("MoeLayer")
    def __init__(
        self,
        team: Team,
        gate_up: GateUp,
        down: Matrix,
        *,
        num_experts: int,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
        dtype: Any = None,
        activation: Activation = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        interleaved: bool = False,
        weighting: Literal["output", "input"] = "output",
        gate_up_scales: Array | None = None,
        down_scales: Array | None = None,
        placement: Placement | None = None,
    ) -> None:
        """Collective. Packs this PE's experts into memory of its own, so the weights may be freed afterwards.

        Each matrix is an array with any strides, or a `Weight` in a format of its own.

        Args:
            team: The PEs that share the experts.
            gate_up: [local experts, 2 * intermediate, hidden], the gate's rows first; or a tuple `(gate, up)`, each
                [local experts, intermediate, hidden]. Experts without a gate have `up` alone.
            down: [local experts, hidden, intermediate].
            num_experts: In the whole team.
            quantize: What float weights become: "int8", with a scale for each output, "q8_0", "q4_0" or "fp8".
            quantize_activations: Round the inputs of each product to int8, with a scale for each 32, where its weights
                have integer codes.
            dtype: Of the tokens and the output: float32, float16 or bfloat16. By default that of the float weights.
            activation: What an expert computes from g = gate @ x and u = up @ x. With "silu", "gelu", "gelu_tanh" or
                "relu" it is that function of g, times u. "gpt_oss" is g * sigmoid(alpha * g) * (u + 1).
                "relu_squared" is relu(u) ** 2, and has no gate.
            limit: Before the activation, g is cut off above this, and u at plus and minus this. By default 7 for
                "gpt_oss", and none for the others. DeepSeek-V4 is "silu" with 10.
            alpha: For "gpt_oss" only. By default 1.702.
            interleaved: The even rows of `gate_up` are the gate's, and the odd ones are up's.
            weighting: Which of an expert's vectors the routing weight multiplies. Llama 4 has "input".
            gate_up_scales: With an int8 array: float32 [local experts, 2 * intermediate].
            down_scales: With an int8 array: float32 [local experts, hidden].
            placement: Which PE holds each expert, as given to `local_experts`.
        """
        self._team = check_team(team)
        gate_up = with_scales("gate_up_scales", gate_up, gate_up_scales)
        matrices = by_role(gate_up, with_scales("down_scales", down, down_scales), activation)
        hidden_size, intermediate_size = sizes_of(matrices)
        options: dict[str, object] = {
            "num_experts": num_experts,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "dtype": tokens_dtype(matrices) if dtype is None else dtype_name(dtype),
            "quantize": quantize,
            "quantize_activations": quantize_activations,
            "activation": activation,
            "limit": limit,
            "alpha": alpha,
            "interleaved": interleaved,
            "weighting": weighting,
            "owners": given_owners(placement),
        }
        self._native = _core.make_layer(team._native, matrices, options)
        self._handle = new_handle(self)

    @classmethod
    @collective("MoeLayer")
    def load(
        cls,
        team: Team,
        loader: Callable[[int], tuple[GateUp, Matrix]],
        *,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        dtype: Any,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
        activation: Activation = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        interleaved: bool = False,
        weighting: Literal["output", "input"] = "output",
        placement: Placement | None = None,
    ) -> Self:
        """Collective. Packs this PE's experts one at a time, in rising order, into a layer on the CPU.

        `loader(expert_id)` returns `(gate_up, down)` without the experts' axis, in the same formats for every expert.
        They are let go before it is called again. It makes no collective call on `team`. If it raises an exception,
        every PE raises an `InvalidArgumentError`, whose cause on this PE is that exception.

        The other arguments are the constructor's.
        """
        layer = cls.__new__(cls)
        layer._team = check_team(team)
        options: dict[str, object] = {
            "num_experts": num_experts,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "dtype": dtype_name(dtype),
            "quantize": quantize,
            "quantize_activations": quantize_activations,
            "activation": activation,
            "limit": limit,
            "alpha": alpha,
            "interleaved": interleaved,
            "weighting": weighting,
            "owners": given_owners(placement),
        }
        with ExpertLoader(loader, activation) as load:
            layer._native = _core.load_layer(team._native, load, options)
        layer._handle = new_handle(layer)
        return layer

    @collective("moe")
    def __call__(
        self, x: ArrayT, expert_ids: Array, expert_weights: Array, *, capacity: int = 0, out: ArrayT | None = None
    ) -> ArrayT:
        """Collective. Each PE brings its own tokens, which may be none.

        Args:
            x: [..., hidden], in the layer's type.
            expert_ids: [..., slots], int32 or int64. -1 marks an empty slot, and an id may repeat.
            expert_weights: [..., slots], float32, float16 or bfloat16.
            capacity: If positive, a PE serves only the first `capacity` slots sent to it, ordered by expert, source
                PE, token and slot. The others add nothing to their tokens.
            out: Receives the result. It is `x`, or does not overlap it.
        """
        if compiling():
            return cast("ArrayT", traced().moe(self._handle, out, x, expert_ids, expert_weights, capacity))
        return _core.forward(self._native, out, x, expert_ids, expert_weights, capacity)

    @property
    def stats(self) -> MoeStats | None:
        """What this PE did in the latest call, if there has been one."""
        if (stats := _core.stats(self._native)) is None:
            return None
        return MoeStats(rows_per_expert=stats[0], dropped_slots=stats[1], rounds=stats[2])

    @property
    def weight_bytes(self) -> int:
        """The size of this PE's packed weights."""
        return _core.weight_bytes(self._native)
