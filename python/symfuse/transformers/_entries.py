"""The ways from a model's own code into symfuse: eagerly or from a compiled graph, and one thread at a time."""

import functools
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from symfuse._calls import by_handle, compiling, is_shared, new_handle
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

Projection = Callable[[Tensor], Sequence[Tensor]]

# Models on one team, such as a draft model and its target, share its lock.
_locks: weakref.WeakKeyDictionary[Team, threading.RLock] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.level = OUTSIDE
        self.ahead: dict[int, tuple[Tensor, Tensor]] = {}  # By dense layer: an input, and the result that awaits it.


class Load:
    """The tokens that a layer's experts have had. NumPy takes longer to count one token's."""

    def __init__(self, name: str, experts: int) -> None:
        self.name, self._experts = name, experts
        self._counts = Counter[int]()

    def add(self, ids: Tensor) -> None:
        self._counts.update(chain.from_iterable(ids.tolist()) if ids.ndim == 2 else ids.flatten().tolist())

    def read(self, reset: bool) -> Tensor:
        counts = self._counts
        if reset:
            self._counts = Counter()
        return torch.tensor([counts[expert] for expert in range(self._experts)])


class Entries:
    """Makes the functions that stand in for a model's own.

    An eager call holds the team's lock from start to end. A compiled graph cannot, so each of its operators takes it.
    """

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        self.lock = _locks.setdefault(batches.team, threading.RLock())
        self.loads: list[Load] = []
        self._dense: list[Sequence[Linear]] = []
        self._thread = _Thread()
        self._is_serving = False
        self._handle = new_handle(self)

    def experts(self, experts: Experts, layer: MoeLayer | Unfused) -> Callable[..., Any]:
        index, dtype = len(self.batches.layers), experts.dtype
        self.batches.layers.append((layer, torch.empty(0, experts.hidden_size, dtype=dtype, device=experts.device)))
        self.loads.append(Load(experts.name, experts.count))

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if hidden_states.dtype != dtype or top_k_weights.dtype == torch.float64:  # Autocast does the first.
                return forward(hidden_states.to(dtype), top_k_index, top_k_weights.float()).to(hidden_states.dtype)
            if not compiling():
                return self.run(index, hidden_states, top_k_index, top_k_weights)
            check_gradients(hidden_states=hidden_states, top_k_weights=top_k_weights)
            return _run(self._handle, index, hidden_states, top_k_index, top_k_weights)

        return self.bracket(forward, FORWARD)

    def dense(self, siblings: Sequence[Sequence[Linear]], dtype: torch.dtype) -> list[Callable[[Tensor], Tensor]]:
        """A function for each of some modules that usually get the same input. A module is one `Linear` or several.

        Inside the model, a call of the first computes them all, and the others take their results if the input is that
        very tensor.
        """
        followers = range(len(self._dense), len(self._dense) + len(siblings))[1:]
        alone = [self._projection(layers, dtype) for layers in siblings]
        if len(siblings) == 1 or any(len(layers) > 1 for layers in siblings):
            return [functools.partial(_joined, project) for project in alone]
        together, thread, first = self._projection([layer for (layer,) in siblings], dtype), self._thread, alone[0]

        def lead(x: Tensor) -> Tensor:
            if thread.level != FORWARD:
                return first(x)[0]
            result, *rest = together(x)
            thread.ahead = {index: (x, each) for index, each in zip(followers, rest, strict=True)}
            return result

        def follow(index: int, project: Projection, x: Tensor) -> Tensor:
            source, result = thread.ahead.pop(index, (None, None))
            if source is x:
                return result
            thread.ahead = {}
            return project(x)[0]

        return [lead, *(functools.partial(follow, *each) for each in zip(followers, alone[1:], strict=True))]

    def _projection(self, layers: Sequence[Linear], dtype: torch.dtype) -> Projection:
        handle, index, outputs = self._handle, len(self._dense), tuple(layer.shape[0] for layer in layers)
        self._dense.append(layers)

        def project(x: Tensor) -> Sequence[Tensor]:
            if x.dtype != dtype:
                return [part.to(x.dtype) for part in project(x.to(dtype))]
            if not compiling():
                return self.project(index, x)
            check_gradients(input=x)
            return tuple(_project(handle, index, x, outputs))

        return project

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
                self._thread.level, self._thread.ahead = outer, {}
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
            self.loads[layer].add(ids)
            return result

    def project(self, index: int, x: Tensor) -> tuple[Tensor, ...]:
        with self.lock:
            return self.batches.project(self._dense[index], x)

    def adopt(self, model: Any) -> None:
        """Has the model's attention come here, if it is ever symfuse's."""
        for module in model.modules():
            module._symfuse_handle = self._handle

    def attend(self, call: Callable[[Team], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with self.lock:
            return self.batches.attend(call, q, k, v)

    def serve(self, batches: OwnBatch) -> None:
        with self.lock:
            self._is_serving = True
            try:
                batches.serve()
            finally:
                self._is_serving = False


def _joined(project: Projection, x: Tensor) -> Tensor:
    parts = project(x)
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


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
