"""A KV cache that is sliced over a team."""

from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np

from symfuse import _core
from symfuse._arrays import Array, ArrayT, converted, dtype_name, empty, reject
from symfuse._attention import Variants, in_type_of, narrowed, traced_attention
from symfuse._calls import collective, compiling, new_handle
from symfuse._team import Team, check_team

KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
Indices = range | Sequence[int] | Array


class KvCache:
    """One layer's keys and values on CPUs, of which each PE holds a share.

    A *row* holds one token's keys and values for all KV heads, and the token's position in its sequence. The caller
    chooses the rows, and their numbers never change a result. Rows and positions are given as a `range`, a list or an
    array of integers.

    Every method is collective, with the same arguments on all PEs. A call that is refused changes nothing.
    """

    @collective("KvCache")
    def __init__(
        self,
        team: Team,
        *,
        capacity: int,
        kv_heads: int,
        key_size: int,
        value_size: int | None = None,
        key_type: KvType = "f16",
        value_type: KvType | None = None,
        latent: bool = False,
        name: str = "",
    ) -> None:
        """Takes memory only as rows are written.

        Args:
            team: The PEs that share the cache.
            capacity: Rows are numbered below this.
            kv_heads: The heads of keys and values.
            key_size: Of one head.
            value_size: By default the keys' size.
            key_type: How keys are stored. For "q8_0" and "q4_0" their size is a multiple of 32.
            value_type: By default the keys' type.
            latent: A value is the first `value_size` elements of its key, and is not passed or stored apart.
            name: What the timeline calls the cache. The same on all PEs.
        """
        self._team = check_team(team)
        self._native = _core.make_cache(
            team._native, capacity, kv_heads, key_size, value_size, key_type, value_type, latent, name
        )
        self._latent = latent
        self._kv_heads, self._key_size, self._value_size, *self._bytes = _core.describe_cache(self._native)
        self._handle = new_handle(self)

    @collective("KvCache::write")
    def write(self, rows: Indices, k: Array, v: Array | None = None, *, positions: Indices | None = None) -> None:
        """Fills or replaces `rows`.

        Args:
            rows: Where the tokens go.
            k: [rows, kv_heads, key size] in any float type, which is rounded to the cache's. Or uint8, with the bytes
                of the cache's type in the place of the size.
            v: Likewise, unless the cache is latent.
            positions: Of the tokens, each in its sequence. By default the rows' numbers.
        """
        positions = rows if positions is None else positions
        if compiling():
            traced_attention().write_rows(self._handle, rows, positions, narrowed(k), narrowed(v))
        else:
            lists = _indices("rows", rows), _indices("positions", positions)
            _core.write_rows(self._native, *lists, narrowed(k), narrowed(v))

    @collective("KvCache::read")
    def read(self, rows: Indices, *, dtype: Any = "float32") -> tuple[Any, Any]:
        """`k` and `v` of these rows, as `write` takes them. A latent cache gives None for `v`.

        They are tensors if `dtype` is PyTorch's. In float32, and as uint8, nothing is lost.
        """
        listed = _indices("rows", rows)
        count = listed[1] if isinstance(listed, tuple) else len(listed)
        sizes = self._bytes if dtype_name(dtype) == "uint8" else (self._key_size, self._value_size)
        k = empty((count, self._kv_heads, sizes[0]), dtype)
        v = None if self._latent else empty((count, self._kv_heads, sizes[1]), dtype)
        _core.read_rows(self._native, k, v, listed)
        return k, v

    @collective("KvCache::copy")
    def copy(self, rows: Indices, *, to: Indices) -> None:
        """Gives the rows `to` the contents and the positions of `rows`. No row is in both."""
        _core.copy_rows(self._native, _indices("to", to), _indices("rows", rows))

    @collective("KvCache::drop")
    def drop(self, rows: Indices) -> None:
        """Empties `rows`, if they are not empty yet. Later writes use their memory."""
        _core.drop_rows(self._native, _indices("rows", rows))

    @collective("attention")
    def attend(
        self,
        q: ArrayT,
        sequences: Sequence[tuple[int, Indices]],
        *,
        causal: bool = True,
        window: int | None = None,
        sinks: Array | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        slopes: Array | None = None,
        mask: Array | None = None,
    ) -> ArrayT:
        """[tokens, heads, value size], with the bits and the options of `symfuse.attention`.

        `q` is [tokens, heads, key size], with the sequences' queries one after the other. Each of `sequences` is a
        pair: how many queries it has, and the rows that it attends to, in rising order of their positions. Its queries
        have the positions of its last rows. A mask broadcasts to [heads, tokens, the most rows of a sequence], and a
        token's part of it follows the rows of its own sequence.
        """
        if not isinstance(sequences, (list, tuple)) or not all(map(_is_pair, sequences)):
            reject("sequences", sequences, "a list of pairs: a number of queries, and rows")
        queries, rows = [count for count, _ in sequences], [rows for _, rows in sequences]
        variants = Variants(causal, window, scale, soft_cap, slopes, sinks, mask)
        if compiling():
            result = traced_attention().attend_cache(
                self._handle, self._value_size, narrowed(q), queries, rows, variants
            )
        else:
            lists = [_indices("rows", each) for each in rows]
            result = _core.attend_cache(self._native, narrowed(q), queries, lists, variants.narrowed())
        return cast("ArrayT", in_type_of(q, result))

    @property
    def held_bytes(self) -> int:
        """The size of this PE's share of the rows that are filled. It is not collective."""
        return _core.held_bytes(self._native)


def _is_pair(value: object) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 2


def _indices(name: str, value: Any) -> Any:
    """A run as its first number and its count, and anything else as an array of int64."""
    if isinstance(value, range) and value.step == 1:
        return value.start, max(value.stop - value.start, 0)
    array = value if hasattr(value, "dtype") else np.asarray(value)
    if array.ndim != 1 or (len(array) > 0 and "int" not in dtype_name(array.dtype)):
        reject(name, value, "a range, or a list or an array of integers")
    return converted(array, "int64")
