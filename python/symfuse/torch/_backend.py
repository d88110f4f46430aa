"""The `torch.distributed` backend: a process group with the methods of gloo's.

Each group is a job of its own, since PyTorch tells only a subgroup's members of it.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse._calls import is_shared, refuse
from symfuse._errors import ClosedError, Error, MismatchError
from symfuse._init import join_through
from symfuse._team import Team
from symfuse._versions import private_names_of
from symfuse.torch import _collectives, _short_forms
from symfuse.torch._agreement import explained
from symfuse.torch._messages import Messages, Transfer
from symfuse.torch._reductions import name_of
from symfuse.torch._untraced import untraced
from symfuse.torch._work import Finished

with private_names_of("torch"):
    from torch.distributed.distributed_c10d import _world

NAME = "symfuse"
_CPU = torch.device("cpu")
_NO_TIMEOUT = timedelta()


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: object) -> "ProcessGroupSymfuse":
    is_default = not options.global_ranks_in_group
    return ProcessGroupSymfuse(options.store, options.group_rank, options.group_size, options.timeout, is_default)


def _collective(
    name: str, long_form: Callable[..., Sequence[Tensor]], short_form: Callable[..., tuple[Any, ...]] | None = None
) -> Callable[..., Finished]:
    """A method with the overloads of both forms. Whatever fails in it on one rank fails on all."""

    def method(group: "ProcessGroupSymfuse", *args: Any, **kwargs: Any) -> Finished:
        opts = _collectives.DEFAULTS
        with group._turn:
            team = group._live()
            try:
                if hasattr(last := kwargs.get("opts", args[-1] if args else None), "asyncOp"):
                    opts = last
                elif short_form and _is_short(args, kwargs):
                    args, kwargs = short_form(*args, **kwargs), {}
                    opts = args[-1]
                group._calls += 1
                if opts.timeout <= _NO_TIMEOUT:
                    return Finished(long_form(team, *args, **kwargs))
                team.timeout = opts.timeout
                try:
                    return Finished(long_form(team, *args, **kwargs))
                finally:
                    team.timeout = group._timeout
            except MismatchError as error:
                call = f"{name}({name_of(opts.reduceOp)})" if "reduce" in name else name
                raise explained(team, error, call) from None
            except Exception as error:
                if is_shared(error) or (agreed := refuse(team._native, name, error)) is None:
                    raise
                raise agreed from (None if isinstance(error, Error) else error)

    method.__name__ = long_form.__name__
    return method


def _is_short(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Without options, a long form has nothing but lists, or else means the same as the short form."""
    return not all(isinstance(value, list | tuple) for value in (*args, *kwargs.values()))


@untraced
class ProcessGroupSymfuse(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, is_default: bool = False) -> None:
        super().__init__(rank, size)
        # As with gloo, the threads and their cores stay PyTorch's. A trace file is the default group's.
        settings = {"threads": 1, "bind": False, "timeout": timeout, "trace": None if is_default else ""}
        self._team: Team | None = join_through(store, rank, size, settings)
        self._messages = Messages(self._team)
        self._store, self._timeout = store, timeout
        self._turn = threading.RLock()  # The collectives of several threads run one after another.
        self._calls = 0
        self._name = self._description = ""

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
        return self._messages.post("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Transfer:
        return self._messages.post("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Transfer:
        return self._messages.post("recv", tensors, None, tag)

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
        with self._turn:
            self._live().timeout = timeout
            self._timeout, self._messages.timeout = timeout, timeout.total_seconds()

    def shutdown(self) -> None:
        """Leaves without waiting for the others, as gloo does."""
        self._messages.close()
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
