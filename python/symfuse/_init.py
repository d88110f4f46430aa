"""Joining a job."""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from symfuse import _core, _store, _threads
from symfuse._arrays import reject
from symfuse._errors import bad_argument
from symfuse._info import settings
from symfuse._team import Team


def init(
    *,
    group: Any = None,
    pe: int | None = None,
    pes: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    all_gather: Callable[[bytes], Sequence[bytes]] | None = None,
    threads: int | None = None,
    bind: bool | None = None,
    core_share: int | None = None,
    isa: str | None = None,
    transport: str | None = None,
    trace: str | os.PathLike[str] | None = None,
    workspace_bytes: int | None = None,
    timeout: float | timedelta | None = None,
) -> Team:
    """Joins a job and returns the team of all its PEs. A process can hold several jobs, at once or in turn.

    Without arguments the PEs are those of `symfuse run`, else of PyTorch's default process group, else of torchrun,
    else of a launcher that the library knows; else this process is alone. Of nested launchers only the inner one
    counts. An option that is left out comes from its `SYMFUSE_*` variable, and then from the default.

    Args:
        group: A `torch.distributed` process group, of any backend, whose ranks become the PEs.
        pe: This PE's number.
        pes: How many there are.
        rendezvous: `tcp://host:port`, where PE 0 listens until all have joined.
        token: A secret that all PEs have, from which the keys of their connections come.
        all_gather: Replaces the rendezvous: returns every PE's bytes, in PE order, as mpi4py's `allgather` does.
            It carries the job's key, so unless all PEs have a token, nobody else may be able to read it.
        threads: How many this PE's operators run on. PyTorch gets no more.
        bind: Whether to bind the threads, until the job ends, to this PE's share of the cores.
        core_share: Which share of the cores this PE takes. By default its own number.
        isa: Caps the whole job's instruction set: "portable", "avx2", "avxvnni", "avx512", "avx512bf16", "amx" or
            "neon".
        transport: As `SYMFUSE_TRANSPORT`.
        trace: A file for the job's timeline, which Perfetto opens.
        workspace_bytes: The most symmetric memory that a team's operators use on each PE.
        timeout: How many seconds the rendezvous and collective calls wait for a silent PE; 0 for no limit.
    """
    identity = {"pe": pe, "pes": pes, "rendezvous": rendezvous, "all_gather": all_gather}
    options: dict[str, object] = {
        "token": token,
        "threads": threads,
        "bind": bind,
        "core_share": core_share,
        "isa": isa,
        "transport": transport,
        "trace": trace,
        "workspace_bytes": workspace_bytes,
        "timeout": timeout,
    }
    given = [name for name, value in identity.items() if value is not None]
    if group is not None and given:
        raise bad_argument(f"init: group and {given[0]} both say who the PEs are")
    found = None if given else _find_store(group, timeout)
    world = Team(_core.init(identity | options)) if found is None else join_through(*found, options)
    _threads.share(world)
    return world


def join_through(store: Any, pe: int, pes: int, options: dict[str, object]) -> Team:
    gather = _store.StoreGather(store, pe, pes, _seconds(options["timeout"]))
    world = Team(
        _core.init(options | {"pe": pe, "pes": pes, "all_gather": gather, "store_host": _store.host_of(store)})
    )
    world.barrier()  # PE 0 may serve the store, so it must not leave while others read.
    return world


def _find_store(group: Any, timeout: object) -> tuple[Any, int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    has_groups = distributed is not None and distributed.is_available()
    if group is not None:
        if not (distributed and has_groups and isinstance(group, distributed.ProcessGroup)):
            reject("group", group, "a torch.distributed process group that this process is in")
        return _store.group_store(group)
    innermost = _core.launcher()
    if innermost == "symfuse":
        return None
    if distributed and has_groups and distributed.is_initialized():
        return _store.group_store(distributed.group.WORLD)
    if innermost != "torchrun" and os.environ.get("TORCHELASTIC_RUN_ID"):
        return None  # Its variables are those of an outer job.
    return _store.launcher_store(_seconds(timeout)) if _store.has_torchruns_variables() else None


def _seconds(timeout: Any) -> float:
    if timeout is None:
        setting = next(setting for setting in settings() if setting.name == "SYMFUSE_TIMEOUT")
        timeout = setting.value or setting.fallback
    try:
        return timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    except (TypeError, ValueError):
        reject("the timeout", timeout, "a number of seconds")
