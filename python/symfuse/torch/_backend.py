"""The `torch.distributed` backend: a process group with the methods of gloo's.

Each group is a job of its own, since PyTorch tells only a subgroup's members of it.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse._errors import ClosedError, Error
from symfuse._init import join_through
from symfuse._team import Team
from symfuse._versions import private_names_of
from symfuse.torch import _collectives, _short_forms
from symfuse.torch._call import Call, LongForm, ShortForm
from symfuse.torch._messages import Messages
from symfuse.torch._queue import CallQueue
from symfuse.torch._untraced import untraced
from symfuse.torch._work import Transfer

with private_names_of("torch"):
    from torch.distributed.distributed_c10d import _world

NAME = "symfuse"
_CPU = torch.device("cpu")


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: object) -> "ProcessGroupSymfuse":
    is_default = not options.global_ranks_in_group
    return ProcessGroupSymfuse(options.store, options.group_rank, options.group_size, options.timeout, is_default)


def _collective(name: str, long_form: LongForm, short_form: ShortForm | None = None) -> Callable[..., dist.Work]:
    """A method with the overloads of both forms."""

    def method(group: "ProcessGroupSymfuse", *args: Any, **kwargs: Any) -> dist.Work:
        call = Call(group._live(), name, long_form, short_form, args, kwargs)
        group._calls += 1
        return group._queue.submit(call)

    method.__name__ = long_form.__name__
    return method


def _leave(queue: CallQueue, messages: Messages, has_finished: bool) -> None:
    queue.close(patient=has_finished)
    messages.close(farewell=has_finished)


def _abandon(queue: CallQueue, messages: Messages) -> None:
    """For a group that is dropped, or whose program ends. One that an exception ends has not finished."""
    _leave(queue, messages, has_finished=not hasattr(sys, "last_value"))


@untraced
class ProcessGroupSymfuse(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, is_default: bool = False) -> None:
        super().__init__(rank, size)
        # As with gloo, the threads and their cores stay PyTorch's. A trace file is the default group's.
        settings = {"threads": 1, "bind": False, "timeout": timeout, "trace": None if is_default else ""}
        self._team: Team | None = join_through(store, rank, size, settings)
        self._messages = Messages(self._team)
        self._queue = CallQueue(self._messages)
        self._store, self._timeout = store, timeout
        self._calls = 0
        self._name = self._description = ""
        self._finalizer = weakref.finalize(self, _abandon, self._queue, self._messages)

    barrier = _collective("barrier", _collectives.barrier, _short_forms.barrier)
    broadcast = _collective("broadcast", _collectives.broadcast, _short_forms.broadcast)
    allreduce = _collective("all_reduce", _collectives.allreduce, _short_forms.allreduce)
    allreduce_coalesced = _collective("all_reduce", _collectives.allreduce_coalesced)
    reduce = _collective("reduce", _collectives.reduce, _short_forms.reduce)
    reduce_scatter = _collective("reduce_scatter", _collectives.reduce_scatter, _short_forms.reduce_scatter)
    reduce_scatter_single = _collective("reduce_scatter", _collectives.reduce_scatter_single)
    reduce_scatter_single_coalesced = _collective("reduce_scatter", _collectives.reduce_scatter_single_coalesced)
    allgather = _collective("all_gather", _collectives.allgather, _short_forms.allgather)
    allgather_coalesced = _collective("all_gather", _collectives.allgather_coalesced)
    all_gather_single = _collective("all_gather", _collectives.all_gather_single)
    all_gather_single_coalesced = _collective("all_gather", _collectives.all_gather_single_coalesced)
    alltoall = _collective("all_to_all", _collectives.alltoall, _short_forms.alltoall)
    all_to_all_single = _collective("all_to_all", _collectives.all_to_all_single, _short_forms.all_to_all_single)
    gather = _collective("gather", _collectives.gather, _short_forms.gather)
    gather_single = _collective("gather", _collectives.gather_single)
    scatter = _collective("scatter", _collectives.scatter, _short_forms.scatter)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Transfer:
        return Transfer(self._messages.post("send", tensors, dstRank, tag), self)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Transfer:
        return Transfer(self._messages.post("recv", tensors, srcRank, tag), self)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Transfer:
        return Transfer(self._messages.post("recv", tensors, None, tag), self)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._messages.monitored_barrier(
            (self._timeout if timeout is None else timeout).total_seconds(), wait_all_ranks
        )

    # Other names under which PyTorch's releases call the same.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    recvAnysource = recv_anysource

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroupSymfuse | None":
        if self.rank() not in (ranks := list(ranks)):
            return None
        store = dist.PrefixStore(f"split/{group_name}/{ranks}/", self._store)
        part = ProcessGroupSymfuse(store, ranks.index(self.rank()), len(ranks), timeout or self._timeout)
        part._name = group_name or f"{self._name}:split:{ranks}"
        part._description = group_desc or f"{self._description}:split"
        return part

    def set_timeout(self, timeout: timedelta) -> None:
        self._live().timeout = timeout
        self._timeout, self._messages.timeout = timeout, timeout.total_seconds()

    def shutdown(self) -> None:
        """Finishes this rank's collectives, and leaves without waiting for the others to do the same, as gloo does."""
        _leave(self._queue, self._messages, has_finished=True)
        self._finalizer.detach()
        self._team = None

    def abort(self) -> None:
        self._live().abort("its process group was aborted")

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    # A native group has a backend for each type of device. This one is its own, and answers what PyTorch asks of that.

    supports_splitting = True
    supports_coalescing = supports_reconfigure = supports_window = supports_abort_hooks = False

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch makes a group, it gives one with a device a flight recorder, which needs a native backend.
        return [_CPU] if self in _world.pg_map else []

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(backend=NAME, _timeout=self._timeout)

    def get_backend(self, device: torch.device) -> "ProcessGroupSymfuse":
        if torch.device(device).type != _CPU.type:
            raise Error(f"the {NAME} backend is for CPU tensors, and has nothing for {device}")
        return self

    _get_backend = get_backend

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The ranks have been connected since the group was made."""

    def _has_hooks(self) -> bool:
        return False

    def _live(self) -> Team:
        if self._team is None:
            raise ClosedError("the process group has been destroyed")
        return self._team
