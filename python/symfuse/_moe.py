"""The parallel MoE layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, dtype_name
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._experts import Activation, ExpertLoader, GateUp, Matrix, by_role, sizes_of, tokens_dtype
from symfuse._placement import Placement, check_placement
from symfuse._team import Team, check_team
from symfuse._weight import Arithmetic, Quantization

# The arguments that the constructor and `load` share, and that the extension module checks.
_PLAIN_OPTIONS = (
    "num_experts",
    "quantize",
    "quantize_activations",
    "arithmetic",
    "activation",
    "limit",
    "alpha",
    "interleaved",
    "only_local_rows",
    "weighting",
    "name",
)


def _options(arguments: dict[str, Any], hidden_size: int, intermediate_size: int, dtype: Any) -> dict[str, object]:
    """What the extension module needs to know of a layer. `arguments` are the constructor's or `load`'s, by name."""
    return {name: arguments[name] for name in _PLAIN_OPTIONS} | {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "dtype": dtype_name(dtype),
        "placement": check_placement(arguments["placement"]),
    }


@dataclass(frozen=True, kw_only=True)
class MoeStats:
    """What this PE did in one call."""

    rows_per_expert: list[int]
    """Rows computed, by expert id. Other PEs' experts show 0, and of a group that slices only the first PE counts. So
    the sum over PEs is the load of the whole layer."""
    dropped_slots: int
    """Slots of this PE's tokens that a capacity turned away."""
    rounds: int
    """How many parts the workspace cut the batch into."""
    weight_bytes_read: int
    """Of packed weights, by the products on a CPU. Divided by the call's time, it is the memory bandwidth reached."""


class MoeLayer:
    """A parallel mixture-of-experts layer. With the default activation and weighting, and without biases:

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
        arithmetic: Arithmetic = "standard",
        dtype: Any = None,
        activation: Activation = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        interleaved: bool = False,
        weighting: Literal["output", "input"] = "output",
        placement: Placement | None = None,
        only_local_rows: bool = False,
        name: str = "",
    ) -> None:
        """Collective. Packs this PE's experts into memory of its own, so the weights may be freed afterwards.

        Each matrix is an array with any strides, or a `Weight` in a format of its own. Under a sliced placement,
        only this PE's `local_rows` of each are read.

        Args:
            team: The PEs that share the experts.
            gate_up: [local experts, 2 * intermediate, hidden], the gate's rows first; or a tuple `(gate, up)`, each
                [local experts, intermediate, hidden]. Experts without a gate have `up` alone.
            down: [local experts, hidden, intermediate].
            num_experts: In the whole team.
            quantize: What float weights become: "int8", with a scale for each output, "q8_0", "q4_0" or "fp8".
            quantize_activations: Round the inputs of each product to int8, with a scale for each 32, where its weights
                have integer codes.
            arithmetic: "narrow" is faster, and all that GPUs have for int8 and float16. Weights that are int8 with a
                scale for each output then meet activations in int8 with one scale for a row, so an outlier costs its
                whole row precision. A float16 layer keeps its experts' values in float16, which ends at 65504.
            dtype: Of the tokens and the output: float32, float16 or bfloat16. By default that of the float weights.
            activation: What an expert computes from g = gate @ x and u = up @ x. With "silu", "gelu", "gelu_tanh" or
                "relu" it is that function of g, times u. "gpt_oss" is g * sigmoid(alpha * g) * (u + 1).
                "relu_squared" is relu(u) ** 2, and has no gate.
            limit: Before the activation, g is cut off above this, and u at plus and minus this. By default 7 for
                "gpt_oss", and none for the others. DeepSeek-V4 is "silu" with 10.
            alpha: For "gpt_oss" only. By default 1.702.
            interleaved: The even rows of `gate_up` are the gate's, and the odd ones are up's.
            weighting: Which of an expert's vectors the routing weight multiplies. Llama 4 has "input".
            placement: Which PEs hold each expert, as given to `local_experts` and `local_rows`.
            only_local_rows: The matrices hold nothing but this PE's `local_rows`, with their scales and biases.
                `gate_up` joins the gate's and up's. The sizes then come from the inputs, so a `Weight` whose rows end
                in unused codes needs its `inputs`.
            name: What the timeline calls the layer. The same on all PEs.
        """
        self._team = check_team(team)
        matrices = by_role(gate_up, down, activation)
        sizes = sizes_of(matrices, only_local_rows)
        options = _options(locals(), *sizes, tokens_dtype(matrices) if dtype is None else dtype)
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
        arithmetic: Arithmetic = "standard",
        activation: Activation = "silu",
        limit: float | None = None,
        alpha: float | None = None,
        interleaved: bool = False,
        weighting: Literal["output", "input"] = "output",
        placement: Placement | None = None,
        only_local_rows: bool = False,
        name: str = "",
    ) -> Self:
        """Collective. Packs this PE's experts one at a time, in rising order, into a layer on the CPU.

        `loader(expert_id)` returns `(gate_up, down)` without the experts' axis, in the same formats for every expert.
        They are let go before it is called again. It makes no collective call on `team`. If it raises an exception,
        every PE raises an `InvalidArgumentError`, whose cause on this PE is that exception.

        `hidden_size` and `intermediate_size` are those of whole experts. The other arguments are the constructor's.
        """
        layer = cls.__new__(cls)
        layer._team = check_team(team)
        options = _options(locals(), hidden_size, intermediate_size, dtype)
        with ExpertLoader(loader, activation) as load:
            layer._native = _core.load_layer(team._native, load, options)
        layer._handle = new_handle(layer)
        return layer

    @collective("moe")
    def __call__(
        self,
        x: ArrayT,
        expert_ids: Array,
        expert_weights: Array,
        *,
        capacity: int = 0,
        same_tokens: bool = False,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Collective. Each PE brings its own tokens, which may be none.

        Args:
            x: [..., hidden], in the layer's type.
            expert_ids: [..., slots], int32 or int64. -1 marks an empty slot, and an id may repeat.
            expert_weights: [..., slots], float32, float16 or bfloat16.
            capacity: If positive, a PE, or a group that slices, serves only the first `capacity` slots sent to it,
                ordered by expert, source PE, token and slot. The others add nothing to their tokens.
            same_tokens: All PEs pass the same tokens, ids and weights, which are then computed once. If they do not,
                all raise a `MismatchError`. On CPUs only.
            out: Receives the result. It may be `x` itself, and overlaps no argument otherwise.
        """
        if compiling():
            return cast("ArrayT", traced().moe(self._handle, out, x, expert_ids, expert_weights, capacity, same_tokens))
        return _core.forward(self._native, out, x, expert_ids, expert_weights, capacity, same_tokens)

    @property
    def stats(self) -> MoeStats | None:
        """What this PE did in the latest call, if there has been one."""
        if (stats := _core.stats(self._native)) is None:
            return None
        return MoeStats(rows_per_expert=stats[0], dropped_slots=stats[1], rounds=stats[2], weight_bytes_read=stats[3])

    @property
    def weight_bytes(self) -> int:
        """The size of this PE's packed weights."""
        return _core.weight_bytes(self._native)
