"""Matrix products fused with the collective that comes before or after them."""

import sys
from collections.abc import Sequence
from typing import Any, cast

from symfuse import _core
from symfuse._arrays import (
    Array,
    ArrayT,
    dtype_name,
    refuse_gradient,
)
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._team import Team, check_team
from symfuse._weight import Quantization, Weight, as_weight


class PackedMatrix:
    """The right-hand side of a product, packed once for this PE's kernels."""

    def __init__(
        self,
        team: Team,
        b: Array | Weight,
        *,
        quantize: Quantization | None = None,
        quantize_activations: bool = False,
    ) -> None:
        """Not collective. `b` may be freed afterwards.

        Args:
            team: Whose kernels it is packed for.
            b: Floats [depth, columns] with any strides, or a `Weight`. As checkpoints hold it, that is
                [columns, depth]: products are `a` times its transpose, plus its bias. Where PEs' products are added,
                so are their biases. int8 with a scale for each column takes an `a` that the caller has quantized; in
                the format "int8_groups", the same arrays take floats.
            quantize: As for `MoeLayer`. With "int8", `a` is int8 too.
            quantize_activations: As for `MoeLayer`.
        """
        native = check_team(team)._native
        if isinstance(b, Weight):
            self._native = _core.pack_weight(native, as_weight("weight", b), quantize, quantize_activations)
        else:
            self._native = _core.pack(native, b, quantize, quantize_activations)
        self._shape = _core.packed_shape(self._native)
        self._handle = new_handle(self)

    @property
    def shape(self) -> tuple[int, int]:
        """[depth, columns]."""
        return self._shape

    @property
    def weight_bytes(self) -> int:
        """The size of the packed matrix."""
        return _core.packed_bytes(self._native)


def scattered_rows(team: Team, rows: int) -> range:
    """The rows of a product that `matmul_reduce_scatter` leaves on this PE: ceil(rows / PEs) each, while they last."""
    return range(*_core.scattered_rows(check_team(team)._native, rows))


@collective("matmul_reduce_scatter")
def matmul_reduce_scatter(
    team: Team,
    a: ArrayT,
    b: Array | PackedMatrix,
    *,
    dtype: Any = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Collective. This PE's `scattered_rows` of the sum over PEs of `a @ b`, added in fp32 in PE order.

    Args:
        team: The PEs whose products are added.
        a: [..., K], float32, float16, bfloat16 or int8. Its batch axes count as one, so the result is [rows, N].
        b: [K, N], of the same type. K may differ between PEs. Pack it if it is used twice. Packed in a format, it takes
            an `a` of any of the three float types.
        dtype: Of the result. By default `a`'s, or float32 for int8.
        a_scales: With int8: a float32 for each row of `a`.
        b_scales: With int8: a float32 for each column of a `b` that is not packed.
        out: Receives the result. It overlaps no input.
    """
    return _multiply(team, "matmul_reduce_scatter", out, a, b, None, dtype, a_scales, b_scales, None)


@collective("matmul_all_reduce")
def matmul_all_reduce(
    team: Team,
    a: ArrayT,
    b: Array | PackedMatrix,
    *,
    dtype: Any = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Collective. The sum over PEs of `a @ b`, whole, on every PE: [..., N]. See `matmul_reduce_scatter`."""
    return _multiply(team, "matmul_all_reduce", out, a, b, None, dtype, a_scales, b_scales, None)


@collective("all_gather_matmul")
def all_gather_matmul(
    team: Team,
    a: ArrayT,
    b: Array | PackedMatrix,
    *,
    counts: Sequence[int] | None = None,
    dtype: Any = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    gathered: Array | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Collective. `team.all_gather(a, counts=counts) @ b`, with this PE's `b`. N may differ between PEs.

    If given, `gathered` receives every PE's `a`. See `matmul_reduce_scatter` for the other arguments.
    """
    return _multiply(team, "all_gather_matmul", out, a, b, counts, dtype, a_scales, b_scales, gathered)


def _multiply(
    team: Team,
    name: str,
    out: Any,
    a: ArrayT,
    b: Any,
    counts: Sequence[int] | None,
    dtype: Any,
    a_scales: Array | None,
    b_scales: Array | None,
    gathered: Array | None,
) -> ArrayT:
    packed = isinstance(b, PackedMatrix)
    if not packed and getattr(b, "requires_grad", False):
        _check_is_weight(b)
    kind = None if dtype is None else dtype_name(dtype)
    if compiling():
        return cast("ArrayT", traced().matmul(team, name, out, a, b, counts, kind, a_scales, b_scales, gathered))
    native = check_team(team)._native
    return _core.matmul(native, name, out, a, b._native if packed else b, counts, kind, a_scales, b_scales, gathered)


def _check_is_weight(b: Any) -> None:
    """A Parameter, or a view of one such as `linear.weight.T`, goes without its gradient. An activation does not."""
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and not isinstance(b if b._base is None else b._base, torch.nn.Parameter):
        refuse_gradient("b")
