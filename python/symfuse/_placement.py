"""Where the experts of a layer live, whole or in slices."""

from collections.abc import Iterable
from typing import Self

from symfuse import _core
from symfuse._arrays import integer, integers, reject
from symfuse._errors import bad_argument
from symfuse._team import Team, check_team


class Placement:
    """Which PEs hold each expert. No placement changes a bit of the result.

    By default experts are whole, in consecutive runs whose lengths differ by at most one, the longer first.
    """

    def __init__(self) -> None:
        self._owners: list[int] | None = None
        self._group_size: int | None = 1  # The PEs that share an expert, or None for the whole team.

    @classmethod
    def from_owners(cls, owners: Iterable[int]) -> Self:
        """Expert `e` lives on PE `owners[e]`. A PE may hold none."""
        placement = cls()
        placement._owners = integers("owners", owners)
        return placement

    @classmethod
    def sliced(cls, group_size: int | None = None, *, over_groups: "Placement | None" = None) -> Self:
        """Every PE holds a slice of every expert: its `local_rows` of each matrix. For `MoeLayer` on CPUs.

        With `group_size`, the team falls into groups of that many consecutive PEs, each of which slices its own
        experts. `over_groups` places whole experts on the groups, as if each were a PE.
        """
        if group_size is None and over_groups is not None:
            raise bad_argument("over_groups is given without a group_size")
        if group_size is not None and (group_size := integer("group_size", group_size)) < 1:
            reject("group_size", group_size, "1 or more")
        whole = check_placement(over_groups, "over_groups")
        if whole._group_size != 1:
            raise bad_argument("over_groups is sliced, expected a placement of whole experts")
        placement = cls()
        placement._owners, placement._group_size = whole._owners, group_size
        return placement

    def group_size(self, pes: int) -> int:
        """How many PEs of a team of `pes` share an expert. It is an error unless that divides the team."""
        return _core.group_size(self, pes)

    def owners(self, num_experts: int, pes: int) -> list[int]:
        """The PE of each of `num_experts` experts in a team of `pes`, or the first PE of its group."""
        return _core.owners(self, num_experts, pes)


def check_placement(placement: Placement | None, name: str = "placement") -> Placement:
    if not isinstance(placement, Placement | None):
        reject(name, placement, "a symfuse.Placement, such as Placement.from_owners(...)")
    return Placement() if placement is None else placement


def local_experts(team: Team, num_experts: int, *, placement: Placement | None = None) -> list[int]:
    """The experts that this PE holds, whole or in part, in rising order: that of the matrices that `MoeLayer` takes."""
    return _core.local_experts(check_team(team)._native, num_experts, check_placement(placement))


def local_rows(team: Team, rows: int, placement: Placement) -> range:
    """The rows that this PE holds of a matrix with this many `rows`, one for each output.

    `rows` is the intermediate size for gate and up, and the hidden size for down. A `Linear` is `Placement.sliced()`.
    Slices begin at multiples of 64, and may be empty.
    """
    return range(*_core.local_rows(check_team(team)._native, rows, check_placement(placement)))
