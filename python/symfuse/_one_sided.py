"""The half of `Team` that concerns symmetric memory."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, cast

from symfuse import _core
from symfuse._arrays import (
    Array,
    ArrayT,
    dtype_name,
    from_bytes,
    gpu_index,
    integer,
    integers,
    is_torch_dtype,
    numpy_dtype,
    reject,
)
from symfuse._calls import collective

Compare = Literal["==", "!=", "<", "<=", ">", ">="]
SignalOp = Literal["set", "add"]


class OneSided:
    """One-sided calls involve only the caller, and any number of threads may make them at once.

    They name another PE's memory by this PE's copy of it: an array from `alloc`, or any view of one. A `flag` or a
    `word` is a view of one element, such as `array[3:4]`.
    """

    _native: _core.Team

    @collective("alloc")
    def alloc(self, shape: int | Sequence[int], dtype: Any = "float32", *, device: Any = None) -> Any:
        """Collective. A zeroed symmetric array: a PyTorch tensor if `dtype` is PyTorch's, else a NumPy array.

        It and its views keep the memory and the job alive. Dropping them never waits: a later `alloc` reclaims the
        memory once every PE has dropped its own. A tensor may be on a CUDA `device`.
        """
        sizes = integers("shape", shape) if isinstance(shape, Sequence) else [integer("shape", shape)]
        if min(sizes, default=0) < 0:
            reject("shape", shape, "no negative size")
        dtype = dtype if is_torch_dtype(dtype) else numpy_dtype(dtype)
        memory = _core.alloc(self._native, math.prod(sizes), sizes[1:], dtype_name(dtype), gpu_index(device, dtype))
        return from_bytes(memory, dtype, sizes)

    def put(self, dest: Array, source: Array, pe: int) -> None:
        """Copies `source` to `dest` on `pe`. On return `source` may be reused; the data arrives by `quiet`.

        Both have the same type and number of elements, and any strides.
        """
        _core.put(self._native, dest, source, pe, False)

    def get(self, dest: Array, source: Array, pe: int) -> None:
        """Fills `dest` from `source` on `pe`."""
        _core.get(self._native, dest, source, pe, False)

    def put_async(self, dest: Array, source: Array, pe: int) -> None:
        """A `put` that the copy engine carries out while this thread goes on. Leave `source` as it is until `quiet`."""
        _core.put(self._native, dest, source, pe, True)

    def get_async(self, dest: Array, source: Array, pe: int) -> None:
        """A `get` that the copy engine carries out while this thread goes on. `dest` is filled by `quiet`."""
        _core.get(self._native, dest, source, pe, True)

    def signal(self, flag: Array, value: int, pe: int, *, op: SignalOp = "set") -> None:
        """Updates a 64-bit integer on `pe`. A wait that sees the update also sees this PE's earlier puts to `pe`."""
        _core.signal(self._native, None, None, flag, value, op, pe)

    def put_signal(self, dest: Array, source: Array, flag: Array, value: int, pe: int, *, op: SignalOp = "set") -> None:
        """`put`, then `signal`."""
        _core.signal(self._native, dest, source, flag, value, op, pe)

    def fence(self) -> None:
        """Puts made before this, queued ones too, reach each PE before puts and atomics made after it."""
        _core.fence(self._native)

    def quiet(self) -> None:
        """Returns when all of this PE's transfers, on any team, are complete."""
        _core.quiet(self._native)

    def atomic_fetch(self, word: Array, pe: int) -> Any:
        """Reads an integer or a float of 32 or 64 bits on `pe`. All atomics are sequentially consistent."""
        return _core.atomic(self._native, "fetch", word, 0, 0, pe)

    def atomic_swap(self, word: Array, value: float, pe: int) -> Any:
        """Replaces an integer or a float on `pe`, and returns what it was."""
        return _core.atomic(self._native, "swap", word, value, 0, pe)

    def atomic_compare_swap(self, word: Array, expected: int, value: int, pe: int) -> int:
        """Replaces an integer on `pe` if it equals `expected`, and returns what it was."""
        return cast("int", _core.atomic(self._native, "compare_swap", word, value, expected, pe))

    def atomic_add(self, word: Array, value: int, pe: int) -> int:
        """Adds to an integer on `pe`, and returns what it was."""
        return cast("int", _core.atomic(self._native, "add", word, value, 0, pe))

    def atomic_and(self, word: Array, value: int, pe: int) -> int:
        """Keeps only the bits of `value` in an integer on `pe`, and returns what it was."""
        return cast("int", _core.atomic(self._native, "and", word, value, 0, pe))

    def atomic_or(self, word: Array, value: int, pe: int) -> int:
        """Sets the bits of `value` in an integer on `pe`, and returns what it was."""
        return cast("int", _core.atomic(self._native, "or", word, value, 0, pe))

    def atomic_xor(self, word: Array, value: int, pe: int) -> int:
        """Flips the bits of `value` in an integer on `pe`, and returns what it was."""
        return cast("int", _core.atomic(self._native, "xor", word, value, 0, pe))

    def wait_until(self, flag: Array, compare: Compare, value: int, *, timeout: float | timedelta | None = None) -> int:
        """Waits until this PE's `flag` compares so with `value`, and returns what it read.

        A `timeout`, in seconds, or Ctrl-C ends the wait and leaves the job usable. The loss of a PE ends both.
        """
        return cast("int", _core.watch(self._native, flag, compare, value, timeout, True))

    def test(self, flag: Array, compare: Compare, value: int) -> bool:
        """`wait_until` without the wait: whether the condition holds now."""
        return cast("bool", _core.watch(self._native, flag, compare, value, None, False))

    def peer_array(self, array: ArrayT, pe: int) -> ArrayT | None:
        """`pe`'s copy of a contiguous array, for plain loads and stores; None if the transport does not map it."""
        memory = _core.peer_bytes(self._native, array, pe)
        return None if memory is None else from_bytes(memory, array.dtype, array.shape)
