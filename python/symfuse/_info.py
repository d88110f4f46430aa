"""The settings, and the machine as the library sees it."""

import os
from dataclasses import dataclass, fields

from symfuse import _core


@dataclass(frozen=True, kw_only=True)
class Setting:
    """An environment variable that the library reads."""

    name: str
    fallback: str
    """What applies when it is not set, in words."""
    description: str
    value: str | None
    """As set now. A secret shows as "(set)"."""


@dataclass(frozen=True, kw_only=True)
class CoreShare:
    """The cores that one PE runs on, in lists such as "0-7,16-23"."""

    cpus: str
    numa_nodes: str
    threads: int


@dataclass(frozen=True, kw_only=True)
class MachineInfo:
    """The part of this machine that the calling thread may use, or could before OpenMP bound it."""

    cpu_model: str
    numa_nodes: int
    """Those with CPUs."""
    l3_caches: int
    cores: int
    hardware_threads: int
    cpu_quota: float | None
    """In cores, if a control group sets one."""
    available_bytes: int
    isa: str
    """The instruction set of a job on this machine alone. `Team.isa` has a job's."""
    isas: list[str]
    """All that run here."""
    shares: list[CoreShare]
    """Where each PE would run."""
    recommended_pes: int
    """One for each NUMA node, but no more than the CPU quota has cores."""


def settings() -> list[Setting]:
    """Every `SYMFUSE_*` variable."""
    return [
        Setting(name=name, fallback=fallback, description=description, value=os.fsdecode(value) if value else None)
        for name, fallback, description, value in _core.settings()
    ]


def machine_info(*, pes: int = 1) -> MachineInfo:
    """Describes this machine, and how a job of `pes` would share it."""
    facts = dict(zip((field.name for field in fields(MachineInfo)), _core.machine_info(pes), strict=True))
    facts["shares"] = [CoreShare(cpus=cpus, numa_nodes=nodes, threads=count) for cpus, nodes, count in facts["shares"]]
    return MachineInfo(**facts)
