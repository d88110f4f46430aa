"""The dense layer."""

from collections.abc import Sequence
from typing import Any, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, dtype_name, reject
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._team import Team, check_team
from symfuse._weight import Arithmetic, Quantization, Weight, as_weight, with_bias


class Linear:
    """A dense layer on CPUs, sliced by its outputs over a team: y = x @ weight.T + bias.

    With one release and instruction set, a token's output depends on that token and the weight alone: not on the
    number of PEs or threads, or the rest of the batch.
    """

    @collective("Linear")
    def __init__(
        self,
        team: Team,
        weight: Array | Weight,
        *,
        bias: Array | None = None,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
        arithmetic: Arithmetic = "standard",
        outputs: int | None = None,
        name: str = "",
    ) -> None:
        """Collective. Packs this PE's rows into memory of its own, so the weight may be freed afterwards.

        Args:
            team: The PEs that share the rows.
            weight: [outputs, inputs], an array with any strides or a `Weight`. Only this PE's rows are read: its
                `local_rows` under `Placement.sliced()`.
            bias: [outputs], float32, float16 or bfloat16, unless the `Weight` has one.
            quantize: As for `MoeLayer`.
            quantize_activations: As for `MoeLayer`.
            arithmetic: As for `MoeLayer`.
            outputs: If given, the whole matrix has this many, and `weight` and `bias` hold only this PE's rows.
            name: What the timeline calls the layer. The same on all PEs.
        """
        self._team = check_team(team)
        matrix = as_weight("weight", with_bias(weight, bias))
        self._native = _core.make_linear(
            team._native, matrix, quantize, quantize_activations, arithmetic, name, outputs
        )
        self._shape = _core.linear_shape(self._native)
        self._handle = new_handle(self)

    @collective("linear")
    def __call__(self, x: ArrayT, *, same_tokens: bool = False, dtype: Any = None, out: ArrayT | None = None) -> ArrayT:
        """Collective. Each PE brings its own tokens, which may be none, and gets all their outputs: [..., outputs].

        Args:
            x: [..., inputs], float32, float16 or bfloat16, of one type on all PEs.
            same_tokens: All PEs pass the same `x`, which is then computed once. If they do not, all raise a
                `MismatchError`.
            dtype: Of the result. By default that of `x`.
            out: Receives the result. It does not overlap `x`.
        """
        kind = None if dtype is None else dtype_name(dtype)
        if compiling():
            return cast("ArrayT", traced().linear([self], [out], x, kind, same_tokens)[0])
        return _core.linear(self._native, out, x, kind, same_tokens)

    @staticmethod
    @collective("linear")
    def forward_together(
        layers: Sequence["Linear"],
        x: ArrayT,
        *,
        same_tokens: bool = False,
        dtype: Any = None,
        out: Sequence[ArrayT] | None = None,
    ) -> tuple[ArrayT, ...]:
        """Collective. Calls 1 to 64 layers of one team on `x`, such as q, k and v, with the exchanges of one call.

        `layers` is a list or a tuple. So is `out`, with an array for each layer, all of one type.
        """
        if not isinstance(layers, (list, tuple)) or not layers:
            reject("layers", layers, "a list or tuple of one or more symfuse.Linear")
        for layer in layers:
            if not isinstance(layer, Linear):
                reject("one of the layers", layer, "a symfuse.Linear")
        if out is not None and (not isinstance(out, (list, tuple)) or len(out) != len(layers)):
            reject("out", out, f"a list or tuple of {len(layers)} arrays, one for each layer")
        outs = [None] * len(layers) if out is None else list(out)
        kind = None if dtype is None else dtype_name(dtype)
        if compiling():
            return cast("tuple[ArrayT, ...]", traced().linear(layers, outs, x, kind, same_tokens))
        return _core.linear_together([layer._native for layer in layers], outs, x, kind, same_tokens)

    def unpack(self, *, out: ArrayT, first_row: int = 0) -> ArrayT:
        """As `GroupedMatmul.unpack`, and not collective. The rows count in the whole matrix, and must be this PE's."""
        return _core.unpack_linear(self._native, out, first_row)

    @property
    def shape(self) -> tuple[int, int]:
        """[outputs, inputs] of the whole matrix."""
        return self._shape

    @property
    def weight_bytes(self) -> int:
        """The size of this PE's packed slice."""
        return _core.linear_bytes(self._native)
