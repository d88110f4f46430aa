"""The product of the MoE layer on its own."""

from collections.abc import Callable
from typing import Any, Self, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, dtype_name, reject
from symfuse._calls import compiling, new_handle, traced
from symfuse._team import Team, check_team
from symfuse._weight import Arithmetic, Quantization, Weight, as_weight


class GroupedMatmul:
    """One matrix for each of this PE's experts, packed: for experts of any kind, between `dispatch` and `combine`.

    Nothing here is collective, and it runs on CPUs. A row's bits depend on that row and its matrix alone.
    """

    def __init__(
        self,
        team: Team,
        weight: Array | Weight,
        *,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
        arithmetic: Arithmetic = "standard",
    ) -> None:
        """`weight` is [local experts, outputs, inputs], and may be freed afterwards. The options are `MoeLayer`'s."""
        native = check_team(team)._native
        self._adopt(_core.make_grouped(native, as_weight("weight", weight), quantize, quantize_activations, arithmetic))

    @classmethod
    def load(
        cls,
        team: Team,
        loader: Callable[[int], Array | Weight],
        *,
        experts: int,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
        arithmetic: Arithmetic = "standard",
    ) -> Self:
        """Packs one or more matrices [outputs, inputs], from `loader(0)` to `loader(experts - 1)`.

        Each is let go before the next is loaded.
        """
        if not callable(loader):
            reject("loader", loader, "a function from an index to a matrix")

        def matrix(index: int) -> Weight:
            return as_weight("weight", loader(index))

        native = check_team(team)._native
        grouped = cls.__new__(cls)
        grouped._adopt(_core.load_grouped(native, matrix, experts, quantize, quantize_activations, arithmetic))
        return grouped

    def __call__(self, rows: ArrayT, expert_offsets: Array, *, dtype: Any = None, out: ArrayT | None = None) -> ArrayT:
        """Each row times the transpose of its expert's matrix, plus the bias: [rows, outputs].

        Args:
            rows: [rows, inputs], float32, float16 or bfloat16.
            expert_offsets: int64 [experts + 1], rising from 0 to the number of rows, as `dispatch` gives them.
            dtype: Of the result. By default that of `rows`.
            out: Receives the result. It does not overlap `rows`.
        """
        kind = None if dtype is None else dtype_name(dtype)
        if compiling():
            return cast("ArrayT", traced().grouped_matmul(self, out, rows, expert_offsets, kind))
        return _core.grouped_matmul(self._native, out, rows, expert_offsets, kind)

    def unpack(self, expert: int, *, out: ArrayT, first_row: int = 0) -> ArrayT:
        """Gives back rows of an expert's matrix that came as a GGUF type, in that type and with the same values.

        `out` is uint8 [rows, bytes of a row], and is returned.
        """
        return _core.unpack_grouped(self._native, out, expert, first_row)

    @property
    def shape(self) -> tuple[int, int, int]:
        """[experts, outputs, inputs]."""
        return self._shape

    @property
    def weight_bytes(self) -> int:
        """The size of the packed weights."""
        return _core.grouped_bytes(self._native)

    def _adopt(self, native: _core.Grouped) -> None:
        self._native = native
        self._shape = _core.grouped_shape(native)
        self._handle = new_handle(self)
