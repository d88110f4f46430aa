"""Attention on ordinary arrays."""

from typing import Any, NamedTuple, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, converted, has_dtype
from symfuse._calls import collective, compiling
from symfuse._team import Team, check_team


class Variants(NamedTuple):
    """The options of a call, in the order in which the extension module and the compiled operators take them."""

    causal: bool
    window: int | None
    scale: float | None
    soft_cap: float | None
    slopes: Any
    sinks: Any
    mask: Any

    def narrowed(self) -> tuple[Any, ...]:
        """A graph leaves this to its operators, since Inductor 2.11 cannot view booleans as bytes."""
        return (*self[:4], *map(narrowed, self[4:]))


def narrowed(array: Any) -> Any:
    """In a type that the library has: float32 for float64, and bytes for booleans."""
    if array is None:
        return None
    if has_dtype(array, "float64"):
        return converted(array, "float32")
    return converted(array, "uint8", same_bits=True) if has_dtype(array, "bool") else array


def in_type_of(q: Any, result: Any) -> Any:
    return converted(result, "float64") if has_dtype(q, "float64") else result


def traced_attention() -> Any:
    """Attention's operators as a graph holds them."""
    from symfuse.torch import _attention_ops

    return _attention_ops


@collective("attention")
def attention(
    team: Team,
    q: ArrayT,
    k: Array,
    v: Array,
    *,
    causal: bool = True,
    window: int | None = None,
    sinks: Array | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    slopes: Array | None = None,
    mask: Array | None = None,
) -> ArrayT:
    """Collective, on CPUs. Every PE passes the same arrays, reads its share of `k` and `v`, and gets all of the result.

    That is [batch, heads, queries, value size], in the type of `q`. A query that sees nothing gives zeros. With one
    release and instruction set, a query's output depends on that query and on what it sees alone.

    Args:
        team: The PEs that share the work.
        q: [batch, heads, queries, size], in any float type. float64 is computed in float32.
        k: [batch, kv_heads, positions, size], where `kv_heads` divides `heads`.
        v: [batch, kv_heads, positions, value size]. It may be a view of `k`, as in latent attention.
        causal: Whether a query sees only positions up to its own. The last query has the last position.
        window: A query sees only positions that are less than this far from its own.
        sinks: [heads]: one more score for each query, whose value is zero.
        scale: Multiplies the product of a query and a key. By default `size ** -0.5`.
        soft_cap: Turns a score s into `soft_cap * tanh(s / soft_cap)`.
        slopes: [heads]. ALiBi: a score loses its head's slope times the distance between the two positions.
        mask: [batch, heads, queries, positions], where all axes but the last broadcast. False hides a position, and
            floats are added to the scores. It applies on top of `causal` and `window`.
    """
    arrays = narrowed(q), narrowed(k), narrowed(v)
    variants = Variants(causal, window, scale, soft_cap, slopes, sinks, mask)
    if compiling():
        result = traced_attention().attention(team._handle, *arrays, variants)
    else:
        result = _core.attention(check_team(team)._native, None, *arrays, variants.narrowed())
    return cast("ArrayT", in_type_of(q, result))
