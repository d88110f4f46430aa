"""Sends and receives, on the extension module's messenger, and the monitored barrier that is made of them."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from symfuse import _core
from symfuse._arrays import integer, reject
from symfuse._errors import ClosedError, Error, InvalidArgumentError, MismatchError, PeerLostError, TimeoutError
from symfuse._team import Team
from symfuse.torch._loans import Loan, moved_error
from symfuse.torch._tensors import flat, flat_output, native, only, store

# The user's tags are not negative.
_ARRIVAL_TAG, _RELEASE_TAG = -1, -2


class Messages:
    """One rank's end of a group's messages. Making it is collective."""

    def __init__(self, team: Team) -> None:
        self.timeout = team.timeout  # In seconds; 0 for no limit.
        self._team: Team | None = team
        self._native = _core.make_messenger(team._native)
        self._deliveries = _Deliveries(self._native)

    def close(self, farewell: bool) -> None:
        """After a `farewell`, a rank that receives from any rank does not take this one's leaving for a fault."""
        self._deliveries.close(farewell)
        self._team = None

    def post(self, direction: str, tensors: Sequence[Tensor], peer: int | None, tag: int) -> "Message":
        """Starts a "send" or a "recv". A `peer` of None receives from any rank."""
        if integer("the tag", tag) < 0:
            reject("the tag", tag, "0 or more")
        try:
            message = Message(self, direction, only(tensors), peer, tag)
        except Exception:
            if peer is not None:  # Its end fails too. If the fault is the peer's number, this raises that again.
                _core.post(self._native, direction, None, peer, tag)
            raise
        if message.needs_storing:
            self._deliveries.watch(message)
        return message

    def catch_up(self) -> None:
        """Ends the receives whose sends have ended. It follows every call that may have told this rank of those."""
        _core.catch_up(self._native)
        if self._deliveries.unattended:
            self._deliveries.finish_arrived()

    def monitored_barrier(self, seconds: float, wait_all_ranks: bool) -> None:
        """Rank 0 gives the others `seconds` to arrive. If one does not, it fails the group, and so tells them who."""
        team, nothing = self._live(), torch.empty(0)
        if team.pe != 0:
            Message(self, "send", nothing, 0, _ARRIVAL_TAG)
            release = Message(self, "recv", nothing, 0, _RELEASE_TAG)
            if not release.ends_within(self.timeout + seconds if self.timeout else None):
                self._give_up(f"monitored_barrier: rank 0 did not answer within {self.timeout + seconds:g} s", 0)
            return
        deadline = time.monotonic() + seconds
        arrivals = {rank: Message(self, "recv", nothing, rank, _ARRIVAL_TAG) for rank in range(1, team.size)}
        late = [rank for rank, arrival in arrivals.items() if not arrival.ends_within(deadline - time.monotonic())]
        if late:
            who = f"ranks {', '.join(map(str, late))}" if wait_all_ranks and len(late) > 1 else f"rank {late[0]}"
            self._give_up(f"monitored_barrier: {who} did not arrive within {seconds:g} s", late[0])
        for release in [Message(self, "send", nothing, rank, _RELEASE_TAG) for rank in arrivals]:
            release.wait(None)

    def abort(self, reason: str) -> None:
        """Fails the group, unless this rank has left it."""
        if (team := self._team) is not None:
            team.abort(reason)

    def _give_up(self, reason: str, rank: int | None) -> NoReturn:
        """A silent rank fails the group, as it does in a collective, so that no other is left waiting."""
        self.abort(reason)
        raise TimeoutError(reason, rank)

    def _live(self) -> Team:
        if self._team is None:
            raise ClosedError("the process group has been destroyed")
        return self._team


