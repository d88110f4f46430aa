"""The ways from a model's own code into symfuse: eagerly or from a compiled graph, and one thread at a time."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symfuse._calls import by_handle, compiling, is_shared, new_handle, on_this_pe_alone
from symfuse._errors import bad_argument
from symfuse._linear import Linear
from symfuse._moe import MoeLayer
from symfuse._team import Team
from symfuse.torch._ops import check_gradients, operator
from symfuse.transformers._batches import Batches, OwnBatch
from symfuse.transformers._experts import Experts
from symfuse.transformers._routed import Unfused

# How deep in a model a thread is. Only the outermost call at each level counts as one.
OUTSIDE, GENERATE, FORWARD = range(3)

# Models on one team, such as a draft model and its target, share its lock.
_locks: weakref.WeakKeyDictionary[Team, threading.RLock] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.level = OUTSIDE


class Entries:
    """Makes the functions that stand in for a model's own.

    An eager call holds the team's lock from start to end. A compiled graph cannot, so each of its operators takes it.
    """

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        self.lock = _locks.setdefault(batches.team, threading.RLock())
        self.loads: dict[str, np.ndarray] = {}  # The last element counts the empty slots.
        self._counters: list[np.ndarray] = []
        self._dense: list[tuple[Callable[..., tuple[Tensor, ...]], Sequence[Linear]]] = []
        self._thread = _Thread()
        self._is_serving = False
        self._handle = new_handle(self)

    def experts(self, experts: Experts, layer: MoeLayer | Unfused) -> Callable[..., Any]:
        index, dtype = len(self.batches.layers), experts.dtype
        self.batches.layers.append((layer, torch.empty(0, experts.hidden_size, dtype=dtype, device=experts.device)))
        self._counters.append(self.loads.setdefault(experts.name, np.zeros(experts.count + 1, np.int64)))

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            x = hidden_states.to(dtype)  # Under autocast it may be in another type.
            weights = top_k_weights.float() if top_k_weights.dtype == torch.float64 else top_k_weights
            if not compiling():
                return self.run(index, x, top_k_index, weights).to(hidden_states.dtype)
            check_gradients(hidden_states=x, top_k_weights=weights)
            return _run(self._handle, index, x, top_k_index, weights).to(hidden_states.dtype)

        return self.bracket(forward, FORWARD)

    def dense(self, layers: Sequence[Linear], dtype: torch.dtype, is_sliced: bool) -> Callable[[Tensor], Tensor]:
        index, outputs = len(self._dense), [layer.shape[0] for layer in layers]
        self._dense.append((self.batches.project if is_sliced else _project_alone, layers))

        def forward(x: Tensor) -> Tensor:
            if compiling():
                check_gradients(input=x)
                parts = _project(self._handle, index, x.to(dtype), outputs)
            else:
                parts = self.project(index, x.to(dtype))
            return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(x.dtype)

        return forward

    def bracket(self, method: Callable[..., Any], level: int) -> Callable[..., Any]:
        """`method` between the batches' `begin` and `end`."""
        name = "generate" if level == GENERATE else "forward"
        parameters = tuple(inspect.signature(method).parameters)

        def tracked(args: Any, kwargs: Any) -> Any:
            outer = self._thread.level
            inputs = dict(zip(parameters, args, strict=False)) | kwargs
            if level == FORWARD:
                inputs = {key: value.detach() for key, value in inputs.items() if isinstance(value, Tensor)}
            self._thread.level = level
            try:
                if compiling():
                    _begin(self._handle, " ".join(inputs), list(inputs.values()), outer == OUTSIDE)
                else:
                    self.batches.begin(name, inputs, outer == OUTSIDE)
                result = method(*args, **kwargs)
            except Exception as error:
                if outer == OUTSIDE and not compiling() and not is_shared(error):
                    self.batches.give_up(name, error)
                raise
            finally:
                self._thread.level = outer
            if outer == OUTSIDE:
                _end(self._handle) if compiling() else self.batches.end()
            return result

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            # With a paged cache, `generate` only waits for a thread of its own, which needs the lock.
            if self._thread.level >= level or kwargs.get("cache_implementation") == "paged":
                return method(*args, **kwargs)
            if compiling():
                return tracked(args, kwargs)
            if self._is_serving:
                raise bad_argument("another thread of this PE is in serve, which takes no calls of the model")
            with self.lock:
                return tracked(args, kwargs)

        return call

    def run(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        with self.lock:
            result = self.batches.run(layer, x, ids, weights)
            np.add.at(self._counters[layer], ids.numpy(force=True), 1)
            return result

    def project(self, index: int, x: Tensor) -> tuple[Tensor, ...]:
        call, layers = self._dense[index]
        with self.lock:
            return call(layers, x)

    def serve(self, batches: OwnBatch) -> None:
        with self.lock:
            self._is_serving = True
            try:
                batches.serve()
            finally:
                self._is_serving = False


_project_alone = on_this_pe_alone()(Linear.forward_together)


@operator("begin_call", lambda *_: None)
def _begin(model: int, names: str, tensors: Sequence[Tensor], outermost: bool) -> None:
    with (entries := by_handle[model]).lock:
        entries.batches.begin("forward", dict(zip(names.split(), tensors, strict=True)), outermost)


@operator("experts", lambda model, layer, x, *_: x.new_empty(x.shape))
def _run(model: int, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return by_handle[model].run(layer, x, ids, weights)


@operator("project", lambda model, layer, x, outputs: [x.new_empty(*x.shape[:-1], count) for count in outputs])
def _project(model: int, layer: int, x: Tensor, outputs: Sequence[int]) -> list[Tensor]:
    return list(by_handle[model].project(layer, x))


@operator("end_call", lambda _: None)
def _end(model: int) -> None:
    with (entries := by_handle[model]).lock:
        entries.batches.end()
