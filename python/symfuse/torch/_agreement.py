"""Finding ranks that disagree where the library cannot.

The library compares its own calls. Several of PyTorch's become the same one, as a sum and an average do, and some
become a series. Those first `agree` on what they are.
"""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

from symfuse._errors import MismatchError
from symfuse._team import Team

_LONGEST_WORDS = 200


class _Disagreement(MismatchError):
    """Its message is this rank's call."""


def agree(team: Team, call: str) -> None:
    """Collective. Raises a `MismatchError` on all ranks unless all are here with the same `call`."""
    mine = _fingerprint(call)
    try:
        # A reduction of uint64 is not mistaken for the user's, which would have had to agree first.
        if team.all_reduce(mine, op="max").tobytes() == mine.tobytes():
            return
    except MismatchError:
        pass
    raise _Disagreement(call)


def explained(team: Team, error: MismatchError, call: str) -> MismatchError:
    """Collective, after `error` in `call`. If any rank was in `agree`, the library's words would mislead."""
    agreeing = isinstance(error, _Disagreement)
    mine = np.array([f"{int(agreeing)}{error if agreeing else call}"], f"S{_LONGEST_WORDS}")
    records = [record.decode() for record in team.all_gather(mine.view(np.uint8)).view(mine.dtype)]
    if not any(record.startswith("1") for record in records):
        return error
    odd = next((rank for rank, record in enumerate(records) if record != records[0]), None)
    if odd is None:
        return MismatchError(f"ranks disagree on the arguments of {records[0][1:]}")
    return MismatchError(
        f"ranks disagree: rank 0 called {records[0][1:]}, and rank {odd} called {records[odd][1:]}", odd
    )


@functools.lru_cache
def _fingerprint(call: str) -> NDArray[np.uint64]:
    """A digest and its complement, whose maxima over the ranks are one rank's own only if all digests are equal."""
    digest = np.frombuffer(hashlib.blake2b(call.encode(), digest_size=8).digest(), np.uint64)
    return np.concatenate([digest, ~digest])