class Message:
    """One end of a message. The messenger moves contiguous bytes, and `_finish` does the rest."""

    def __init__(self, messages: Messages, direction: str, tensor: Tensor, peer: int | None, tag: int) -> None:
        self._messages, self._receives, self.peer, self._tag = messages, direction == "recv", peer, tag
        self.tensor, self._loan = tensor, Loan(tensor, {})
        alias = self._loan.alias
        self.needs_storing = self._receives and (not alias.is_contiguous() or alias.is_neg())
        self._data = flat_output(alias).resolve_neg() if self.needs_storing else flat(alias)
        self.native = _core.post(messages._native, direction, native(self._data), peer, tag)
        self.has_ended = False
        self.is_heard = False  # Whether the program has asked how it ended.
        self._is_dropped = False
        self._error: Error | None = None
        self._finishing = threading.Lock()

    def wait(self, seconds: float | None) -> None:
        """Without `seconds`, the group's timeout applies, and running out of it fails the group."""
        if seconds is None:
            limit = self._messages.timeout
            self.ends_within(limit or None, f"{self._describe()}: timed out after {limit:g} s")
        elif not self.ends_within(seconds):
            raise TimeoutError(f"{self._describe()}: timed out after {seconds:g} s", self.peer)

    def ends_within(self, seconds: float | None, failure: str = "") -> bool:
        """Raises if the message has failed. With a `failure`, running out of time fails the group with those words."""
        if not self._await(seconds, failure):
            return False
        self.is_heard = True
        self._messages.catch_up()
        if self._error is not None:
            raise self._error
        return True

    def poll(self) -> Error | None:
        """The error, if the message has failed by now."""
        try:
            self._await(0, "")
        except Error as error:
            return error
        return self._error

    def drop(self) -> None:
        """The `Work` is gone. The garbage collector may call this in any thread, so it takes no lock."""
        self._is_dropped = True
        if self._receives and not self.is_heard:
            self._messages._deliveries.unattended.add(self)

    def report_if_unheard(self) -> None:
        if self._error is not None and self._is_dropped and not self.is_heard:
            self._messages.abort(f"nobody waited for a call that failed: {self._error}")

    def _await(self, seconds: float | None, failure: str) -> bool:
        if self.has_ended:
            return True
        try:
            sizes = _core.await_transfer(self.native, seconds, failure)
        except PeerLostError as error:
            # The library's message begins with the call in which it noticed.
            raise PeerLostError(f"{self._describe()}: {str(error).split(': ')[-1]}", error.pe) from None
        except BaseException as error:
            # The caller of a blocking call has no handle, and a second try would take the next message for this.
            if not isinstance(error, Error):
                self._messages.abort(f"{self._describe()}: interrupted")
            raise
        if sizes is None:
            return False
        with self._finishing:
            if not self.has_ended:
                self._error = self._finish(*sizes)
                self.has_ended = True
                del self._loan, self._data  # A storage that is freed from now on must give its memory back.
        return True

    def _finish(self, peer: int, mine: int, theirs: int) -> Error | None:
        self.peer = peer
        if theirs < 0:
            return InvalidArgumentError(f"{self._describe()}: rank {peer} passed a bad tensor", peer)
        if theirs != mine:
            return MismatchError(
                f"{self._describe()}: the tensor has {mine} bytes, and rank {peer}'s has {theirs}", peer
            )
        if self.needs_storing:
            store(self._loan.alias, self._data)
        return moved_error(self._describe()) if self._receives and self._loan.has_moved() else None

    def _describe(self) -> str:
        if self._tag < 0:
            return "monitored_barrier"
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{'recv from' if self._receives else 'send to'} {peer} with tag {self._tag}"


class _Deliveries:
    """Finishes the receives for which no wait can be counted on: those whose `Work` is gone, and those that have to be
    stored into their tensors. A thread does the storing as soon as the bytes have arrived."""

    def __init__(self, messenger: _core.Messenger) -> None:
        self.unattended: set[Message] = set()
        self._messenger = messenger
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, receive: Message) -> None:
        self.unattended.add(receive)
        _core.watch_transfer(receive.native)
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="symfuse receives", daemon=True)
                thread.start()
                self._thread = thread

    def finish_arrived(self) -> None:
        for receive in self.unattended.copy():
            if _core.has_ended(receive.native):
                receive.poll()
                self.unattended.discard(receive)  # Only now, so that no other thread takes it for stored.
                receive.report_if_unheard()

    def close(self, farewell: bool) -> None:
        """Closes the messenger. The thread must not be inside PyTorch when the interpreter ends."""
        _core.close_messenger(self._messenger, farewell)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self.unattended.clear()

    def _serve(self) -> None:
        with contextlib.suppress(ClosedError):
            while True:
                _core.await_watched(self._messenger)
                self.finish_arrived()
        self.finish_arrived()
