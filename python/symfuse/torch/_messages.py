"""Sends and receives, on the extension module's messenger, and the monitored barrier that is made of them."""

import sys
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse import _core
from symfuse._arrays import integer, reject
from symfuse._errors import ClosedError, Error, InvalidArgumentError, MismatchError, PeerLostError, TimeoutError
from symfuse._team import Team
from symfuse.torch._tensors import flat, flat_output, native, only, store
from symfuse.torch._untraced import untraced

# The user's tags are not negative.
_ARRIVAL_TAG, _RELEASE_TAG = -1, -2


class Messages:
    """One rank's end of a group's messages. Making it is collective."""

    def __init__(self, team: Team) -> None:
        self.timeout = team.timeout  # In seconds; 0 for no limit.
        self._team: Team | None = team
        self._native = _core.make_messenger(team._native)
        weakref.finalize(self, _leave, self._native)

    def close(self) -> None:
        _core.close_messenger(self._native, True)
        self._team = None

    def post(self, direction: str, tensors: Sequence[Tensor], peer: int | None, tag: int) -> "Transfer":
        """Starts a "send" or a "recv". A `peer` of None receives from any rank."""
        if integer("the tag", tag) < 0:
            reject("the tag", tag, "0 or more")
        try:
            return Transfer(self, direction, only(tensors), peer, tag)
        except Exception:
            if peer is not None:  # Its end fails too. If the fault is the peer's number, this raises that again.
                _core.post(self._native, direction, None, peer, tag)
            raise

    def monitored_barrier(self, seconds: float, wait_all_ranks: bool) -> None:
        """Rank 0 gives the others `seconds` to arrive. If one does not, it fails the group, and so tells them who."""
        team, nothing = self._live(), torch.empty(0)
        if team.pe != 0:
            Transfer(self, "send", nothing, 0, _ARRIVAL_TAG)
            release = Transfer(self, "recv", nothing, 0, _RELEASE_TAG)
            if not release.ends_within(self.timeout + seconds if self.timeout else None):
                self.give_up(f"monitored_barrier: rank 0 did not answer within {self.timeout + seconds:g} s", 0)
            return
        deadline = time.monotonic() + seconds
        arrivals = {rank: Transfer(self, "recv", nothing, rank, _ARRIVAL_TAG) for rank in range(1, team.size)}
        late = [rank for rank, arrival in arrivals.items() if not arrival.ends_within(deadline - time.monotonic())]
        if late:
            who = f"ranks {', '.join(map(str, late))}" if wait_all_ranks and len(late) > 1 else f"rank {late[0]}"
            self.give_up(f"monitored_barrier: {who} did not arrive within {seconds:g} s", late[0])
        for release in [Transfer(self, "send", nothing, rank, _RELEASE_TAG) for rank in arrivals]:
            release.wait()

    def give_up(self, reason: str, rank: int | None) -> NoReturn:
        """A silent rank fails the group, as it does in a collective, so that no other is left waiting."""
        self.abort(reason)
        raise TimeoutError(reason, rank)

    def abort(self, reason: str) -> None:
        self._live().abort(reason)

    def _live(self) -> Team:
        if self._team is None:
            raise ClosedError("the process group has been destroyed")
        return self._team


def _leave(messenger: _core.Messenger) -> None:
    """For a program that ends without destroying its group. One that an exception ends has not finished."""
    _core.close_messenger(messenger, not hasattr(sys, "last_value"))


@untraced
class Transfer(dist.Work):  # type: ignore[misc]
    """A send or a receive. It goes on if it is dropped, but only a wait stores into a tensor that is not contiguous."""

    def __init__(self, messages: Messages, direction: str, tensor: Tensor, peer: int | None, tag: int) -> None:
        super().__init__()
        self._messages, self._direction, self._tensor, self._peer, self._tag = messages, direction, tensor, peer, tag
        self._data = flat(tensor) if direction == "send" else flat_output(tensor)
        self._native = _core.post(messages._native, direction, native(self._data), peer, tag)
        self._ended = False
        self._error: Error | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` of its own the transfer goes on, and may be waited for again."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and seconds > 0:
            if not self.ends_within(seconds):
                raise TimeoutError(f"{self._describe()}: timed out after {seconds:g} s", self._peer)
            return True
        limit = self._messages.timeout
        return self.ends_within(limit or None, f"{self._describe()}: timed out after {limit:g} s")

    def ends_within(self, seconds: float | None, failure: str = "") -> bool:
        """Raises if the transfer has failed. With a `failure`, running out of time fails the group with those words."""
        if not self._ended:
            try:
                outcome = _core.await_transfer(self._native, seconds, failure)
            except PeerLostError as error:
                # The library's message begins with the call in which it noticed.
                raise PeerLostError(f"{self._describe()}: {str(error).split(': ')[-1]}", error.pe) from None
            except BaseException as error:
                # The caller of a blocking call has no handle, and a second try would take the next message for this.
                if not isinstance(error, Error):
                    self._messages.abort(f"{self._describe()}: interrupted")
                raise
            if outcome is None:
                return False
            self._end(*outcome)
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.exception() is not None or self._ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            self.ends_within(0)
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return [self._tensor]

    def source_rank(self) -> int:
        """-1 while a receive from any rank has not ended."""
        return -1 if self._peer is None else self._peer

    _source_rank = source_rank

    def _end(self, peer: int, mine: int, theirs: int) -> None:
        self._peer = peer
        if theirs < 0:
            self._error = InvalidArgumentError(f"{self._describe()}: rank {peer} passed a bad tensor", peer)
        elif theirs != mine:
            words = f"the tensor has {mine} bytes, and rank {peer}'s has {theirs}"
            self._error = MismatchError(f"{self._describe()}: {words}", peer)
        elif self._direction == "recv":
            store(self._tensor, self._data)
        self._ended = True

    def _describe(self) -> str:
        if self._tag < 0:
            return "monitored_barrier"
        peer = "any rank" if self._peer is None else f"rank {self._peer}"
        return f"{'send to' if self._direction == 'send' else 'recv from'} {peer} with tag {self._tag}"
