"""The communication of the MoE layer on its own."""

from typing import Any, Generic, NamedTuple, cast

from symfuse import _core
from symfuse._arrays import Array, ArrayT, dtype_name
from symfuse._calls import collective, compiling, new_handle, traced
from symfuse._placement import Placement, check_placement, local_experts
from symfuse._team import Team, check_team


class Dispatched(NamedTuple, Generic[ArrayT]):
    """What this PE's experts have to compute."""

    tokens: ArrayT
    """[rows, hidden], ordered by expert, source PE and token. A token appears once for each expert that it names."""
    expert_offsets: ArrayT
    """int64. The rows of `local_experts(...)[i]` are `expert_offsets[i]` to `expert_offsets[i + 1]`."""


class Dispatcher:
    """Carries tokens to their experts' PEs and results back, for callers who bring their experts.

    It holds one batch at a time.
    """

    @collective("Dispatcher")
    def __init__(
        self, team: Team, *, num_experts: int, hidden_size: int, dtype: Any, placement: Placement | None = None
    ) -> None:
        """Collective. `dtype` is that of tokens, results and outputs: float32, float16 or bfloat16."""
        self._team = check_team(team)
        placement = check_placement(placement)
        self._native = _core.make_dispatcher(team._native, num_experts, hidden_size, dtype_name(dtype), placement)
        self._held = len(local_experts(team, num_experts, placement=placement))
        self._dropped_slots = 0
        self._handle = new_handle(self)

    @collective("dispatch")
    def dispatch(self, x: ArrayT, expert_ids: Array, *, capacity: int = 0) -> Dispatched[ArrayT]:
        """Collective. Sends each token to its experts' PEs. The arguments are those of a `MoeLayer`'s call."""
        if compiling():
            return Dispatched(*traced().dispatch(self._handle, x, expert_ids, capacity, self._held))
        return Dispatched(*self._dispatch(x, expert_ids, capacity))

    @collective("combine")
    def combine(self, results: ArrayT, expert_weights: Array, *, out: ArrayT | None = None) -> ArrayT:
        """Collective. Returns `results`, one for each row of the latest dispatch, to their tokens.

        Each token's are added in slot order, in fp32, times `expert_weights`, whose batch axes the sum has too.
        """
        if compiling():
            return cast("ArrayT", traced().combine(self._handle, out, results, expert_weights))
        return _core.combine(self._native, out, results, expert_weights)

    @property
    def dropped_slots(self) -> int:
        """Slots of this PE's tokens that a capacity turned away in the latest dispatch."""
        return self._dropped_slots

    def _dispatch(self, x: ArrayT, expert_ids: Array, capacity: int) -> tuple[ArrayT, ArrayT]:
        tokens, offsets, self._dropped_slots = _core.dispatch(self._native, x, expert_ids, capacity)
        return tokens, offsets
