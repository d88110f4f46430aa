"""Keeps the PEs of a model in step, whether they bring the same batch or each its own."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from symfuse._calls import on_this_pe_alone, refuse
from symfuse._errors import Error, MismatchError
from symfuse._linear import Linear
from symfuse._moe import MoeLayer
from symfuse._team import Team
from symfuse.transformers._facts import checksum, described, first_difference
from symfuse.transformers._routed import Unfused

Result = TypeVar("Result")


class Batches(ABC):
    """A model's layers, and what happens at the start and the end of its calls."""

    def __init__(self, team: Team) -> None:
        """Collective."""
        self.team = team
        self.own_team = team if team.size == 1 else team.split(team.pe) or team
        self.layers: list[tuple[MoeLayer | Unfused, Tensor]] = []  # Each with an empty batch in its width and type.

    @abstractmethod
    def begin(self, call: str, inputs: dict[str, Any], outermost: bool) -> None: ...

    @abstractmethod
    def run(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def give_up(self, call: str, error: Exception) -> None:
        """Takes the place of `end` when only this PE knows of the exception that ends its call."""

    def project(self, layers: Sequence[Linear], x: Tensor) -> tuple[Tensor, ...]:
        """The layers are this PE's own, unless the batch is the same on all."""
        try:
            return Linear.forward_together(layers, x)
        except Error:
            with on_this_pe_alone():
                raise

    def attend(self, call: Callable[[Team], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Runs attention on the PEs that have these inputs."""
        try:
            return call(self.own_team)
        except Error:
            with on_this_pe_alone():
                raise

    def stopping(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        """What decides when `generate` ends."""
        return criteria


class Alone(Batches):
    """A team of one has nobody to keep in step with."""

    def begin(self, call: str, inputs: dict[str, Any], outermost: bool) -> None:
        pass

    def run(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.layers[layer][0](x, ids, weights)

    def end(self) -> None:
        pass

    def give_up(self, call: str, error: Exception) -> None:
        pass


class SameBatch(Batches):
    """Every PE runs the model on the whole batch, and symfuse's layers compute each token once."""

    # Each PE has a KV cache of its own. Comparing those takes about as long as attention does for fewer queries.
    QUERIES_WORTH_SLICING = 8

    def begin(self, call: str, inputs: dict[str, Any], outermost: bool) -> None:
        self._compare(call, {name: value for name, value in inputs.items() if name != "max_time"})
        if outermost:  # A caller who samples from the logits does so after this.
            torch.set_rng_state(self.team.broadcast(torch.get_rng_state(), 0))
            if self.layers and (device := self.layers[0][1].device).type == "cuda":
                torch.cuda.set_rng_state(self.team.broadcast(torch.cuda.get_rng_state(device), 0), device)

    def run(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        moe, team = self.layers[layer][0], self.team
        if isinstance(moe, MoeLayer) and x.is_cpu:
            return _once(moe, x, ids, weights)
        if not self._are_same(x, ids, weights):
            _warn_of_different_tokens()
            return moe(x, ids, weights)
        each, extra = divmod(len(x), team.size)
        counts = [each + (pe < extra) for pe in range(team.size)]
        first = sum(counts[: team.pe])
        mine = slice(first, first + counts[team.pe])
        out = x.new_empty(x.shape)
        share = out[mine]
        return team.all_gather(moe(x[mine], ids[mine], weights[mine], out=share), counts=counts, out=out)

    def project(self, layers: Sequence[Linear], x: Tensor) -> tuple[Tensor, ...]:
        return _once(Linear.forward_together, layers, x) if layers[0]._team is self.team else super().project(layers, x)

    def attend(self, call: Callable[[Team], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.shape[2] >= self.QUERIES_WORTH_SLICING:
            try:
                if self._are_same(_row_sums(k), _row_sums(v)):
                    return call(self.team)
            except MismatchError as error:
                if str(error).count("hash of q") != 2:  # They are not even in the same call.
                    raise
            _warn_of_different_tokens()
        return super().attend(call, q, k, v)

    def stopping(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        return _StopWithPe0(criteria, self.team)

    def end(self) -> None:
        self._compare("the end of the call", {})

    def give_up(self, call: str, error: Exception) -> None:
        refuse(self.team._native, call, error)

    def _are_same(self, *tensors: Tensor) -> bool:
        sums = self.team.all_gather(np.array([[checksum(tensor) for tensor in tensors]]))
        return bool((sums == sums[0]).all())

    def _compare(self, call: str, inputs: dict[str, Any]) -> None:
        if difference := first_difference(self.team, {"the step": call} | dict(sorted(described("", inputs)))):
            raise MismatchError(
                f"the PEs' inputs differ: {difference.words}; for a batch on each PE, pass batch='own'", difference.pe
            )


def _row_sums(tensor: Tensor) -> Tensor:
    """Of their 64-bit words. All threads add those up, which leaves little for a checksum to read."""
    try:
        return tensor.view(torch.int64).sum(-1)
    except RuntimeError:  # A row is not whole words.
        return tensor


def _once(layer: Callable[..., Result], *inputs: Any) -> Result:
    """Where the PEs' tokens turn out to differ, each gets the result for its own."""
    try:
        return layer(*inputs, same_tokens=True)
    except MismatchError as error:
        if str(error).count("same tokens") != 2:  # They are not even in the same call.
            raise
    _warn_of_different_tokens()
    return layer(*inputs)


def _warn_of_different_tokens() -> None:
    warnings.warn(
        "the PEs' hidden states differ with batch='same', so symfuse computes each PE's separately; their caches "
        "differ, or PyTorch rounds differently on them for their CPUs or their numbers of threads",
        stacklevel=1,
    )


class _StopWithPe0(StoppingCriteriaList):  # type: ignore[misc]
    """A clock, or a client that has gone, tells each PE something else."""

    def __init__(self, criteria: StoppingCriteriaList, team: Team) -> None:
        super().__init__(criteria)
        self._team = team

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(*args, **kwargs)
        return self._team.broadcast(done.to("cpu", torch.uint8), 0).to(done)


class OwnBatch(Batches):
    """Before each layer the PEs say which they want, and all run the lowest. The others bring it no tokens."""

    START_OF_CALL = -1
    # What a PE asks for when it wants no layer: it stays until every PE asks for this much or more.
    END_OF_CALL = 1 << 40
    END_OF_ALL_CALLS = END_OF_CALL + 1

    def begin(self, call: str, inputs: dict[str, Any], outermost: bool) -> None:
        if outermost:
            self._serve_until(self.START_OF_CALL)

    def run(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._serve_until(layer)
        return self.layers[layer][0](x, ids, weights)

    def end(self) -> None:
        self._serve_until(self.END_OF_CALL)

    def give_up(self, call: str, error: Exception) -> None:
        self.end()

    def serve(self) -> None:
        """Between calls there is no deadline: a server may be idle for days. A PE that dies still ends the wait."""
        while True:
            timeout, self.team.timeout = self.team.timeout, 0
            try:
                turn = self._turn(self.END_OF_ALL_CALLS)
            finally:
                self.team.timeout = timeout
            if turn == self.END_OF_ALL_CALLS:
                return
            if turn < self.END_OF_CALL:
                self._help_with(turn)
                self.end()

    def _serve_until(self, wish: int) -> None:
        while (turn := self._turn(wish)) != wish:
            self._help_with(turn)

    def _turn(self, wish: int) -> int:
        return int(self.team.all_reduce(np.array([wish]), op="min")[0])

    def _help_with(self, turn: int) -> None:
        if turn != self.START_OF_CALL:
            moe, x = self.layers[turn]
            moe(x, x.new_empty(0, 1, dtype=torch.int64), x.new_empty(0, 1))
