"""Teams and their collective calls."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Literal, Self, cast

from symfuse import _core
from symfuse._arrays import ArrayT, reject
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._one_sided import OneSided

ReduceOp = Literal["sum", "product", "min", "max"]


class Team(OneSided):
    """A group of PEs, numbered from 0. `init` returns the whole job's, and `split` makes smaller ones.

    Every PE of the team makes the collective calls, in the same order. Bad or unequal arguments raise on all of them
    and leave the team usable. A lost PE, a missed deadline or Ctrl-C in a collective call fails the whole job.

    Results are new arrays of the input's kind, unless `out` is given, which may be the input. Reductions go in PE
    order, 16-bit floats in fp32, so every PE and every run gets the same bits.

    As a context manager it closes at the end of the block, or aborts the job if an exception ends it.
    """

    def __init__(self, native: _core.Team, parent: "Team | None" = None) -> None:
        self._native = native
        self._parent = parent  # The job's own team lives as long as its parts.
        self._pe, self._size, self._threads, self._isa = _core.describe(native)
        self._handle = new_handle(self)
        self._closed = False
        self._on_close: list[Callable[[], None]] = []

    def __repr__(self) -> str:
        return f"<symfuse.Team: PE {self._pe} of {self._size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif not self._closed:
            self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))

    @property
    def pe(self) -> int:
        """This PE's number in the team."""
        return self._pe

    @property
    def size(self) -> int:
        """The number of PEs."""
        return self._size

    @property
    def threads(self) -> int:
        """The threads that this PE's operators run on, the caller's included."""
        return self._threads

    @property
    def isa(self) -> str:
        """The instruction set of this PE's kernels, by one of the names that `init` takes as its `isa`."""
        return self._isa

    @property
    def timeout(self) -> float:
        """How many seconds this PE's collective calls wait for a silent PE; 0 for no limit. It can be set."""
        return _core.timeout(self._native)

    @timeout.setter
    def timeout(self, seconds: float | timedelta) -> None:
        _core.set_timeout(self._native, seconds)

    def job_pe(self, pe: int) -> int:
        """The number that this team's PE `pe` has in the whole job."""
        return _core.job_pe(self._native, pe)

    def barrier(self) -> None:
        """Collective. Completes this PE's transfers, as `quiet` does, and returns when every PE has done so."""
        if compiling():
            traced().barrier(self._handle)
        else:
            _core.barrier(self._native)

    @collective("split")
    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        workspace_bytes: int | None = None,
        timeout: float | timedelta | None = None,
    ) -> "Team | None":
        """Collective. PEs of one `color` form a team, ordered by `key` and then by PE. None, or below 0, joins none."""
        native = _core.split(self._native, color, key, workspace_bytes, timeout)
        return None if native is None else Team(native, self)

    def close(self) -> None:
        """Collective. Ends the team; on the team that `init` returned, the job. Arrays stay readable."""
        if self._closed:
            return
        _core.close(self._native)
        self._closed = True
        while self._on_close:
            self._on_close.pop()()

    def abort(self, reason: str) -> None:
        """Fails the job: every wait and every later call, on all PEs, raises an `AbortedError` with `reason`."""
        _core.abort(self._native, str(reason).encode(errors="backslashreplace"))

    @collective("all_reduce")
    def all_reduce(self, x: ArrayT, *, op: ReduceOp = "sum", out: ArrayT | None = None) -> ArrayT:
        """Collective. The reduction of every PE's `x`."""
        return self._exchange("all_reduce", out, x, op, 0, None, None)

    @collective("reduce")
    def reduce(self, x: ArrayT, root: int, *, op: ReduceOp = "sum", out: ArrayT | None = None) -> ArrayT | None:
        """Collective. The reduction of every PE's `x` on `root`, and None elsewhere."""
        return self._exchange("reduce", out, x, op, root, None, None)

    @collective("all_gather")
    def all_gather(self, x: ArrayT, *, counts: Sequence[int] | None = None, out: ArrayT | None = None) -> ArrayT:
        """Collective. Every PE's `x`, joined along the first axis. If their lengths differ, `counts` has them all."""
        return self._exchange("all_gather", out, x, "sum", 0, counts, None)

    @collective("reduce_scatter")
    def reduce_scatter(
        self, x: ArrayT, *, op: ReduceOp = "sum", counts: Sequence[int] | None = None, out: ArrayT | None = None
    ) -> ArrayT:
        """Collective. This PE's part of the reduction, which is cut along the first axis: equally, or by `counts`."""
        return self._exchange("reduce_scatter", out, x, op, 0, counts, None)

    @collective("all_to_all")
    def all_to_all(
        self,
        x: ArrayT,
        *,
        send_counts: Sequence[int] | None = None,
        receive_counts: Sequence[int] | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Collective. Part q of PE p's `x` becomes part p of PE q's result. Parts lie along the first axis.

        They are equal, unless this PE gives how many rows it sends to each PE, and how many it expects from each.
        """
        return self._exchange("all_to_all", out, x, "sum", 0, send_counts, receive_counts)

    @collective("broadcast")
    def broadcast(self, x: ArrayT, root: int) -> ArrayT:
        """Collective. Overwrites `x` with `root`'s, and returns it."""
        if compiling():
            traced().broadcast(self._handle, x, root)
        else:
            _core.broadcast(self._native, x, root)
        return x

    def _exchange(
        self, name: str, out: object, x: ArrayT, op: str, root: int, counts: object, arriving: object
    ) -> ArrayT:
        if compiling():
            return cast("ArrayT", traced().exchange(self, name, out, x, op, root, counts, arriving))
        return _core.exchange(self._native, name, out, x, op, root, counts, arriving)


def check_team(team: Team) -> Team:
    if not isinstance(team, Team):
        reject("team", team, "a symfuse.Team")
    return team
